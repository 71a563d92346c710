// Number formats, the rotation, the activation quantizers and the checksum, against their
// definitions.
#include <algorithm>
#include <bit>
#include <cmath>

#include "core/crc32c.hpp"
#include "core/float_formats.hpp"
#include "quant/activations.hpp"
#include "quant/hadamard.hpp"
#include "support/runners.hpp"

namespace moeq::testing {
namespace {

struct Format {
  int mantissa_bits;
  int bias;
  int largest_code;
  int sign;
  float (*widen)(int);
  int (*narrow)(float);

  [[nodiscard]] float value(int code) const {
    const int exponent = code >> mantissa_bits;
    const int mantissa = code & ((1 << mantissa_bits) - 1);
    const int leading = exponent == 0 ? 0 : 1 << mantissa_bits;
    return std::ldexp(static_cast<float>(leading + mantissa),
                      std::max(exponent, 1) - bias - mantissa_bits);
  }
};

TEST(FloatFormats, EveryCodeAndEveryRoundingBoundary) {
  const std::vector<Format> formats = {
      {3, 7, 0x7E, 0x80, [](int code) { return fp8_to_float(code); },
       [](float x) -> int { return float_to_fp8(x); }},
      {10, 15, 0x7BFF, 0x8000, [](int code) { return fp16_to_float(code); },
       [](float x) -> int { return float_to_fp16(x); }},
      {7, 127, 0x7F7F, 0x8000, [](int code) { return bf16_to_float(code); },
       [](float x) -> int { return float_to_bf16(x); }}};
  for (const Format& format : formats) {
    for (int code = 0; code <= format.largest_code; ++code) {
      const float value = format.value(code);
      ASSERT_EQ(format.widen(code), value);
      ASSERT_EQ(format.widen(code | format.sign), -value);
      ASSERT_EQ(format.narrow(-value), code | format.sign);
      if (code == format.largest_code) break;
      const float middle = (value / 2) + (format.value(code + 1) / 2);
      ASSERT_EQ(format.narrow(middle), code + (code % 2));
      ASSERT_EQ(format.narrow(std::nextafter(middle, 0.0F)), code);
      ASSERT_EQ(format.narrow(std::nextafter(middle, INFINITY)), code + 1);
    }
    EXPECT_TRUE(std::isnan(format.widen(format.narrow(NAN))));
  }
  EXPECT_EQ(fp8_to_float(float_to_fp8(-INFINITY)), -448);
  EXPECT_EQ(fp16_to_float(float_to_fp16(65520)), INFINITY);
}

TEST(Hadamard, IsSylvestersMatrixOverTheRootOfItsSize) {
  for (int block = 1; block <= kMaxHadamardBlock; block *= 2) {
    const int one = block + (block * 2 / 3);
    std::vector<float> values(2 * block);
    values[one] = 1;
    rotate(values, block);
    for (int i = 0; i < 2 * block; ++i) {
      const int sign =
          std::popcount(static_cast<unsigned>(i & one & (block - 1))) % 2 == 0 ? 1 : -1;
      ASSERT_NEAR(values[i], i < block ? 0 : sign / std::sqrt(block), 1e-7) << block;
    }
  }
}

TEST(Activations, Int8DividesBy127AndAHalfAndRoundsToEven) {
  std::vector<float> values = {255, -255, 1, 3, 5, -5.02F, 0};
  EXPECT_EQ(quantize_activations(values, {.activations = ActivationType::Int8}, 0), 2);
  EXPECT_EQ(values, (std::vector<float>{127, -128, 0, 2, 2, -3, 0}));
}

// Each bf16 value and its neighbours in fp32, which takes in every tie and both of its sides.
TEST(Activations, RoundingToFp8IsNarrowingAndWidening) {
  for (std::uint32_t high = 0; high < 0x10000; ++high) {
    for (const std::uint32_t low : {0U, 1U, 0xFFFFU}) {
      const auto value = std::bit_cast<float>((high << 16) | low);
      if (std::isnan(value)) continue;
      ASSERT_EQ(std::bit_cast<int>(round_to_fp8(value)),
                std::bit_cast<int>(fp8_to_float(float_to_fp8(value))))
          << value;
    }
  }
}

TEST(Activations, Fp8ScalesTo448AndAStaticScaleClips) {
  Scheme scheme{.activations = ActivationType::Fp8};
  std::vector<float> values = {-896, 34, 38, 0.004F};
  EXPECT_EQ(quantize_activations(values, scheme, 0), 2);
  EXPECT_EQ(values, (std::vector<float>{-448, 16, 20, 0x1p-9F}));
  scheme.scaling = ActivationScaling::Static;
  values = {1000, 10};
  EXPECT_EQ(quantize_activations(values, scheme, 0.5F), 0.5F);
  EXPECT_EQ(values, (std::vector<float>{448, 20}));
}

TEST(Activations, EachGroupHasItsOwnScale) {
  std::vector<float> row(130, 0x1p-20F);
  row[0] = 448;
  row[129] = 448 * 0x1p-20F;
  simulate_input(row, scheme_named("fp8_block"), 0);
  EXPECT_EQ(row[127], 0);
  EXPECT_EQ(row[128], 0x1p-20F);
}

// Through an identity matrix, a back end shows its quantized input. With a scale that is a power of
// two, that is exact in bf16, so a back end that skips quantizing or rounds a tie otherwise fails.
TEST(Activations, EveryBackEndMakesTheDeclaredCodes) {
  constexpr int kSize = 256;
  Random random(5);
  for (const char* name :
       {"w8a8", "w8a8_g128", "w4a8", "w4afp8", "w4afp8_g32", "fp8_channel", "fp8_block"}) {
    const Scheme scheme = scheme_named(name);
    const bool int8 = scheme.activations == ActivationType::Int8;
    MatrixSource identity{.scheme = scheme, .rows = kSize, .columns = kSize};
    identity.read = [&](int64_t first, int64_t count) {
      QuantizedRows band(scheme, count, kSize);
      std::ranges::fill(band.scales, 1.0F);
      for (int64_t row = 0; row < count; ++row) {
        band.row(row)[first + row] = scheme.weights == WeightType::Fp8 ? float_to_fp8(1) : 1;
      }
      return band;
    };
    const Layer layer({{identity}});
    Inputs inputs(layer.layout, 20, 1, random);
    Output expected = poisoned_output(layer.layout, inputs);
    for (int token = 0; token < inputs.tokens; ++token) {
      for (const int column : {3, 200})
        inputs.set(token, column, (int8 ? 127.5F : 448.0F) / (token % 2 == 0 ? 16 : -16));
      std::vector<float> row(kSize);
      for (int k = 0; k < kSize; ++k) row[k] = bf16_to_float(inputs.x[(token * kSize) + k]);
      simulate_input(row, scheme, 0);
      for (int k = 0; k < kSize; ++k) expected.bits[(token * kSize) + k] = float_to_bf16(row[k]);
    }
    for (const Runner& runner : all_runners()) {
      const bool has_terms = runner.name.starts_with("avx") || runner.name == "amx";
      const bool substitutes_int8 = has_terms && std::string(name) == "w4afp8";
      if (!runner.available || substitutes_int8) continue;
      EXPECT_TRUE(rows_match(runner.run(layer, inputs), expected, 0)) << runner << " " << name;
    }
  }
}

TEST(Crc32c, MatchesItsCheckValueInOnePieceAndInTwo) {
  const std::string text = "123456789";
  const auto bytes = std::as_bytes(std::span(text));
  EXPECT_EQ(crc32c(bytes), 0xE3069283);
  EXPECT_EQ(crc32c(bytes.subspan(4), crc32c(bytes.first(4))), 0xE3069283);
  EXPECT_EQ(crc32c_of_both(crc32c(bytes.first(4)), crc32c(bytes.subspan(4)), 5), 0xE3069283);
}

}  // namespace
}  // namespace moeq::testing

// The integer kernels on inputs that one int8 code for each value cannot hold.
#include <cmath>
#include <cstring>
#include <functional>
#include <optional>

#include "core/float_formats.hpp"
#include "core/text.hpp"
#include "cpu/activation.hpp"
#include "cpu/error_check.hpp"
#include "cpu/product.hpp"
#include "quant/recipe.hpp"
#include "support/support.hpp"

namespace moeq::testing {
namespace {

using cpu::Kernels;

constexpr int kInputs = 400;
constexpr int kSize = 256;
constexpr int kRowsOfX = 12;

// The size of each input. Those above 1 are outliers.
struct Pattern {
  const char* name;
  std::function<float(int64_t)> size;
};

const std::vector<Pattern>& patterns() {
  static const std::vector<Pattern> all = {
      {"one of 30", [](int64_t k) { return k % 128 == 9 ? 30 : 1; }},
      {"one of 5,600", [](int64_t k) { return k == 201 ? 5600 : 1; }},
      {"two of 10^5", [](int64_t k) { return k % 200 == 77 ? 1e5F : 1; }},
      {"one of 10^15", [](int64_t k) { return k == 0 ? 1e15F : 1; }},
      {"a half of 8", [](int64_t k) { return k % 2 == 0 ? 8 : 1; }},
      {"nearly all of 300", [](int64_t k) { return k % 16 == 3 ? 1 : 300; }},
      {"tiers", [](int64_t k) { return k % 3 == 0 ? std::pow(9.0F, k / 3 % 6) : 1; }},
      {"a heavy tail",
       [](int64_t k) { return std::max(1.0F, 900.0F / (1 + (k * 37 % 128)) - 14); }}};
  return all;
}

// Changes the code at (row, column) to what `code_of` gives, if it does, counted from the zero
// point.
using CodeOf = std::function<std::optional<int>(int64_t, int64_t)>;

MatrixSource with_codes(MatrixSource matrix, const CodeOf& code_of) {
  matrix.read = [code_of, old = matrix](int64_t first, int64_t count) {
    QuantizedRows band = old.read(first, count);
    for (int64_t i = 0; i < count * old.columns; ++i) {
      const auto [row, k] = std::div(i, old.columns);
      const std::optional<int> code = code_of(first + row, k);
      if (!code) continue;
      const int64_t group =
          old.scheme.reordered ? old.group_of_input[k] : k / old.scheme.group_length(old.columns);
      const int zero = old.scheme.zero_points ? band.zero_points[(row * band.groups) + group] : 0;
      band.row(row)[k] = old.scheme.weights == WeightType::Fp4
                             ? float_to_fp4(static_cast<float>(*code))
                             : static_cast<std::uint8_t>(std::clamp(zero + *code, -8, 7));
    }
    return band;
  };
  return matrix;
}

// Its rows from `first_row` on ignore the outliers.
MatrixSource blind_to(const Pattern& pattern, const MatrixSource& matrix, int first_row = 0) {
  return with_codes(matrix, [=](int64_t row, int64_t k) {
    return row % kTilePairs >= first_row && pattern.size(k) > 1 ? std::optional(0) : std::nullopt;
  });
}

MatrixSource with_scales(MatrixSource matrix,
                         const std::function<double(int64_t, double)>& change) {
  matrix.read = [change, read = matrix.read](int64_t first, int64_t count) {
    QuantizedRows band = read(first, count);
    for (int64_t i = 0; i < std::ssize(band.scales); ++i) {
      const DType type = band.scheme.scale_type;
      const auto scale = static_cast<float>(change(first + (i / band.groups), band.scales[i]));
      band.scales[i] =
          band.scheme.weights == WeightType::Fp4
              ? byte_scale_to_float(type, float_to_byte_scale(type, std::min(scale, 448.0F)))
              : round_to(DType::BFloat16, scale);
    }
    return band;
  };
  return matrix;
}

class CpuOutlierTest : public ::testing::TestWithParam<NamedScheme> {
 protected:
  void SetUp() override {
    if (!cpu::can_run(Kernels::Avx2)) GTEST_SKIP() << "this machine has no integer kernels";
  }

  MatrixSource matrix(int64_t rows, int64_t columns) {
    MatrixSource source = random_matrix(GetParam().scheme, rows, columns, random_);
    source.input_scale *= 64;  // So that a static scale lets outliers through.
    return source;
  }

  BlockSource expert() {
    BlockSource block = {matrix(kSize, kInputs), matrix(kSize, kInputs), matrix(kInputs, kSize)};
    block[kUp].input_scale = block[kGate].input_scale;
    block[kUp].group_of_input = block[kGate].group_of_input;
    return block;
  }

  // Every third token is an ordinary one.
  Inputs inputs_of(const Layer& layer, const std::function<float(int64_t)>& size) {
    Inputs inputs(layer.layout, kRowsOfX, 1, random_);
    for (int64_t i = 0; i < kRowsOfX * inputs.columns; ++i) {
      if (i / inputs.columns % 3 == 2) continue;
      inputs.set(0, i, size(i % inputs.columns) * std::normal_distribution<float>()(random_));
    }
    return inputs;
  }

  // The bounds of docs/schemes.md.
  static void expect_holds(const Layer& layer, Inputs inputs) {
    const bool fp8 = GetParam().scheme.activations == ActivationType::Fp8;
    const Output found = run_on_cpu(layer, inputs, Kernels::Avx2);
    EXPECT_TRUE(rows_match(found, run_on_cpu(layer, inputs, Kernels::Reference),
                           fp8 && !layer.layout.is_dense() ? 0.12 : 0.04));
    if (cpu::can_run(Kernels::Avx512)) {
      EXPECT_TRUE(run_on_cpu(layer, inputs, Kernels::Avx512) == found);
    }
    for (inputs.tokens = 1; inputs.tokens <= 4; inputs.tokens += 3) {
      const int64_t last = inputs.tokens - 1;
      EXPECT_TRUE(run_on_cpu(layer, inputs, Kernels::Avx2).row(last) == found.row(last)) << last;
    }
  }

  Random random_{3};
};

TEST_P(CpuOutlierTest, ADenseLayerKeepsTheSmallInputs) {
  for (const Pattern& pattern : patterns()) {
    SCOPED_TRACE(pattern.name);
    const MatrixSource plain = matrix(200, kInputs);
    for (const MatrixSource& each : {plain, blind_to(pattern, plain)}) {
      const Layer layer({{each}});
      expect_holds(layer, inputs_of(layer, pattern.size));
    }
  }
}

TEST_P(CpuOutlierTest, GateAndUpKeepTheSmallInputs) {
  for (const Pattern& pattern : patterns()) {
    SCOPED_TRACE(pattern.name);
    BlockSource block = expert();
    for (const Projection projection : {kGate, kUp}) {
      block[projection] = blind_to(pattern, block[projection]);
      const Layer layer({block});
      expect_holds(layer, inputs_of(layer, pattern.size));
    }
  }
}

TEST_P(CpuOutlierTest, OtherFunctionsKeepTheSmallInputs) {
  for (const Pattern& pattern : patterns()) {
    BlockSource block = expert();
    for (const Projection each : {kGate, kUp}) block[each] = blind_to(pattern, block[each]);
    for (const ExpertFunction& function :
         {kLikeGptOss, kSquaredRelu, {.activation = Activation::GeluTanh}}) {
      SCOPED_TRACE(concat(pattern.name, ", ", function.describe()));
      const Layer layer({block}, function);
      expect_holds(layer, inputs_of(layer, pattern.size));
    }
  }
}

TEST_P(CpuOutlierTest, DownKeepsTheSmallHiddenValues) {
  for (const Pattern& pattern : patterns()) {
    SCOPED_TRACE(pattern.name);
    BlockSource block = expert();
    block[kUp] =
        with_scales(block[kUp], [&](int64_t row, double s) { return s * pattern.size(row); });
    block[kDown] = blind_to(pattern, block[kDown]);
    const Layer layer({block});
    expect_holds(layer, Inputs(layer.layout, kRowsOfX, 1, random_));
  }
}

// The rotation spreads the large values over every input of down, whose weights cancel them again.
TEST_P(CpuOutlierTest, ARotatedDownThatCancelsLargeHiddenValues) {
  if (GetParam().scheme.reordered) GTEST_SKIP() << "never rotated";
  BlockSource block = expert();
  block[kUp] =
      with_scales(block[kUp], [](int64_t row, double s) { return row % 2 == 0 ? 12 * s : s; });
  // A pair (a, 0) becomes two equal values, which meet opposite weights.
  block[kDown].scheme.hadamard_block = 2;
  block[kDown] = with_codes(block[kDown], [](int64_t row, int64_t k) {
    return static_cast<int>(((row + 3) * (k / 2 + 5) * 7919 % 101 % 15) - 7) *
           (k % 2 == 0 ? 1 : -1);
  });
  const Layer layer({block});
  expect_holds(layer, Inputs(layer.layout, kRowsOfX, 1, random_));
}

TEST_P(CpuOutlierTest, LargeHiddenValuesDoNotSpeakForTheOthers) {
  constexpr int kLarge = 20;  // Of each 32. They see the outliers, and down ignores them.
  const Pattern pattern{"", [](int64_t k) { return k % 8 == 0 ? 60 : 1; }};
  BlockSource block = expert();
  for (const Projection each : {kGate, kUp}) block[each] = blind_to(pattern, block[each], kLarge);
  block[kDown] =
      blind_to({"", [](int64_t k) { return k % kTilePairs < kLarge ? 2 : 1; }}, block[kDown]);
  const Layer layer({block});
  expect_holds(layer, inputs_of(layer, pattern.size));
}

TEST_P(CpuOutlierTest, AnOutlierThatClosesEveryGate) {
  BlockSource block = expert();
  const double scale = GetParam().scheme.weight_bits() == 4 ? 0x1p-6 : 0x1p-9;
  block[kGate] = with_scales(block[kGate], [=](int64_t /*row*/, double /*old*/) { return scale; });
  block[kGate] = with_codes(block[kGate], [](int64_t /*row*/, int64_t k) {
    return k % 2 == 0 ? std::optional(-7) : std::nullopt;
  });
  const Layer layer({block});
  Inputs inputs(layer.layout, kRowsOfX, 1, random_);
  for (int64_t i = 0; i < kRowsOfX * kInputs; i += 2) {
    inputs.set(0, i, std::uniform_real_distribution<float>(0, 0.03F / scale)(random_));
  }
  expect_holds(layer, inputs);
}

TEST_P(CpuOutlierTest, EqualInputsAndWeightsOfOneSign) {
  const auto code_of = [](int64_t /*row*/, int64_t k) { return k % 128 == 0 ? 0 : 7; };
  const Layer layer({{with_scales(with_codes(matrix(70, 256), code_of),
                                  [](int64_t /*row*/, double old) { return std::abs(old); })}});
  Inputs inputs(layer.layout, kRowsOfX, 1, random_);
  // An int8 code of the others is 1.45, 2.45 and so on.
  for (int64_t i = 0; i < kRowsOfX * 256; ++i) {
    inputs.set(0, i, i % 128 == 0 ? 127 / (1.45F + static_cast<float>(i >> 8)) : 1);
  }
  expect_holds(layer, inputs);
}

TEST_P(CpuOutlierTest, GateAndUpThatAreNotFused) {
  const Pattern& pattern = patterns()[1];
  BlockSource block = expert();
  block[kGate] = blind_to(pattern, block[kGate]);
  const Scheme other{.weights = WeightType::Int4, .group_size = 256};
  block[kUp] = blind_to(pattern, random_matrix(other, kSize, kInputs, random_));
  const Layer layer({block});
  ASSERT_FALSE(layer.layout.block(0).is_fused());
  expect_holds(layer, inputs_of(layer, pattern.size));
}

// No sum ever stands above its error, so the terms must come to an end by themselves.
TEST_P(CpuOutlierTest, WeightsOfZeroGiveZeros) {
  const Layer layer({{with_codes(matrix(70, kInputs), [](int64_t, int64_t) { return 0; })}});
  const Output found = run_on_cpu(layer, inputs_of(layer, patterns()[6].size), Kernels::Avx2);
  for (int token = 0; token < kRowsOfX; ++token)
    EXPECT_EQ(found.row(token), std::vector<float>(70));
}

std::vector<NamedScheme> schemes_with_terms() {
  std::vector<NamedScheme> schemes = {{"w8a16", {.weights = WeightType::Int8}}};
  for (const NamedScheme& named : all_schemes()) {
    if (multiplies_integers(named.scheme, Kernels::Avx2) &&
        named.scheme.activations != ActivationType::Int8) {
      schemes.push_back(named);
      // The tests make scales beyond fp16's range.
      schemes.back().scheme.narrow_scales = false;
    }
  }
  return schemes;
}

INSTANTIATE_TEST_SUITE_P(, CpuOutlierTest, ::testing::ValuesIn(schemes_with_terms()), test_name);

// The share of strips whose first term does not do, which is what the speed depends on.
double share_refined(const Layer& layer, Projection projection, std::span<const float> rows) {
  const MatrixLayout& matrix = layer.layout.block(0).matrix_of(projection);
  const cpu::Product product(matrix, Kernels::Avx2);
  const cpu::Role of_x = matrix.ends_in_swiglu ? cpu::Role::GateAndUp : cpu::Role::OtherFunction;
  cpu::ErrorCheck check(matrix, layer.bytes.get(), projection == kDown ? cpu::Role::Down : of_x,
                        layer.layout.function());
  const Buffer term = host_buffer(product.input_bytes());
  double refined = 0;
  double strips = 0;
  for (; !rows.empty(); rows = rows.subspan(matrix.columns)) {
    std::vector<float> values(rows.begin(), rows.begin() + matrix.columns);
    product.prepare(layer.bytes.get(), values, term.get());
    for (int64_t tile = 0; tile < matrix.row_tiles; ++tile, ++strips) {
      cpu::StripSums sums{};
      cpu::StripSums scales{};
      product.multiply(layer.bytes.get(), tile, std::array<const std::byte*, 1>{term.get()},
                       nullptr, &sums, &scales);
      check.start_strip(tile, scales);
      const cpu::TermFormat format = product.term_format();
      refined +=
          static_cast<double>(check.too_coarse(&sums, std::array{format.errors(term.get())}));
      if (projection == kDown) {
        EXPECT_EQ(check.magnifying(&sums, std::array{format.norms(term.get())}), 0U);
      }
    }
  }
  return refined / strips;
}

TEST(CpuOutlier, GaussianExpertsAndInputsRarelyTakeASecondTerm) {
  if (!cpu::can_run(Kernels::Avx2)) GTEST_SKIP() << "this machine has no integer kernels";
  constexpr int kWidth = 512;
  Random random(2);
  const auto gaussian = [&](int count, float size) {
    std::vector<float> values(count);
    for (float& value : values) value = std::normal_distribution<float>(0, size)(random);
    return values;
  };
  const std::vector<float> x = gaussian(60 * kWidth, 1);
  std::vector<float> hidden = gaussian(60 * kWidth, 1);
  cpu::activate({}, x.data(), hidden.data(), hidden, Kernels::Avx2);
  const std::vector<float> weights = gaussian(kWidth * kWidth, 0.044F);
  const auto read = [&](int64_t first, std::span<std::byte> target) {
    std::memcpy(target.data(), at_byte(weights.data(), first), target.size());
  };
  for (const auto& [name, group] : {std::pair("w4afp8", 128),
                                    {"w4a16", 128},
                                    {"w4a16-asym", 128},
                                    {"w4a16", 32},
                                    {"w4a16-asym", 32},
                                    {"mxfp4", 32},
                                    {"nvfp4", 16}}) {
    SCOPED_TRACE(concat(name, " in groups of ", group));
    Recipe recipe = Recipe::named(name);
    recipe.scheme.group_size = group;
    const MatrixSource matrix =
        recipe.apply(float_matrix("gaussian", kWidth, kWidth, {DType::Float32, read}), false);
    const Layer layer({{matrix, matrix, matrix}});
    EXPECT_LT(share_refined(layer, kGate, x), 0.02);
    // A tile's error is put down to its larger groups, most of all where scales are powers of two.
    EXPECT_LT(share_refined(layer, kDown, hidden), group == 128 ? 0.03 : 0.1);
    for (const ExpertFunction& function : {kLikeGptOss, kSquaredRelu}) {
      const Layer other({{matrix, matrix, matrix}}, function);
      EXPECT_LT(share_refined(other, kGate, x), 0.02) << function.describe();
    }
  }
}

}  // namespace
}  // namespace moeq::testing

// The GPU keeps W4AFP8's totals in fp16, so their range is tried at both ends, on every back end.
#include <algorithm>
#include <cstring>

#include "core/float_formats.hpp"
#include "core/tensor.hpp"
#include "quant/recipe.hpp"
#include "support/runners.hpp"

namespace moeq::testing {
namespace {

// (row, group, the scale that it had)
using ScaleOf = std::function<double(int64_t, int64_t, double)>;

MatrixSource with_scales(MatrixSource matrix, const ScaleOf& scale_of) {
  matrix.read = [scale_of, read = matrix.read](int64_t first, int64_t count) {
    QuantizedRows band = read(first, count);
    for (int64_t i = 0; i < std::ssize(band.scales); ++i)
      band.scales[i] = scale_of(first + (i / band.groups), i % band.groups, band.scales[i]);
    return band;
  };
  return matrix;
}

// Each output is a row of its own, so that a small one is not hidden behind the large.
Output by_output(const Output& output) {
  Output result{std::ssize(output.bits) / output.columns, output.dtype, output.bits};
  transpose(output.bits.data(), result.columns, output.columns, 2, result.bits.data(),
            result.columns);
  return result;
}

class ScaleRangeTest : public ::testing::TestWithParam<Runner> {
 protected:
  void SetUp() override {
    if (!GetParam().available) GTEST_SKIP() << "this machine cannot run " << GetParam().name;
  }

  // Whole numbers up to 7 with a 7 in every group, which FP8 and the CPU's int8 both hold well.
  Inputs inputs_for(const Layer& layer) {
    Inputs inputs(layer.layout, 40, 1, random_);
    for (int64_t token = 0; token < inputs.tokens; ++token) {
      for (int64_t column = 0; column < inputs.columns; ++column)
        inputs.set(token, column, column % 128 == 0 ? 7 : static_cast<int>(random_() % 15) - 7);
    }
    return inputs;
  }

  static void expect_close(const Layer& layer, const Inputs& inputs, double bound) {
    const Output found = GetParam().run(layer, inputs);
    const Output expected = run_on_cpu(layer, inputs, cpu::Kernels::Reference);
    EXPECT_TRUE(rows_match(by_output(found), by_output(expected), bound));
    if (GetParam().name == "gpu") expect_the_same_from_other_schedules(layer, inputs, found);
  }

  Random random_{11};
};

TEST_P(ScaleRangeTest, ScalesThatRiseFallAndJumpAlongARow) {
  const auto scale_of = [](int64_t row, int64_t group, double scale) {
    const std::array<int64_t, 6> exponents = {
        group, -group, 5 * group, group == 7 ? 12 : 0, group % 2 * 30, group < 5 ? -40 : 0};
    const auto exponent = static_cast<int>(exponents[row % 6] + ((row % 7 - 4) * 15));
    return std::ldexp(scale == 0 ? 0x1p-7 : scale, exponent);
  };
  const Layer layer(
      {{with_scales(random_matrix(scheme_named("w4afp8"), 70, 1536, random_), scale_of)}});
  expect_close(layer, inputs_for(layer), 0.008);
}

TEST_P(ScaleRangeTest, TheLargestSumsOfTheLongestRow) {
  MatrixSource matrix{.scheme = scheme_named("w4afp8"), .rows = 4, .columns = kMaxColumns};
  matrix.read = [scheme = matrix.scheme](int64_t /*first*/, int64_t count) {
    QuantizedRows band(scheme, count, kMaxColumns);
    std::memset(band.codes.data(), -8, band.codes.size());
    return band;
  };
  // The scale of row 3 is the largest that leaves the unit where the first group put it.
  const Layer layer({{with_scales(matrix, [](int64_t row, int64_t group, double /*scale*/) {
    return group == 0 ? 1 : std::ldexp(1, static_cast<int>(row));
  })}});
  Inputs inputs(layer.layout, 2, 1, random_);
  std::ranges::fill(inputs.x, float_to_bf16(1));
  // Equal terms all round the same way. Each of 256 additions may lose 2^-11 of a total that grows.
  expect_close(layer, inputs, 256 * 0x1p-12);
}

TEST_P(ScaleRangeTest, AGroupOfZerosAmongTinyWeights) {
  std::vector<float> weights(8 * 512);
  std::normal_distribution<float> normal(0, 1e-20F);
  for (std::size_t i = 0; i < weights.size(); ++i)
    weights[i] = i / 128 % 4 == i / 512 % 4 ? 0 : normal(random_);
  const auto read = [&](int64_t first, std::span<std::byte> target) {
    std::memcpy(target.data(), at_byte(weights.data(), first), target.size());
  };
  const Layer layer({{Recipe::named("w4afp8").apply(
      float_matrix("tiny", 8, 512, {DType::Float32, read}), false)}});
  expect_close(layer, inputs_for(layer), 0.008);
}

INSTANTIATE_TEST_SUITE_P(, ScaleRangeTest, ::testing::ValuesIn(all_runners()),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace moeq::testing

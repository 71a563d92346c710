// Every scheme on every back end.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/error.hpp"
#include "core/tensor.hpp"
#include "quant/activations.hpp"
#include "runners.hpp"

namespace moeq::testing {
namespace {

// One rounding of the result to bf16 on either side is at most 2^-8 of each value.
constexpr double kRounding = 0.004;

// The layer straight from the sources, with no packing, sorting or tiles.
Output plain_evaluation(const Layer& layer, const Inputs& inputs) {
  const auto apply = [](const MatrixSource& matrix, std::vector<float> x) {
    simulate_input(x, matrix.scheme, matrix.input_scale);
    const QuantizedRows plain = matrix.read(0, matrix.rows);
    std::vector<float> weights(matrix.columns);
    std::vector<float> y(matrix.rows);
    for (int64_t n = 0; n < matrix.rows; ++n) {
      plain.dequantize(n, matrix.group_of_input, weights);
      double sum = 0;
      for (int64_t k = 0; k < matrix.columns; ++k) sum += double{weights[k]} * x[k];
      y[n] = static_cast<float>(sum);
    }
    return y;
  };
  Output output = poisoned_output(layer.layout, inputs);
  for (int64_t token = 0; token < inputs.tokens; ++token) {
    std::vector<float> x(inputs.columns);
    widen(&inputs.x[token * inputs.columns], inputs.dtype, x);
    std::vector<float> sum(output.columns);
    if (layer.layout.is_dense()) sum = apply(layer.sources[0][0], x);
    for (int64_t slot = token * inputs.top_k;
         slot < (token + 1) * inputs.top_k && !inputs.ids.empty(); ++slot) {
      const BlockSource& expert = layer.sources[inputs.ids[slot]];
      std::vector<float> hidden = apply(expert[kGate], x);
      const std::vector<float> up = apply(expert[kUp], x);
      for (std::size_t i = 0; i < up.size(); ++i) {
        hidden[i] = hidden[i] / (1 + std::exp(-hidden[i])) * up[i];
      }
      const std::vector<float> y = apply(expert[kDown], hidden);
      for (std::size_t i = 0; i < y.size(); ++i) sum[i] += inputs.weights[slot] * y[i];
    }
    narrow(sum, inputs.dtype, &output.bits[token * output.columns]);
  }
  return output;
}

class LayerTest : public ::testing::TestWithParam<std::tuple<Runner, NamedScheme>> {
 protected:
  void SetUp() override {
    if (!runner().available) GTEST_SKIP() << "this machine cannot run " << runner().name;
  }

  static const Runner& runner() { return std::get<0>(GetParam()); }
  static const Scheme& scheme() { return std::get<1>(GetParam()).scheme; }
  static Output run(const Layer& layer, const Inputs& inputs) {
    return runner().run(layer, inputs);
  }

  static bool substitutes_int8() {
    return runner().name.starts_with("avx") &&
           cpu::multiplies_integers(scheme(), cpu::Kernels::Avx2) &&
           scheme().activations != ActivationType::Int8;
  }

  // One product. FP8 rounding is 2.7% of a value on average, and int8 rounding in groups 0.7%;
  // where the one stands in for the other, the distance is both. A row in which a few outputs
  // dominate can be at nearly three times the average.
  static double dense_bound() {
    if (!substitutes_int8()) return kRounding;
    return scheme().activations == ActivationType::Fp8 ? 0.05 : 0.02;
  }

  // A whole expert. A hidden value that differs in its last bits can fall on the other side of a
  // rounding boundary, and is then a whole step off. The GPU keeps hidden values in bf16, which
  // does that to about one in 30; float sums do it to a few rows only.
  static double expert_bound() {
    if (substitutes_int8()) return scheme().activations == ActivationType::Fp8 ? 0.12 : 0.04;
    if (scheme().activations == ActivationType::Unquantized) return 2 * kRounding;
    return runner().name == "gpu" ? 0.04 : 0.025;
  }

  static void expect_matches_reference(const Layer& layer, const Inputs& inputs) {
    const Output expected = runner().name == "reference"
                                ? plain_evaluation(layer, inputs)
                                : run_on_cpu(layer, inputs, cpu::Kernels::Reference);
    EXPECT_TRUE(rows_match(run(layer, inputs), expected,
                           layer.layout.is_dense() ? dense_bound() : expert_bound()))
        << inputs.tokens << " tokens, " << layer.layout.inputs() << " inputs, "
        << layer.layout.intermediate() << " in the middle";
  }

  Layer small_layer() { return Layer::uniform(scheme(), 5, 256, 192, random_); }

  Random random_{7};
};

TEST_P(LayerTest, ExpertsMatchOnRaggedShapes) {
  const std::vector<std::array<int, 5>> cases = {{256, 128, 4, 1, 2},
                                                 {200, 96, 7, 19, 3},
                                                 {384, 320, 3, 70, 2},
                                                 {1100, 1408, 2, 3, 2},
                                                 {131, 77, 40, 9, 35}};
  for (const auto& [hidden, intermediate, experts, tokens, top_k] : cases) {
    const Layer layer = Layer::uniform(scheme(), experts, hidden, intermediate, random_);
    const DType dtype =
        tokens % 3 == 0 && scheme().is_quantized() ? DType::Float16 : DType::BFloat16;
    expect_matches_reference(layer, Inputs(layer.layout, tokens, top_k, random_, dtype));
  }
}

TEST_P(LayerTest, DenseMatchesInTheLastRowsAndColumns) {
  for (const auto& [rows, columns, tokens] :
       std::vector<std::array<int, 3>>{{576, 2048, 5}, {1, 1, 2}, {130, 250, 150}}) {
    const Layer layer({{random_matrix(scheme(), rows, columns, random_)}});
    expect_matches_reference(layer, Inputs(layer.layout, tokens, 1, random_));
  }
}

TEST_P(LayerTest, EveryHadamardBlockMatches) {
  if (!scheme().is_quantized() || scheme().reordered) GTEST_SKIP() << "never rotated";
  Scheme rotated = scheme();
  for (rotated.hadamard_block = 2; rotated.hadamard_block <= kMaxHadamardBlock;
       rotated.hadamard_block *= 2) {
    const Layer layer({{random_matrix(rotated, 64, 2048, random_)}});
    const Inputs inputs(layer.layout, 3, 1, random_);
    // Rotated values are sums, whose last bits depend on the order; see expert_bound.
    EXPECT_TRUE(rows_match(run(layer, inputs), plain_evaluation(layer, inputs),
                           std::max(dense_bound(), 0.01)))
        << rotated.hadamard_block;
  }
}

TEST_P(LayerTest, NoTokensAndOneExpertForAll) {
  const Layer layer = small_layer();
  EXPECT_TRUE(run(layer, Inputs(layer.layout, 0, 2, random_)).bits.empty());
  Inputs inputs(layer.layout, 70, 2, random_);
  std::ranges::fill(inputs.ids, 3);
  expect_matches_reference(layer, inputs);
}

TEST_P(LayerTest, IdsOutOfRangeAreSkippedAndARepeatCountsTwice) {
  const Layer layer = small_layer();
  Inputs inputs(layer.layout, 3, 3, random_);
  std::copy_n(inputs.x.begin(), inputs.columns, inputs.x.begin() + inputs.columns);
  const float nan = std::numeric_limits<float>::quiet_NaN();
  inputs.ids = {2, -1, 5, 2, 2, std::numeric_limits<int>::min(), -7, 5, 1 << 30};
  inputs.weights = {1, nan, 1, 0.5F, 0.5F, 1, nan, 1, 1};
  const Output output = run(layer, inputs);
  EXPECT_NE(output.row(0), std::vector<float>(output.columns));
  EXPECT_EQ(output.row(0), output.row(1));
  EXPECT_EQ(output.row(2), std::vector<float>(output.columns));

  std::ranges::fill(inputs.ids, -1);
  EXPECT_EQ(run(layer, inputs).row(0), std::vector<float>(output.columns));
}

TEST_P(LayerTest, ARowDoesNotDependOnItsNeighbours) {
  const Layer layer = small_layer();
  Inputs inputs(layer.layout, 90, 2, random_);
  const Output clean = run(layer, inputs);
  inputs.set(1, 17, std::numeric_limits<float>::quiet_NaN());
  inputs.set(2, 200, std::numeric_limits<float>::infinity());
  for (int column = 0; column < inputs.columns; ++column) inputs.set(3, column, 0);
  const Output padded = run(layer, inputs);
  for (int token = 4; token < inputs.tokens; ++token)
    ASSERT_EQ(padded.row(token), clean.row(token));
  EXPECT_FALSE(std::isfinite(padded.row(1)[0]));
  EXPECT_FALSE(std::isfinite(padded.row(2)[0]));
  EXPECT_EQ(padded.row(3), std::vector<float>(padded.columns));

  inputs.tokens = 1;
  EXPECT_EQ(run(layer, inputs).row(0), clean.row(0));
}

TEST_P(LayerTest, TheSameCallGivesTheSameBits) {
  const Layer layer = small_layer();
  const Inputs inputs(layer.layout, runner().name == "gpu" ? 300 : 6, 3, random_);
  const Output first = run(layer, inputs);
  for (int i = 0; i < 20; ++i) ASSERT_TRUE(run(layer, inputs) == first);
}

TEST_P(LayerTest, Fp16NearItsMaximumDoesNotOverflowOnTheWay) {
  const Layer layer = small_layer();
  Inputs inputs(layer.layout, 4, 2, random_, DType::Float16);
  for (int64_t i = 0; i < 4 * inputs.columns; ++i) {
    inputs.set(0, i, std::uniform_real_distribution<float>(-65504, 65504)(random_));
  }
  const bool clips = scheme().scaling == ActivationScaling::Static;
  std::ranges::fill(inputs.weights, clips ? 1.0F : 1e-8F);
  expect_matches_reference(layer, inputs);
}

INSTANTIATE_TEST_SUITE_P(, LayerTest,
                         ::testing::Combine(::testing::ValuesIn(all_runners()),
                                            ::testing::ValuesIn(all_schemes())),
                         [](const auto& info) {
                           return concat(std::get<0>(info.param).name, "_",
                                         std::get<1>(info.param).name);
                         });

class BackendTest : public ::testing::TestWithParam<Runner> {
 protected:
  void SetUp() override {
    if (!GetParam().available) GTEST_SKIP() << "this machine cannot run " << GetParam().name;
  }

  Random random_{11};
};

// Against the same back end on one expert at a time, which LayerTest covers, so this can be exact.
TEST_P(BackendTest, AMixedLayerRunsEachExpertAsDeclared) {
  const Layer layer = Layer::mixed(200, 160, random_);
  Inputs inputs(layer.layout, 150, 1, random_);
  const Output together = GetParam().run(layer, inputs);
  const std::vector<int> ids = inputs.ids;
  std::ranges::fill(inputs.ids, 0);
  for (int expert = 0; expert < layer.layout.experts(); ++expert) {
    const Layer alone({layer.sources[expert]});
    const Output expected = GetParam().run(alone, inputs);
    if (!alone.layout.kinds()[0].is_fused()) {
      EXPECT_TRUE(rows_match(expected, plain_evaluation(alone, inputs),
                             GetParam().name.starts_with("avx") ? 0.04 : 2 * kRounding));
    }
    for (int token = 0; token < inputs.tokens; ++token) {
      if (ids[token] != expert) continue;
      ASSERT_EQ(together.row(token), expected.row(token)) << "expert " << expert;
    }
  }
}

TEST_P(BackendTest, Int8ExtremesSumExactly) {
  const Layer layer = Layer::of_two_codes(scheme_named("w8a8"), -128, 127);
  Inputs inputs(layer.layout, 1, 1, random_);
  for (int k = 0; k < 256; ++k) inputs.set(0, k, -128);
  EXPECT_EQ(GetParam().run(layer, inputs).row(0),
            (std::vector<float>{256 * 128 * 128, -256 * 128 * 127}));
}

INSTANTIATE_TEST_SUITE_P(, BackendTest, ::testing::ValuesIn(all_runners()),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace moeq::testing

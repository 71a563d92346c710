// Every scheme on every back end.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>

#include "core/error.hpp"
#include "core/tensor.hpp"
#include "quant/activations.hpp"
#include "support/runners.hpp"

namespace moeq::testing {
namespace {

// One rounding of the result to bf16 on either side is at most 2^-8 of each value.
constexpr double kRounding = 0.004;

// As transformers writes it.
float plain_function(const ExpertFunction& function, double gate, double up) {
  if (!function.has_gate) return static_cast<float>(std::pow(std::max(up, 0.0), 2));
  gate = std::min<double>(gate, function.gate_limit);
  const double inner = std::sqrt(2 / std::numbers::pi) * (gate + (0.044715 * std::pow(gate, 3)));
  const double activated = function.activation == Activation::GeluTanh
                               ? 0.5 * gate * (1 + std::tanh(inner))
                               : gate / (1 + std::exp(-function.alpha * gate));
  return static_cast<float>(
      std::min<double>(activated, function.activated_limit) *
      (std::clamp<double>(up, -function.up_limit, function.up_limit) + function.up_offset));
}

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
      const bool weighs_input = layer.layout.function().weighs_input;
      std::vector<float> input = x;
      for (float& value : input) value *= weighs_input ? inputs.weights[slot] : 1;
      std::vector<float> hidden = apply(expert[kGate], input);
      const std::vector<float> up = apply(expert[kUp], input);
      std::vector<float> biases = layer.biases[inputs.ids[slot]];
      biases.resize((2 * up.size()) + sum.size());
      for (std::size_t i = 0; i < up.size(); ++i) {
        hidden[i] = plain_function(layer.layout.function(), hidden[i] + biases[i],
                                   up[i] + biases[up.size() + i]);
      }
      const std::vector<float> y = apply(expert[kDown], hidden);
      for (std::size_t i = 0; i < y.size(); ++i)
        sum[i] += (weighs_input ? 1 : inputs.weights[slot]) * (y[i] + biases[(2 * up.size()) + i]);
    }
    narrow(sum, inputs.dtype, &output.bits[token * output.columns]);
  }
  return output;
}

// Rounding scatters a row's values and leaves its length along the expected row, so this can be
// held much tighter than the distance. It shows a wrong scale or routing weight.
::testing::AssertionResult gains_match(const Output& found, const Output& expected, double bound) {
  for (int64_t token = 0; token < std::ssize(expected.bits) / expected.columns; ++token) {
    const std::vector<float> left = found.row(token);
    const std::vector<float> right = expected.row(token);
    double along = 0;
    double norm = 0;
    for (int64_t i = 0; i < expected.columns; ++i) {
      along += double{left[i]} * right[i];
      norm += double{right[i]} * right[i];
    }
    if (!(std::abs(along - norm) <= bound * norm)) {
      return ::testing::AssertionFailure() << "row " << token << " is " << along / norm
                                           << " times the expected one, over 1 +- " << bound;
    }
  }
  return ::testing::AssertionSuccess();
}

// A few tokens and many take different kernels, on the GPU and on the CPU.
constexpr std::array kTokenCounts = {70, 4};

void expect_bad_ids_are_skipped(const Runner& runner, const Layer& layer, int tokens,
                                Random& random) {
  Inputs inputs(layer.layout, tokens, 3, random);
  std::copy_n(inputs.x.begin(), inputs.columns, inputs.x.begin() + inputs.columns);
  const int end = layer.layout.experts();
  std::ranges::copy(std::array{2, -1, end, 2, 2, INT32_MIN, -7, end, 1 << 30}, inputs.ids.begin());
  std::ranges::copy(std::array<float, 9>{1, NAN, 1, 0.5F, 0.5F, 1, NAN, 1, 1},
                    inputs.weights.begin());
  const Output output = runner.run(layer, inputs);
  EXPECT_NE(output.row(0), std::vector<float>(output.columns));
  EXPECT_EQ(output.row(0), output.row(1));
  EXPECT_EQ(output.row(2), std::vector<float>(output.columns));

  std::ranges::fill(inputs.ids, -1);
  EXPECT_EQ(runner.run(layer, inputs).bits, std::vector<std::uint16_t>(output.bits.size()));
}

// Tokens 1 to 3 become padding. The first has one bad value, and the second nothing else.
void expect_padding_is_harmless(const Runner& runner, const Layer& layer, int tokens,
                                Random& random) {
  Inputs inputs(layer.layout, tokens, layer.layout.is_dense() ? 1 : 2, random);
  const Output clean = runner.run(layer, inputs);
  for (const auto& [one, all] : {std::pair(NAN, INFINITY), std::pair(-INFINITY, NAN)}) {
    inputs.set(1, 17, one);
    for (int column = 0; column < inputs.columns; ++column) {
      inputs.set(2, column, all);
      inputs.set(3, column, 0);
    }
    const Output padded = runner.run(layer, inputs);
    ASSERT_EQ(padded.row(0), clean.row(0));
    for (int token = 4; token < tokens; ++token) ASSERT_EQ(padded.row(token), clean.row(token));
    EXPECT_FALSE(std::isfinite(padded.row(1)[0]));
    EXPECT_FALSE(std::isfinite(padded.row(2)[0]));
    EXPECT_EQ(padded.row(3), std::vector<float>(padded.columns));
  }
  inputs.tokens = 1;
  EXPECT_EQ(runner.run(layer, inputs).row(0), clean.row(0));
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
    return runner().has_integer_kernels && cpu::multiplies_integers(scheme(), cpu::Kernels::Avx2) &&
           scheme().activations != ActivationType::Int8;
  }

  // One product. An int8 term is 0.7% off on average. A row in which a few outputs dominate can be
  // at nearly three times that.
  static double dense_bound() { return substitutes_int8() ? 0.02 : kRounding; }

  // A whole expert. A hidden value that differs a little can fall on the other side of a rounding
  // boundary, and is then a whole step off. The GPU keeps hidden values in bf16, which does that to
  // about one in 30, and int8 terms do it to one in 10. Float sums do it to none of these rows.
  static double expert_bound() {
    const bool fp8 = scheme().activations == ActivationType::Fp8;
    if (substitutes_int8()) return fp8 ? 0.06 : 0.04;
    if (runner().name != "gpu" || scheme().activations == ActivationType::Unquantized) {
      return 2 * kRounding;
    }
    return fp8 ? 0.04 : 0.03;
  }

  static void expect_matches_reference(const Layer& layer, const Inputs& inputs) {
    SCOPED_TRACE(concat(inputs.tokens, " tokens, ", layer.layout.inputs(), " inputs, ",
                        layer.layout.intermediate(), " in the middle"));
    const Output expected = runner().name == "reference"
                                ? plain_evaluation(layer, inputs)
                                : run_on_cpu(layer, inputs, cpu::Kernels::Reference);
    const Output found = run(layer, inputs);
    const bool dense = layer.layout.is_dense();
    EXPECT_TRUE(rows_match(found, expected, dense ? dense_bound() : expert_bound()));
    EXPECT_TRUE(gains_match(found, expected, dense ? 0.01 : 0.0175));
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
                           runner().name == "gpu" ? 0.01 : dense_bound()))
        << rotated.hadamard_block;
  }
}

TEST_P(LayerTest, NoTokensAndOneExpertForAll) {
  const Layer layer = small_layer();
  EXPECT_TRUE(run(layer, Inputs(layer.layout, 0, 2, random_)).bits.empty());
  for (const int tokens : kTokenCounts) {
    Inputs inputs(layer.layout, tokens, 2, random_);
    std::ranges::fill(inputs.ids, 3);
    expect_matches_reference(layer, inputs);
  }
}

TEST_P(LayerTest, IdsOutOfRangeAreSkippedAndARepeatCountsTwice) {
  const Layer layer = small_layer();
  for (const int tokens : kTokenCounts)
    expect_bad_ids_are_skipped(runner(), layer, tokens, random_);
}

TEST_P(LayerTest, ARowDoesNotDependOnItsNeighbours) {
  for (const Layer& layer : {small_layer(), Layer({{random_matrix(scheme(), 70, 200, random_)}})}) {
    for (const int tokens : kTokenCounts)
      expect_padding_is_harmless(runner(), layer, tokens, random_);
  }
}

// The CPU takes so many slots in two passes. Few of them have an expert, which keeps it quick.
TEST_P(LayerTest, TheLastRowOfALongBatchEqualsACopyPlacedFirst) {
  const Layer layer = Layer::uniform(scheme(), 3, 64, 2048, random_);
  constexpr int kTopK = 32;
  Inputs inputs(layer.layout, 1000, kTopK, random_);
  std::fill(inputs.ids.begin() + 2, inputs.ids.end(), -1);
  std::copy_n(inputs.ids.begin(), kTopK, inputs.ids.end() - kTopK);
  std::copy_n(inputs.weights.begin(), kTopK, inputs.weights.end() - kTopK);
  const Output apart = run(layer, inputs);
  EXPECT_NE(apart.row(0), apart.row(999));
  std::copy_n(inputs.x.end() - inputs.columns, inputs.columns, inputs.x.begin());
  EXPECT_EQ(run(layer, inputs).row(0), apart.row(999));
}

// Large inputs bring the outputs back to where a flushed scale shows.
TEST_P(LayerTest, SubnormalScalesAreNotFlushed) {
  if (!scheme().is_quantized()) GTEST_SKIP() << "it has no scales";
  const DType type = scheme().scale_type;
  double least = type == DType::Float16 ? 0x1p-24 : 0x1p-133;
  if (type == DType::Float8) least = 0x1p-9;
  MatrixSource matrix = random_matrix(scheme(), 70, 256, random_);
  matrix.input_scale *= 0x1p40;
  matrix.read = [least, type, read = matrix.read](int64_t first, int64_t count) {
    QuantizedRows band = read(first, count);
    std::vector<double>& scales = type == DType::Int8 ? band.tensor_scales : band.scales;
    for (int i = 0; i < std::ssize(scales); ++i) {
      scales[i] = type == DType::UInt8 ? std::ldexp(1.0, (i % 3) - 127) : least * ((i % 23) - 11);
    }
    return band;
  };
  const Layer layer({{matrix}});
  for (const int tokens : {1, 20}) {
    Inputs inputs(layer.layout, tokens, 1, random_);
    for (int i = 0; i < tokens * 256; ++i) {
      inputs.set(0, i, std::normal_distribution<float>(0, 0x1p40)(random_));
    }
    EXPECT_NE(run(layer, inputs).row(0), std::vector<float>(70));
    expect_matches_reference(layer, inputs);
  }
}

TEST_P(LayerTest, TheSameCallGivesTheSameBits) {
  const Layer layer = small_layer();
  const Inputs inputs(layer.layout, runner().name == "gpu" ? 300 : 6, 3, random_);
  const Output first = run(layer, inputs);
  for (int i = 0; i < 20; ++i) ASSERT_TRUE(run(layer, inputs) == first);
}

TEST_P(LayerTest, Fp16NearItsMaximumDoesNotOverflowOnTheWay) {
  const Layer layer = small_layer();
  for (const int tokens : kTokenCounts) {
    Inputs inputs(layer.layout, tokens, 2, random_, DType::Float16);
    for (int64_t i = 0; i < tokens * inputs.columns; ++i) {
      inputs.set(0, i, std::uniform_real_distribution<float>(-65504, 65504)(random_));
    }
    const bool clips = scheme().scaling == ActivationScaling::Static;
    std::ranges::fill(inputs.weights, clips ? 1.0F : 1e-8F);
    expect_matches_reference(layer, inputs);
  }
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
TEST_P(BackendTest, BlocksMayLieAnywhere) {
  Random random(9);
  // More experts than the direct kernel loads the addresses of ahead, and than the sort has
  // threads.
  for (const Layer& layer : {Layer::uniform(scheme_named("w4afp8"), 300, 64, 64, random),
                             Layer::uniform(scheme_named("w4afp8_static"), 5, 128, 64, random),
                             Layer::mixed(128, 64, random)}) {
    const Layer scattered = layer.scattered(random);
    for (const int tokens : {2, 90}) {
      Inputs inputs(layer.layout, tokens, 4, random);
      inputs.ids[0] = layer.layout.experts() - 1;
      const Output found = GetParam().run(scattered, inputs);
      EXPECT_TRUE(found == GetParam().run(layer, inputs));
      EXPECT_TRUE(rows_match(found, run_on_cpu(layer, inputs, cpu::Kernels::Reference), 0.12));
    }
  }
}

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
      const Output plain = plain_evaluation(alone, inputs);
      EXPECT_TRUE(
          rows_match(expected, plain, GetParam().has_integer_kernels ? 0.025 : 2 * kRounding));
      EXPECT_TRUE(gains_match(expected, plain, 0.01));
    }
    for (int token = 0; token < inputs.tokens; ++token) {
      if (ids[token] != expert) continue;
      ASSERT_EQ(together.row(token), expected.row(token)) << "expert " << expert;
    }
  }
}

// The last two are shared. Enough choices for the rare kinds' passes to look through several each.
TEST_P(BackendTest, RareAndSharedExpertsGiveTheBitsOfLayersOfTheirOwn) {
  for (const auto& [usual, rare] :
       {std::pair("w4afp8", "bf16"), {"w4a8_fine", "w8a8"}, {"w4afp8_static", "w8a8"}}) {
    std::vector<BlockSource> experts;
    for (const char* name : {usual, usual, usual, usual, rare, rare})
      experts.push_back(Layer::expert(scheme_named(name), 256, 128, random_));
    Layer layer(experts);
    layer.layout = LayerLayout(layer.layout).with_shared(2);
    for (const int tokens : {1, 5, 1100}) {
      Inputs inputs(layer.layout, tokens, 3, random_);
      for (int token = 0; token < tokens; ++token) {
        const std::array ids = {token % 4, 4, 5};
        std::ranges::copy(ids, inputs.ids.begin() + (std::ptrdiff_t{3} * token));
      }
      for (int choice = 0; choice < 3; ++choice) {
        Inputs one = inputs;
        for (int i = 0; i < 3 * tokens; ++i) {
          if (i % 3 != choice) one.weights[i] = 0;
        }
        const Output together = GetParam().run(layer, one);
        std::vector<BlockSource> alike(experts.size(), experts[choice == 0 ? 0 : 3 + choice]);
        if (choice == 0) std::copy_n(experts.begin(), 4, alike.begin());
        EXPECT_TRUE(together == GetParam().run(Layer(alike), one))
            << usual << ", " << tokens << " tokens, choice " << choice;
      }
    }
  }
}

TEST_P(BackendTest, AMixedLayerSkipsBadIdsAndPadding) {
  const Layer layer = Layer::mixed(200, 160, random_);
  for (const int tokens : kTokenCounts) {
    expect_bad_ids_are_skipped(GetParam(), layer, tokens, random_);
    expect_padding_is_harmless(GetParam(), layer, tokens, random_);
  }
}

TEST_P(BackendTest, EveryFunctionIsAppliedToFusedAndUnfusedExperts) {
  Random random(8);
  std::vector<BlockSource> experts;
  for (const char* name : {"w4a16", "mxfp4", "nvfp4", "bf16"})
    experts.push_back(Layer::expert(scheme_named(name), 200, 171, random));
  experts.push_back({experts[0][kGate], experts[1][kUp], experts[2][kDown]});
  const double bound = GetParam().has_integer_kernels ? 0.04 : 0.012;
  for (const ExpertFunction& function : {kLikeGptOss,
                                         {.activated_limit = 0.5F, .up_limit = 0.5F},
                                         {.activation = Activation::GeluTanh},
                                         kSquaredRelu,
                                         {.weighs_input = true}}) {
    for (const Layer& layer :
         {Layer(experts, function), Layer({experts[0], experts[0], experts[0]}, function)}) {
      for (const int tokens : kTokenCounts) {
        SCOPED_TRACE(::testing::Message() << function.describe() << ", " << tokens << " tokens");
        const Inputs inputs(layer.layout, tokens, 2, random);
        EXPECT_TRUE(
            rows_match(GetParam().run(layer, inputs), plain_evaluation(layer, inputs), bound));
        if (!function.weighs_input) expect_bad_ids_are_skipped(GetParam(), layer, tokens, random);
      }
    }
  }
}

// A token is half -128 and half 127, or all -128. Both sums fit into bf16, so that no rounding
// hides a difference.
TEST_P(BackendTest, ExtremeCodesSumExactly) {
  for (const auto& [name, top] : {std::pair("w8a8", 127), {"w8a8_g128", 127}, {"w4a8", 7}}) {
    const Layer layer = Layer::of_two_codes(scheme_named(name), -top - 1, top);
    for (const int tokens : {1, 2, 9, 70}) {
      Inputs inputs(layer.layout, tokens, 1, random_);
      for (int i = 0; i < tokens * 256; ++i) inputs.set(0, i, i % 256 < 128 ? -128 : 127);
      for (int k = 0; k < 256 && tokens > 1; ++k) inputs.set(0, k, -128);
      const Output output = GetParam().run(layer, inputs);
      const auto times = [top = top](float sum) {
        return std::vector{sum * static_cast<float>(-top - 1), sum * static_cast<float>(top)};
      };
      EXPECT_EQ(output.row(tokens - 1), times(-128)) << name << ", " << tokens << " tokens";
      if (tokens == 1) continue;
      EXPECT_EQ(output.row(0), times(-128 * 256)) << name << ", " << tokens << " tokens";
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, BackendTest, ::testing::ValuesIn(all_runners()),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace moeq::testing

// Whatever the cost model chooses, the result is the same.
#include <algorithm>

#include "support/runners.hpp"

namespace moeq::testing {
namespace {

class GpuPlansTest : public ::testing::TestWithParam<NamedScheme> {
 protected:
  void SetUp() override {
    if (cuda::device_count() == 0) GTEST_SKIP() << "this machine has no GPU";
  }
};

// Gives each expert so many tokens.
Inputs inputs_with_rows(const Layer& layer, const std::vector<int>& rows, Random& random) {
  std::vector<int> ids;
  for (int expert = 0; expert < std::ssize(rows); ++expert)
    ids.insert(ids.end(), rows[expert], expert);
  std::ranges::shuffle(ids, random);
  Inputs inputs(layer.layout, std::ssize(ids), 1, random);
  inputs.ids = std::move(ids);
  return inputs;
}

TEST_P(GpuPlansTest, EveryShapeAndWidthGivesTheSameBits) {
  // Each expert gets rows for another width, and the last for more than one run of tiles.
  const std::vector<int> rows = {1,  8,   9,   17,  33,  50,  65, 80,  96,
                                 97, 128, 129, 150, 170, 192, 0,  2200};
  Random random(3);
  const Layer layer =
      Layer::uniform(GetParam().scheme, static_cast<int>(rows.size()), 328, 224, random);
  const Inputs inputs = inputs_with_rows(layer, rows, random);

  const Output chosen = run_on_gpu(layer, inputs);
  const bool quantized = GetParam().scheme.activations != ActivationType::Unquantized;
  EXPECT_TRUE(rows_match(chosen, run_on_cpu(layer, inputs, cpu::Kernels::Reference),
                         quantized ? 0.04 : 0.008));
  expect_the_same_from_other_schedules(layer, inputs, chosen);
}

TEST_P(GpuPlansTest, AnotherFunctionGivesTheSameBitsInEveryPlan) {
  Random random(4);
  const Layer layer(Layer::uniform(GetParam().scheme, 3, 328, 224, random).sources, kLikeGptOss);
  const Inputs inputs(layer.layout, 300, 2, random);
  const Output chosen = run_on_gpu(layer, inputs);
  const bool quantized = GetParam().scheme.activations != ActivationType::Unquantized;
  EXPECT_TRUE(rows_match(chosen, run_on_cpu(layer, inputs, cpu::Kernels::Reference),
                         quantized ? 0.04 : 0.008));
  expect_the_same_from_other_schedules(layer, inputs, chosen);
}

// As if it were cut, at `first_row`, from a tensor with a scale for every 128 rows. All its
// blocks agree on the first inputs, as powers of two often do.
MatrixSource in_blocks(MatrixSource matrix, int first_row) {
  matrix.scheme.group_rows = 128;
  matrix.read = [read = matrix.read, first_row](int64_t first, int64_t count) {
    QuantizedRows band = read(first, count);
    for (int64_t row = 0; row < count; ++row) {
      std::ranges::copy(read((first_row + first + row) / 128, 1).scales,
                        band.scales.begin() + (row * band.groups));
      band.scales[row * band.groups] = read(0, 1).scales[0];
    }
    return band;
  };
  return matrix;
}

// The rows of fp8_block each have scales of their own. Here two tiles share theirs for all inputs,
// or cease to after the first.
TEST(GpuBlockScales, GiveTheSameBitsInEveryPlanWhereverTheBlocksStart) {
  if (cuda::device_count() == 0) GTEST_SKIP() << "this machine has no GPU";
  const std::vector<int> rows = {8, 9, 17, 33, 50, 65, 96, 97, 128, 144};
  Random random(7);
  for (const auto& [first_row, scale_type] :
       {std::pair(0, DType::Float32), {8, DType::Float32}, {96, DType::BFloat16}}) {
    SCOPED_TRACE(first_row);
    Scheme scheme = scheme_named("fp8_block");
    scheme.scale_type = scale_type;
    std::vector<BlockSource> experts =
        Layer::uniform(scheme, static_cast<int>(rows.size()), 328, 288, random).sources;
    for (BlockSource& expert : experts) {
      for (const Projection each : kProjections)
        expert[each] = in_blocks(expert[each], each == kGate ? 0 : first_row);
    }
    const Layer layer(experts);
    const Inputs inputs = inputs_with_rows(layer, rows, random);
    const Output chosen = run_on_gpu(layer, inputs);
    EXPECT_TRUE(rows_match(chosen, run_on_cpu(layer, inputs, cpu::Kernels::Reference), 0.04));
    expect_the_same_from_other_schedules(layer, inputs, chosen);
  }
}

// Said here and not asked of the planner, so that no case can drop out unnoticed.
std::vector<NamedScheme> schemes_of_the_direct_kernel() {
  std::vector<NamedScheme> schemes = all_schemes();
  std::erase_if(schemes, [](const NamedScheme& named) {
    return named.name == "w4a16_g16" || named.name == "w8a16_g32_zero_points" ||
           named.name == "wfp8a16_g32";
  });
  return schemes;
}

// Rows shorter than a stage, and longer than the threads' first pass; ragged and uneven shares.
std::vector<Layer> layers_for_the_direct_kernel(const Scheme& scheme, Random& random) {
  std::vector<Layer> layers;
  layers.push_back(Layer::uniform(scheme, 6, 104, 64, random));
  layers.push_back(Layer::uniform(scheme, 3, 4232, 1152, random));
  layers.push_back(Layer({{random_matrix(scheme, 1001, 672, random)}}));
  for (const ExpertFunction& function : {kLikeGptOss, kSquaredRelu, {.weighs_input = true}})
    layers.emplace_back(Layer::uniform(scheme, 5, 328, 192, random).sources, function);
  for (const auto& [of_x, of_hidden] : {std::pair(128, 512), {1024, 1024}}) {
    if (!scheme.is_quantized() || scheme.reordered) break;
    std::vector<BlockSource> experts = Layer::uniform(scheme, 2, 1024, 1024, random).sources;
    for (BlockSource& expert : experts) {
      expert[kGate].scheme.hadamard_block = expert[kUp].scheme.hadamard_block = of_x;
      expert[kDown].scheme.hadamard_block = of_hidden;
    }
    layers.emplace_back(experts);
  }
  for (const char* usual : {"w4afp8", "w4afp8_static", "w4a8", "w4a16", "w4a16_zero_points",
                            "fp8_block", "w8a8_static"}) {
    if (scheme != scheme_named(usual)) continue;
    std::vector<BlockSource> mixed;
    for (const char* name :
         {"bf16", usual, scheme.weight_bits() == 4 ? "w8a8" : usual, "fp16", usual})
      mixed.push_back(Layer::expert(scheme_named(name), 328, 192, random));
    layers.emplace_back(mixed);
  }
  return layers;
}

class GpuDirectTest : public GpuPlansTest {};

TEST_P(GpuDirectTest, GivesTheSameBitsAsTheSortedPath) {
  Random random(5);
  for (const Layer& layer : layers_for_the_direct_kernel(GetParam().scheme, random)) {
    for (const int tokens : {1, 3, 30}) {
      SCOPED_TRACE(::testing::Message()
                   << layer.layout.inputs() << " inputs, " << layer.layout.function().describe()
                   << ", " << tokens << " tokens");
      Inputs inputs(layer.layout, tokens, layer.layout.is_dense() ? 1 : 4, random);
      if (!layer.layout.is_dense()) inputs.ids[1] = -1;
      const cuda::KernelFamily& family = cuda::family_for(0);
      auto sorting = family.schedule(problem_on_gpu(layer, inputs));
      auto direct = std::move(family.other_schedules(problem_on_gpu(layer, inputs)).front());
      if (direct->has_sort()) std::swap(sorting, direct);
      ASSERT_TRUE(sorting->has_sort() && !direct->has_sort());
      const Output sorted = run_on_gpu(layer, inputs, sorting.get());
      const bool quantized =
          layer.layout.is_mixed() || GetParam().scheme.activations != ActivationType::Unquantized;
      EXPECT_TRUE(rows_match(sorted, run_on_cpu(layer, inputs, cpu::Kernels::Reference),
                             quantized ? 0.04 : 0.008));
      EXPECT_TRUE(run_on_gpu(layer, inputs, direct.get()) == sorted);
    }
  }
}

TEST_P(GpuPlansTest, DenseLayersGiveTheSameBitsInEveryPlan) {
  Random random(6);
  // Only the first has rows that a tensor map can store. The tokens fill more than one run.
  for (const int outputs : {200, 77}) {
    const Layer layer({{random_matrix(GetParam().scheme, outputs, 256, random)}});
    const Inputs inputs(layer.layout, 1100, 1, random);
    const Output chosen = run_on_gpu(layer, inputs);
    // Among so many short rows, one may be a whole step of bf16 off in its largest values.
    EXPECT_TRUE(rows_match(chosen, run_on_cpu(layer, inputs, cpu::Kernels::Reference), 0x1p-7));
    expect_the_same_from_other_schedules(layer, inputs, chosen);
  }
}

INSTANTIATE_TEST_SUITE_P(, GpuPlansTest, ::testing::ValuesIn(all_schemes()), test_name);
INSTANTIATE_TEST_SUITE_P(, GpuDirectTest, ::testing::ValuesIn(schemes_of_the_direct_kernel()),
                         test_name);

}  // namespace
}  // namespace moeq::testing

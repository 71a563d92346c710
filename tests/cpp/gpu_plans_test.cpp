// Whatever the cost model chooses, the result is the same.
#include <algorithm>

#include "runners.hpp"

namespace moeq::testing {
namespace {

class GpuPlansTest : public ::testing::TestWithParam<NamedScheme> {
 protected:
  void SetUp() override {
    if (cuda::device_count() == 0) GTEST_SKIP() << "this machine has no GPU";
  }
};

TEST_P(GpuPlansTest, EveryShapeAndWidthGivesTheSameBits) {
  // Each expert gets rows for another wgmma width, and the last for more than one run of tiles.
  const std::vector<int> rows = {1, 8, 9, 17, 33, 50, 65, 96, 97, 128, 129, 150, 170, 192, 0, 2200};
  Random random(3);
  const Layer layer =
      Layer::uniform(GetParam().scheme, static_cast<int>(rows.size()), 328, 224, random);
  std::vector<int> ids;
  for (int expert = 0; expert < std::ssize(rows); ++expert)
    ids.insert(ids.end(), rows[expert], expert);
  std::ranges::shuffle(ids, random);
  Inputs inputs(layer.layout, std::ssize(ids), 1, random);
  inputs.ids = ids;

  const Output chosen = run_on_gpu(layer, inputs);
  const bool quantized = GetParam().scheme.activations != ActivationType::Unquantized;
  EXPECT_TRUE(rows_match(chosen, run_on_cpu(layer, inputs, cpu::Kernels::Reference),
                         quantized ? 0.04 : 0.008));
  for (const cuda::Plan& plan : cuda::uniform_plans(layer.layout)) {
    EXPECT_TRUE(run_on_gpu(layer, inputs, plan) == chosen) << plan.describe();
  }
}

INSTANTIATE_TEST_SUITE_P(, GpuPlansTest, ::testing::ValuesIn(all_schemes()), test_name);

}  // namespace
}  // namespace moeq::testing

// Calibrated rounding gives the same bits on the GPU as on the CPU.
#include "core/error.hpp"
#include "core/tensor.hpp"
#include "cuda/rounding/sweep.hpp"
#include "moe/memory.hpp"
#include "quant/recipe.hpp"
#include "support/support.hpp"

namespace moeq::testing {
namespace {

struct RandomPanel {
  RandomPanel(const std::string& scheme, Rounding rounding, int64_t rows, int columns)
      : panel{.scheme = Recipe::named(scheme).scheme,
              .rounding = rounding,
              .rows = rows,
              .columns = columns},
        weights(rows * columns),
        feedback(int64_t{columns} * columns),
        cost(columns),
        steps(rows, {0.01F}),
        codes(rows * columns) {
    panel.searches = panel.scheme.weights == WeightType::Int4 && is_searched(rounding);
    Random random(columns);
    std::student_t_distribution<float> heavy_tails(3);
    // Row 3 is all zeros.
    for (int64_t i = 0; i < rows * columns; ++i)
      weights[i] = i % rows == 3 ? 0 : 0.02F * heavy_tails(random);
    for (float& factor : feedback) factor = 0.05F * heavy_tails(random);
    for (float& value : cost) value = 0.1F + std::abs(heavy_tails(random));
  }

  bool sweep(Device device) {
    std::vector<Buffer> memory;
    const auto place = [&](const std::vector<float>& values) {
      const int64_t bytes = 4 * std::ssize(values);
      copy_with(device, memory.emplace_back(allocate_on(device, bytes)).get(), values.data(),
                bytes);
      return at_byte<float>(memory.back().get(), 0);
    };
    panel.weights = place(weights);
    panel.feedback = place(feedback);
    panel.cost = place(cost);
    panel.steps = steps.data();
    panel.codes = codes.data();
    const Buffer scratch = allocate_on(device, cuda::sweep_scratch_bytes(panel));
    const bool is_finite = device.is_cuda() ? cuda::sweep_on_gpu(panel, scratch.get(), 0, nullptr)
                                            : sweep_on_cpu(panel);
    copy_with(device, weights.data(), panel.weights, 4 * std::ssize(weights));
    return is_finite;
  }

  PanelSweep panel;
  std::vector<float> weights;
  std::vector<float> feedback;
  std::vector<float> cost;
  std::vector<Step> steps;
  std::vector<std::uint8_t> codes;
};

class GpuSweep : public ::testing::Test {
  void SetUp() override {
    if (cuda::device_count() == 0) GTEST_SKIP() << "this machine has no GPU";
  }
};

TEST_F(GpuSweep, GivesTheCodesAndStepsOfTheCpu) {
  for (const char* scheme : {"w4afp8", "w4a16-asym", "w8a8", "fp8-channel"}) {
    for (const Rounding rounding : {Rounding::Search, Rounding::MinMax}) {
      for (const auto& [rows, columns] : {std::pair(203, 128), {8, 32}, {5, 1}}) {
        SCOPED_TRACE(concat(scheme, ", ", rows, " x ", columns));
        RandomPanel on_cpu(scheme, rounding, rows, columns);
        RandomPanel on_gpu = on_cpu;
        ASSERT_TRUE(on_cpu.sweep(Device::cpu()) && on_gpu.sweep(Device::cuda()));
        EXPECT_TRUE(on_gpu.codes == on_cpu.codes);
        EXPECT_TRUE(on_gpu.weights == on_cpu.weights);
        for (int row = 0; row < rows; ++row) {
          ASSERT_EQ(on_gpu.steps[row].scale, on_cpu.steps[row].scale);
          ASSERT_EQ(on_gpu.steps[row].zero_point, on_cpu.steps[row].zero_point);
        }
      }
    }
  }
}

TEST_F(GpuSweep, AValueThatIsNotFiniteIsNoticed) {
  for (const auto values : {&RandomPanel::weights, &RandomPanel::feedback, &RandomPanel::cost}) {
    RandomPanel panel("w4afp8", Rounding::Search, 20, 32);
    (panel.*values).end()[-2] = NAN;
    EXPECT_FALSE(panel.sweep(Device::cuda()));
  }
}

}  // namespace
}  // namespace moeq::testing

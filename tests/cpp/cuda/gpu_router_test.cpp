// The GPU's kernels for a router, against sums in fp64 and against the CPU's top k.
#include "core/tensor.hpp"
#include "cuda/runtime/device.hpp"
#include "moe/memory.hpp"
#include "moe/router.hpp"
#include "routing/elements.hpp"
#include "support/support.hpp"

namespace moeq::testing {
namespace {

// Exactly as large as its values, so that memcheck sees any access past them.
struct RouterTensor {
  RouterTensor(const Shape& shape, DType dtype, Device device, std::uint32_t seed)
      : bytes(shape[0] * (shape.size() == 2 ? shape[1] : 1) * dtype_bytes(dtype)),
        memory(allocate_on(device, std::ssize(bytes))),
        view{memory.get(), dtype, shape, device} {
    Random random(seed);
    std::normal_distribution<float> normal;
    for (int64_t i = 0; dtype != DType::Int32 && i < std::ssize(bytes) / dtype_bytes(dtype); ++i)
      exchange::store_float(bytes.data(), dtype, i, normal(random));
    copy_with(device, memory.get(), bytes.data(), std::ssize(bytes));
  }

  void fetch() { copy_with(view.device, bytes.data(), memory.get(), std::ssize(bytes)); }
  float operator[](int64_t i) const { return exchange::load_float(bytes.data(), view.dtype, i); }

  std::vector<std::byte> bytes;
  Buffer memory;
  TensorView view;
};

TEST(GpuRouter, LogitsAreTheExactSumsRoundedOnce) {
  if (cuda::device_count() == 0) GTEST_SKIP() << "this machine has no GPU";
  const Device gpu = Device::cuda(0);
  for (const DType dtype : {DType::BFloat16, DType::Float16}) {
    for (const auto& [tokens, experts, columns] :
         {std::array{1, 128, 2048}, {3, 5, 8}, {9, 61, 2056}, {64, 17, 7168}}) {
      const RouterTensor x({tokens, columns}, dtype, gpu, 1);
      const RouterTensor weights({experts, columns}, dtype, gpu, 2);
      RouterTensor logits({tokens, experts}, dtype, gpu, 3);
      compute_logits(x.view, weights.view, logits.view, nullptr);
      logits.fetch();
      const double half_step = dtype == DType::Float16 ? 0x1p-11 : 0x1p-8;
      for (int i = 0; i < tokens * experts; ++i) {
        double sum = 0;
        for (int k = 0; k < columns; ++k)
          sum += double{x[(i / experts * columns) + k]} * weights[(i % experts * columns) + k];
        ASSERT_NEAR(logits[i], sum, (half_step * std::abs(sum)) + (0x1p-23 * columns)) << i;
      }
    }
  }
}

TEST(GpuRouter, ChoosesWhatTheCpuDoes) {
  if (cuda::device_count() == 0) GTEST_SKIP() << "this machine has no GPU";
  constexpr int kTokens = 7;
  const std::array types = {DType::BFloat16, DType::Float16, DType::Float32};
  int turn = 0;
  for (const auto& [experts, groups] :
       {std::pair(62, 31), {128, 32}, {129, 3}, {160, 8}, {256, 8}, {258, 2}, {512, 4}, {513, 9}}) {
    for (int variant = 0; variant < 7; ++variant, ++turn) {
      SCOPED_TRACE(::testing::Message() << experts << " experts, variant " << variant);
      const RoutingRule rule{.is_sigmoid = variant % 2 == 1,
                             .groups = groups,
                             .kept_groups = variant >= 4 ? (groups + 1) / 2 : groups,
                             .normalizes = turn % 5 != 0,
                             .factor = 2.5F,
                             .shared_experts = turn % 3,
                             .shared_weight = 0.4F};
      const int choices = std::array{8, 3, 30, 6, 31}[turn % 5] + rule.shared_experts;
      const auto choose = [&](Device device) {
        const RouterTensor logits({kTokens, experts}, types[turn % 3], device, 1);
        const RouterTensor biases({experts}, types[turn / 3 % 3], device, 2);
        const RouterTensor gates({kTokens}, types[turn / 2 % 3], device, 3);
        RouterInputs inputs{logits.view};
        if (variant >= 2 && variant < 6) inputs.biases = biases.view;
        if (turn % 2 == 0) inputs.shared_logits = gates.view;
        std::pair chosen{RouterTensor({kTokens, choices}, DType::Int32, device, 0),
                         RouterTensor({kTokens, choices}, DType::Float32, device, 0)};
        choose_experts(rule, inputs, chosen.first.view, chosen.second.view, nullptr);
        chosen.first.fetch();
        chosen.second.fetch();
        return chosen;
      };
      const auto [ids, weights] = choose(Device::cuda(0));
      const auto [expected_ids, expected] = choose({});
      EXPECT_TRUE(ids.bytes == expected_ids.bytes);
      for (int i = 0; i < kTokens * choices; ++i)
        ASSERT_NEAR(weights[i], expected[i], 1e-5 * expected[i]) << i;
    }
  }
}

}  // namespace
}  // namespace moeq::testing

// A router's kernels for decoding, where their launches and their instructions' first fetches take
// longer than their work. Each queues one kernel, and does not allocate or wait.
#pragma once

#include "routing/choose_experts.hpp"

namespace moeq::cuda {

// What a lane reads at once of a row of x or of the weights.
inline constexpr int kRouterColumnStep = 8;

// logits = x times the transposed weights. All three are bf16, or all are fp16.
struct RouterProduct {
  const void* x = nullptr;
  const void* weights = nullptr;
  void* logits = nullptr;
  DType dtype = DType::BFloat16;
  int tokens = 0;
  int experts = 0;
  int columns = 0;
};

void launch_router_product(const RouterProduct& product, int device, void* stream);

// For run_step, on the current device. It is false, and queues nothing, for an unusual rule or
// size.
bool launch_short_top_k(const exchange::ChooseExperts& step, void* stream);

}  // namespace moeq::cuda

#pragma once

#include "cuda/sm80/plan.hpp"

namespace moeq::cuda::sm80 {

// Schedule::launch, for any plan that fits the call.
void run_layer(const Call& call, const Plan& plan, const Gpu& gpu);

// See KernelFamily.
int64_t run_bare_products(bool is_int8, int device, void* stream);

}  // namespace moeq::cuda::sm80

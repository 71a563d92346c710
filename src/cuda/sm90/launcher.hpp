#pragma once

#include "cuda/sm90/plan.hpp"

namespace moeq::cuda::sm90 {

// Schedule::launch, for any plan that fits the call.
void run_layer(const Call& call, const Plan& plan, const Gpu& gpu);

}  // namespace moeq::cuda::sm90

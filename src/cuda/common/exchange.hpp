#pragma once

#include "routing/steps.hpp"

namespace moeq::cuda {

// Queues one kernel. It does not allocate or wait.
void run_step(const exchange::Step& step, int device, void* stream);

}  // namespace moeq::cuda

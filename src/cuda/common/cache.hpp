#pragma once

#include "routing/cache_steps.hpp"

namespace moeq::cuda {

// Queues one kernel. It does not allocate or wait.
void run_step(const caching::Step& step, int device, void* stream);

}  // namespace moeq::cuda

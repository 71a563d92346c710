#pragma once

#include "routing/cache_steps.hpp"

namespace moeq::cpu {

// With the rooms in the host's memory, which is how a cache is tested without a GPU.
void run_step(const caching::Step& step);

}  // namespace moeq::cpu

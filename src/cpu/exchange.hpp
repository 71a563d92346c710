#pragma once

#include "routing/steps.hpp"

namespace moeq::cpu {

void run_step(const exchange::Step& step);

}  // namespace moeq::cpu

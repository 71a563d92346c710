#pragma once

#include "exchange/steps.hpp"

namespace moeq::cpu {

void run_step(const exchange::Step& step);

}  // namespace moeq::cpu

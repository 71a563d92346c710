#pragma once

#include <span>

#include "core/expert_function.hpp"
#include "cpu/kernels.hpp"

namespace moeq::cpu {

// The result may be gate or up.
void activate(const ExpertFunction& function, const float* gate, const float* up,
              std::span<float> result, Kernels kernels);

}  // namespace moeq::cpu

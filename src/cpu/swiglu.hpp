#pragma once

#include <span>

#include "cpu/kernels.hpp"

namespace moeq::cpu {

// result = silu(gate) * up. The result may be either of them.
void swiglu(const float* gate, const float* up, std::span<float> result, Kernels kernels);

}  // namespace moeq::cpu

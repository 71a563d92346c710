// From the outputs of gate and up to an expert's hidden value.
#pragma once

#include <cuda_runtime.h>

#include "core/expert_function.hpp"

namespace moeq::cuda {

// sigmoid(z) is (1 + tanh(z / 2)) / 2. That is one special function where exp and a reciprocal are
// two, and their unit sets the pace of the epilogue.
__device__ __forceinline__ float times_sigmoid(float value, float z) {
  const float half = 0.5F * value;
  float tangent = 0;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tangent) : "f"(0.5F * z));
  return fmaf(half, tangent, half);
}

__device__ __forceinline__ float hidden_value(const ExpertFunction& function, float gate,
                                              float up) {
  return function(gate, up, [](float value, float z) { return times_sigmoid(value, z); });
}

// These two take a third of the instructions that a function from the arguments does.
__device__ __forceinline__ float swiglu(float gate, float up) {
  return times_sigmoid(gate, gate) * up;
}

__device__ __forceinline__ float squared_relu(float up) {
  constexpr ExpertFunction kFunction = kSquaredRelu;
  return hidden_value(kFunction, up, up);
}

}  // namespace moeq::cuda

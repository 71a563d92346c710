#pragma once

#include <cuda_runtime.h>

namespace moeq::cuda {

// silu(gate) * up, with sigmoid(g) = (1 + tanh(g / 2)) / 2. That is one special function where
// exp and a reciprocal are two, and their unit sets the pace of the epilogue.
__device__ __forceinline__ float swiglu(float gate, float up) {
  const float half = 0.5F * gate;
  float tangent = 0;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tangent) : "f"(half));
  return fmaf(half, tangent, half) * up;
}

}  // namespace moeq::cuda

#pragma once

#include <cuda_runtime.h>

namespace moeq::cuda {

// silu(gate) * up. A very negative gate makes the exponential infinite and the result zero.
__device__ __forceinline__ float swiglu(float gate, float up) {
  constexpr float kLog2E = 1.4426950408889634F;
  float exponential = 0;
  float sigmoid = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(exponential) : "f"(gate * -kLog2E));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1.0F + exponential));
  return gate * sigmoid * up;
}

}  // namespace moeq::cuda

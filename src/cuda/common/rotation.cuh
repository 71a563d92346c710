// The rounds of the Hadamard transform, over values that the lanes of a warp hold.
#pragma once

#include "cuda/common/mma.cuh"
#include "cuda/common/ptx.cuh"

namespace moeq::cuda {

template <int kDistance, int kCount>
__device__ __forceinline__ void butterfly_in_thread(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if ((i & kDistance) != 0) continue;
    const float sum = values[i] + values[i + kDistance];
    values[i + kDistance] = values[i] - values[i + kDistance];
    values[i] = sum;
  }
}

template <int kCount>
__device__ __forceinline__ void butterflies_across_lanes(float (&values)[kCount],
                                                         int first_distance, int lanes) {
#pragma unroll 1
  for (int distance = first_distance; distance < lanes; distance *= 2) {
    const float sign = (threadIdx.x & distance) != 0 ? -1.0F : 1.0F;
#pragma unroll
    for (float& value : values) {
      value = fmaf(sign, value, __shfl_xor_sync(kAllLanes, value, distance));
    }
  }
}

// A row of an mma operand is four values in each of four lanes. So a product with the 16 x 16
// Hadamard matrix widens bf16 values and does four rounds at once: those of bits 0 and 2 of a
// value's number, and of the two lowest bits of its lane's.
class TensorRotation {
 public:
  // The lane's entries of the matrix's first quarter: rows 2c and 2c + 1 of column lane / 4.
  __device__ TensorRotation() {
    const uint32_t column = threadIdx.x % 32 / 4;
    const auto sign = [&](uint32_t row) { return (__popc(row & column) % 2) << 15; };
    ones_ = 0x3F803F80 | sign(2 * (threadIdx.x % 4)) | (sign((2 * (threadIdx.x % 4)) + 1) << 16);
  }

  // From four pairs to eight values.
  __device__ __forceinline__ void start(const uint32_t* pairs, float* values) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sums[4] = {};
      mma<Operand::BFloat>(sums, pairs, {ones_, half == 0 ? ones_ : ones_ ^ 0x80008000});
      memcpy(values + (4 * half), sums, sizeof(sums));
    }
  }

 private:
  uint32_t ones_;
};

}  // namespace moeq::cuda

// From a thread's share of the activations to what the tensor cores take.
#pragma once

#include <cfloat>

#include "cuda/common/passes.hpp"
#include "cuda/common/ptx.cuh"
#include "quant/activations.hpp"

namespace moeq::cuda {

template <int kCount>
__device__ __forceinline__ void widen_pairs(const uint32_t (&pairs)[kCount / 2],
                                            float (&values)[kCount], DType dtype) {
  const auto with = [&](const auto& unpack) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const float2 pair = unpack(pairs[i]);
      values[2 * i] = pair.x;
      values[(2 * i) + 1] = pair.y;
    }
  };
  if (dtype == DType::Float16) {
    with([](uint32_t pair) { return unpack_fp16(pair); });
  } else {
    with([](uint32_t pair) { return unpack_bf16(pair); });
  }
}

// NaN if any value is. As integers, magnitudes keep their order and NaN is the largest.
template <int kCount>
__device__ __forceinline__ float largest_in_thread(const float (&values)[kCount]) {
  float four[4] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    four[i % 4] = i < 4 ? fabsf(values[i]) : max_or_nan(four[i % 4], fabsf(values[i]));
  }
  return max_or_nan(max_or_nan(four[0], four[1]), max_or_nan(four[2], four[3]));
}

// For values that are the true ones times the format's gain.
struct Quantizer {
  __device__ __forceinline__ Quantizer(float largest, const InputFormat& format,
                                       float static_scale) {
    if (format.scaling == ActivationScaling::Static) {
      step = static_scale * format.gain;
    } else if (format.type != ActivationType::Unquantized) {
      step = largest / (format.type == ActivationType::Fp8 ? 448.0F : 127.5F);
    } else if (format.operand == Operand::Half) {
      // A power of two that puts the largest value at the top of fp16's range. That is exact for
      // fp16 values, and for bf16 values down to 2^-32 of the largest.
      step = __uint_as_float(__float_as_uint(largest) & 0x7F800000) * 0x1p-14F;
    }
    step = round_up_scale(fmaxf(step, FLT_MIN), format.dropped_scale_bits);
    // A row that is not finite must not come out as a plausible one.
    scale = largest <= FLT_MAX ? step * format.scale_factor : __uint_as_float(0x7FC00000);
  }

  // Ties matter only where the values are exact, which the results of a GEMM are not.
  template <int kCount>
  __device__ __forceinline__ void divide(float (&values)[kCount], const InputFormat& format,
                                         bool minds_ties) const {
    const float reciprocal = __frcp_rn(step);
    if (minds_ties && format.type != ActivationType::Unquantized) {
      // One correction makes the product with the reciprocal the rounded quotient, so that ties
      // fall as they do in the reference.
#pragma unroll
      for (float& value : values) {
        const float estimate = value * reciprocal;
        value = fmaf(fmaf(-estimate, step, value), reciprocal, estimate);
      }
    } else {
#pragma unroll
      for (float& value : values) value *= reciprocal;
    }
  }

  float step = 1.0F;
  float scale;  // What the GEMM's sums are to be multiplied by.
};

// Calls put(i, packed) for the i-th four values, with one word, or if wide with two.
//
// A thread of the GEMM holds the weights of inputs 4c to 4c + 3 as the pairs (0, 2) and (1, 3), and
// the tensor cores take those for positions 2c and 8 + 2c. So the words of a wide run of 16 are:
//
//   0 2 | 4 6 | 8 10 | 12 14 | 1 3 | 5 7 | 9 11 | 13 15
template <bool kWide, int kCount, class Put>
__device__ __forceinline__ void pack_values(const float (&values)[kCount],
                                            const InputFormat& format, const Put& put) {
  const auto each_four = [&](const auto& convert) {
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) put(i, convert(values + (4 * i)));
  };
  if constexpr (!kWide) {
    if (format.type == ActivationType::Fp8) {
      each_four([](const float* v) { return pack_fp8(v); });
    } else {
      each_four([](const float* v) { return pack_int8(v); });
    }
  } else if (format.type == ActivationType::Fp8) {
    each_four([](const float* v) { return round_to_wide_fp8(v); });
  } else if (format.type == ActivationType::Int8) {
    each_four([](const float* v) { return widen_int8(pack_int8(v)); });
  } else if (format.operand == Operand::Half) {
    each_four([](const float* v) { return uint2{pack_fp16(v[0], v[2]), pack_fp16(v[1], v[3])}; });
  } else {
    each_four([](const float* v) { return uint2{pack_bf16(v[0], v[2]), pack_bf16(v[1], v[3])}; });
  }
}

}  // namespace moeq::cuda

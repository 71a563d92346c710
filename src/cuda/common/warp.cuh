// A warp as the team of routing/steps.hpp.
#pragma once

#include "core/integer.hpp"

namespace moeq::cuda {

struct Warp {
  static constexpr int kLanes = 32;

  [[nodiscard]] __device__ int64_t largest(int64_t value) const {
    const auto high = static_cast<int>(value >> 32);
    const int highest = __reduce_max_sync(0xFFFFFFFF, high);
    const auto low = high == highest ? static_cast<std::uint32_t>(value) : 0U;
    return (int64_t{highest} << 32) | __reduce_max_sync(0xFFFFFFFF, low);
  }
  [[nodiscard]] __device__ float sum(float value) const {
    for (int distance = kLanes / 2; distance > 0; distance /= 2)
      value += __shfl_xor_sync(0xFFFFFFFF, value, distance);
    return value;
  }
  __device__ void sync() const { __syncwarp(); }
  __device__ int64_t count(int64_t* counter) const {
    return static_cast<int64_t>(atomicAdd(reinterpret_cast<unsigned long long*>(counter), 1ULL));
  }

  int lane;
};

}  // namespace moeq::cuda

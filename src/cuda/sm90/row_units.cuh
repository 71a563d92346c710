// Keeps the fp16 totals of W4AFP8 within range.
//
// Its sums and totals are pairs of fp16, which halves their registers and the instructions that
// scale them. A group's sum is at most 128 * 448 * 16 * 2^-9 = 1792, but its scale may be any
// float. So a row counts its totals in a unit of its own, a power of two, in which no scale is
// above a limit. A larger scale moves the unit up, and the totals down. That depends on the weights
// alone.
#pragma once

#include "cuda/sm90/ptx.cuh"

namespace moeq::cuda::sm90 {

// Of a pair of rows.
class RowUnits {
 public:
  // The scales in these units, as fp16. If the units must move first, it calls shrink with what the
  // totals are to be multiplied by, likewise. All lanes of the warp must call this.
  template <class Shrink>
  __device__ __forceinline__ uint32_t express(float2 scales, float limit, const Shrink& shrink) {
    float2 found = {scales.x * inverse_.x, scales.y * inverse_.y};
    if (__any_sync(kAllLanes, fmaxf(fabsf(found.x), fabsf(found.y)) > limit)) [[unlikely]] {
      const float2 before = units();
      move_up_to(scales, limit);
      shrink(pack_fp16(before.x * inverse_.x, before.y * inverse_.y));
      found = {scales.x * inverse_.x, scales.y * inverse_.y};
    }
    return pack_fp16(found.x, found.y);
  }

  // Alone, this serves while the totals are zero. A scale that moves the unit is then from an
  // eighth to a quarter of the limit, which is a power of two, so that few later ones move it
  // again.
  __device__ __forceinline__ void move_up_to(float2 scales, float limit) {
    const auto move = [&](float& inverse, float scale) {
      if (fabsf(scale * inverse) <= limit) return;
      const float power = fminf(__uint_as_float(__float_as_uint(scale) & 0x7F800000), kExtreme);
      inverse = 0.125F * limit * reciprocal_of_power(power);
    };
    move(inverse_.x, scales.x);
    move(inverse_.y, scales.y);
  }

  [[nodiscard]] __device__ __forceinline__ float2 units() const {
    return {reciprocal_of_power(inverse_.x), reciprocal_of_power(inverse_.y)};
  }

 private:
  // With limits from 2^-3 to 2^5, this keeps the units and their inverses normal floats.
  static constexpr float kExtreme = 0x1p120F;

  static __device__ __forceinline__ float reciprocal_of_power(float power) {
    return __uint_as_float(0x7F000000 - __float_as_uint(power));
  }

  float2 inverse_ = {kExtreme, kExtreme};
};

}  // namespace moeq::cuda::sm90

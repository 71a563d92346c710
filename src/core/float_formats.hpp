// Conversions between float and the narrow formats. All round to nearest, ties to even. They are
// constexpr so that the GPU can run them too.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "moeq/types.hpp"

namespace moeq {

inline constexpr float kFp8Max = 448.0F;
inline constexpr float kFp4Max = 6.0F;

// As integers, magnitudes keep their order and NaN is the largest.
constexpr std::int32_t magnitude_bits(float value) {
  return std::bit_cast<std::int32_t>(value) & 0x7FFFFFFF;
}

constexpr bool is_nan(float value) { return magnitude_bits(value) > 0x7F800000; }

constexpr bool is_finite(float value) { return magnitude_bits(value) < 0x7F800000; }

constexpr float magnitude_up_to(float value, float limit) {
  return std::bit_cast<float>(std::min(magnitude_bits(value), magnitude_bits(limit)));
}

constexpr float bf16_to_float(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

constexpr std::uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const auto rounded = static_cast<std::uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
  return is_nan(value) ? std::uint16_t{0x7FC0} : rounded;
}

// A small float's exponent and mantissa, moved into a float's fields, are the same number times a
// power of two. Subnormals take another route, because a thread may flush float subnormals to zero.
template <int kMantissaBits, int kBias>
constexpr float widen_magnitude(std::uint32_t magnitude) {
  constexpr auto kSmallest = std::bit_cast<float>((128U - kBias - kMantissaBits) << 23);
  const auto normal =
      std::bit_cast<float>((magnitude << (23 - kMantissaBits)) + ((127U - kBias) << 23));
  const float subnormal = static_cast<float>(static_cast<int>(magnitude)) * kSmallest;
  return magnitude < (1U << kMantissaBits) ? subnormal : normal;
}

template <int kMantissaBits, int kBias>
constexpr std::uint32_t narrow_magnitude(float magnitude) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr std::uint32_t kSmallestNormal = (128U - kBias) << 23;
  // Adding a float whose last place is the smallest subnormal makes the FPU do the rounding.
  constexpr std::uint32_t kAligner = kSmallestNormal + (std::uint32_t{kDropped} << 23);
  const auto bits = std::bit_cast<std::uint32_t>(magnitude);
  const std::uint32_t subnormal =
      std::bit_cast<std::uint32_t>(magnitude + std::bit_cast<float>(kAligner)) - kAligner;
  const std::uint32_t half_to_even = (1U << (kDropped - 1)) - 1 + ((bits >> kDropped) & 1);
  const std::uint32_t normal = (bits - ((127U - kBias) << 23) + half_to_even) >> kDropped;
  return bits < kSmallestNormal ? subnormal : normal;
}

constexpr float fp16_to_float(std::uint16_t bits) {
  const std::uint32_t magnitude = bits & 0x7FFFU;
  const float value = magnitude >= 0x7C00 ? std::bit_cast<float>(0x7F800000U | (magnitude << 13))
                                          : widen_magnitude<10, 15>(magnitude);
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) | ((bits & 0x8000U) << 16));
}

constexpr std::uint16_t float_to_fp16(float value) {
  const std::uint32_t sign = (std::bit_cast<std::uint32_t>(value) >> 16) & 0x8000;
  const std::uint32_t magnitude = narrow_magnitude<10, 15>(magnitude_up_to(value, 65536.0F));
  return static_cast<std::uint16_t>(is_nan(value) ? 0x7E00 : sign | magnitude);
}

constexpr float round_to(DType dtype, float value) {
  if (dtype == DType::BFloat16) return bf16_to_float(float_to_bf16(value));
  return dtype == DType::Float16 ? fp16_to_float(float_to_fp16(value)) : value;
}

// FP8 is E4M3 without infinities: the largest value is 448, and 0x7F and 0xFF are NaN.
constexpr float fp8_to_float(std::uint8_t bits) {
  const std::uint32_t magnitude = bits & 0x7FU;
  const float value = magnitude == 0x7F ? std::numeric_limits<float>::quiet_NaN()
                                        : widen_magnitude<3, 7>(magnitude);
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) | ((bits & 0x80U) << 24));
}

// Saturates at 448.
constexpr std::uint8_t float_to_fp8(float value) {
  const std::uint32_t sign = (std::bit_cast<std::uint32_t>(value) >> 24) & 0x80;
  const std::uint32_t magnitude = narrow_magnitude<3, 7>(magnitude_up_to(value, kFp8Max));
  return static_cast<std::uint8_t>(is_nan(value) ? 0x7F : sign | magnitude);
}

// The same as both of the above, for any value but NaN. Beside an addend of 2^20 times its binade,
// a value keeps three bits of its fraction. Below 2^-6 the steps of FP8 stay as they are.
constexpr float round_to_fp8(float value) {
  const auto bits = std::bit_cast<std::int32_t>(value);
  const std::int32_t magnitude = std::min(bits & 0x7FFFFFFF, std::bit_cast<std::int32_t>(kFp8Max));
  const std::int32_t binade =
      std::max(magnitude & 0x7F800000, std::bit_cast<std::int32_t>(0x1p-6F));
  const auto addend = std::bit_cast<float>(binade + (20 << 23));
  const float rounded = (std::bit_cast<float>(magnitude) + addend) - addend;
  return std::bit_cast<float>(std::bit_cast<std::int32_t>(rounded) | (bits & ~0x7FFFFFFF));
}

// std::clamp by value, which compiles to vector minimum and maximum.
constexpr float clamp_float(float value, float low, float high) {
  const float raised = value > low ? value : low;
  return raised < high ? raised : high;
}

// The nearest integer, for |value| < 2^22. Unlike nearbyint, it vectorizes on every target.
constexpr float round_to_even(float value) {
  constexpr float kAligner = 0x1.8p23F;
  return (value + kAligner) - kAligner;
}

// E2M1: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with the sign in bit 3. Spread over the bits of FP8, that is
// a 64th of the value.
constexpr float fp4_to_float(std::uint8_t bits) {
  return 64 * fp8_to_float(static_cast<std::uint8_t>(((bits & 7) << 2) | ((bits & 8) << 4)));
}

// Saturates, and ties go to the even code.
constexpr std::uint8_t float_to_fp4(float value) {
  const float size = value < 0 ? -value : value;
  const int code = int{size > 0.25F} + int{size >= 0.75F} + int{size > 1.25F} + int{size >= 1.75F} +
                   int{size > 2.5F} + int{size >= 3.5F} + int{size > 5};
  return static_cast<std::uint8_t>(value < 0 && code > 0 ? code + 8 : code);
}

// A scale of FP4 weights: FP8, or as UInt8 the exponent of a float. 255 is then infinite.
constexpr float byte_scale_to_float(DType dtype, std::uint8_t bits) {
  if (dtype == DType::Float8) return fp8_to_float(bits);
  return bits == 0 ? 0x1p-127F : std::bit_cast<float>(std::uint32_t{bits} << 23);
}

// Of such a scale.
constexpr std::uint8_t float_to_byte_scale(DType dtype, float scale) {
  return dtype == DType::Float8 ? float_to_fp8(scale)
                                : static_cast<std::uint8_t>(magnitude_bits(scale) >> 23);
}

}  // namespace moeq

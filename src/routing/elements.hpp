// Single elements of a float tensor whose type is known at run time.
#pragma once

#include "core/float_formats.hpp"
#include "moeq/types.hpp"

namespace moeq::exchange {

constexpr float load_float(const void* values, DType dtype, int64_t index) {
  if (dtype == DType::Float32) return static_cast<const float*>(values)[index];
  const std::uint16_t bits = static_cast<const std::uint16_t*>(values)[index];
  return dtype == DType::BFloat16 ? bf16_to_float(bits) : fp16_to_float(bits);
}

constexpr void store_float(void* values, DType dtype, int64_t index, float value) {
  if (dtype == DType::Float32) {
    static_cast<float*>(values)[index] = value;
  } else {
    static_cast<std::uint16_t*>(values)[index] =
        dtype == DType::BFloat16 ? float_to_bf16(value) : float_to_fp16(value);
  }
}

}  // namespace moeq::exchange

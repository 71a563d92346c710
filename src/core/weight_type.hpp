// The types of weights, and the one table of what they are.
//
// No switch over these has a default, and the build makes a missing case an error. So the compiler
// lists every decoder that a new type still lacks.
#pragma once

#include <cstdint>
#include <optional>

#include "moeq/types.hpp"

namespace moeq {

enum class WeightType : std::uint8_t { Int4, Int8, Fp4, Fp8, BFloat16, Float16, Float32 };

struct WeightTraits {
  // In the plain form a code takes whole bytes.
  [[nodiscard]] constexpr int plain_bytes() const { return bits < 8 ? 1 : bits / 8; }

  const char* name = "";  // As in a scheme's name, after "w".
  int bits = 0;
  bool is_integer = false;  // Only those may have zero points.
  float lowest = 0;         // These two are the values of a quantized type's codes.
  float highest = 0;
  std::uint32_t not_finite = 0;      // A code that has all of these bits is NaN or Inf.
  std::optional<DType> unquantized;  // For a type that has no scales.
};

constexpr WeightTraits traits_of(WeightType type) {
  switch (type) {
    case WeightType::Int4: return {"4", 4, true, -8, 7};
    case WeightType::Int8: return {"8", 8, true, -128, 127};
    case WeightType::Fp4: return {"fp4", 4, false, -6, 6};
    case WeightType::Fp8: return {"fp8", 8, false, -448, 448, 0x7F};
    case WeightType::BFloat16: return {"bf16", 16, false, 0, 0, 0x7F80, DType::BFloat16};
    case WeightType::Float16: return {"fp16", 16, false, 0, 0, 0x7C00, DType::Float16};
    case WeightType::Float32: return {"fp32", 32, false, 0, 0, 0x7F800000, DType::Float32};
  }
  return {};
}

}  // namespace moeq

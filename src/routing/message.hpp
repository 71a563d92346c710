// What one rank sends another for a token:
//
//   | slot ids: int32 x top k | routing weights: fp32 x top k | peaks | values |
//
// The values are quantized exactly as the experts would quantize them, or not at all. The receiver
// restores a row that the experts turn into the same codes and scale again, so the trip costs no
// accuracy: the nearest number to code * scale is no farther from it than the original was, and the
// peak, which decides the scale, travels whole.
#pragma once

#include <cfloat>
#include <cstddef>

#include "core/float_formats.hpp"
#include "core/scheme.hpp"
#include "quant/activations.hpp"

namespace moeq::exchange {

// A group's value of the largest magnitude.
struct Peak {
  float value;
  std::int32_t column;
};

struct alignas(16) MessageWord {
  std::uint64_t low;
  std::uint64_t high;
};

struct MessageFormat {
  [[nodiscard]] constexpr bool is_quantized() const { return codes != ActivationType::Unquantized; }
  [[nodiscard]] constexpr int64_t groups() const {
    return is_quantized() ? ceil_div(columns, group_size) : 0;
  }
  [[nodiscard]] constexpr int64_t value_bytes() const {
    if (is_quantized()) return 1;
    return dtype == DType::Float32 ? 4 : 2;
  }
  [[nodiscard]] constexpr int64_t weights_offset() const { return int64_t{4} * top_k; }
  [[nodiscard]] constexpr int64_t peaks_offset() const { return int64_t{8} * top_k; }
  [[nodiscard]] constexpr int64_t values_offset() const {
    return peaks_offset() + (groups() * int64_t{sizeof(Peak)});
  }
  [[nodiscard]] constexpr int64_t used_bytes() const {
    return values_offset() + (columns * value_bytes());
  }
  [[nodiscard]] constexpr int64_t bytes() const {
    return round_up(used_bytes(), sizeof(MessageWord));
  }

  // These three follow quantize_activations.
  [[nodiscard]] constexpr float scale_of(float peak) const {
    const float largest = std::bit_cast<float>(magnitude_bits(peak));
    const float scale = largest / full_scale(codes);
    return scale < FLT_MIN ? FLT_MIN : scale;
  }
  [[nodiscard]] constexpr std::uint8_t encode(float quotient) const {
    if (codes == ActivationType::Fp8) return float_to_fp8(quotient);
    return static_cast<std::uint8_t>(static_cast<int>(int8_code(quotient)));
  }
  [[nodiscard]] constexpr float decode(std::uint8_t code) const {
    if (codes == ActivationType::Fp8) return fp8_to_float(code);
    return static_cast<std::int8_t>(code);
  }

  int top_k = 0;
  int columns = 0;
  DType dtype = DType::BFloat16;  // Of x.
  ActivationType codes = ActivationType::Unquantized;
  int group_size = 0;
};

}  // namespace moeq::exchange

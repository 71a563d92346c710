// What a scheme does to a matrix's input, in plain code. The GPU's quantizer follows it.
#pragma once

#include <span>

#include "core/float_formats.hpp"
#include "core/scheme.hpp"

namespace moeq {

// The quotient that a scale gives the largest magnitude.
constexpr float full_scale(ActivationType type) {
  return type == ActivationType::Fp8 ? kFp8Max : 127.5F;
}

constexpr float int8_code(float quotient) {
  return round_to_even(clamp_float(quotient, -128.0F, 127.0F));
}

// The low bits that an activation scale does without: none, or for a power of two all of its
// fraction.
constexpr std::uint32_t dropped_scale_bits(const Scheme& scheme) {
  return scheme.power_of_two_scales ? 0x7FFFFF : 0;
}

// If any of those bits is set, adding them all carries into the rest.
constexpr float round_up_scale(float scale, std::uint32_t dropped_bits) {
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(scale) + dropped_bits) & ~dropped_bits);
}

// NaN if any value is NaN.
float largest_magnitude(std::span<const float> values);

// Turns values into codes, held as floats, and returns their scale: the largest magnitude over 448
// for FP8 or over 127.5 for int8, unless the scheme has a static one. If any value is not finite,
// the scale is NaN.
float quantize_activations(std::span<float> values, const Scheme& scheme, float static_scale);

// Rotates and quantizes a row, and leaves the values that its codes stand for.
void simulate_input(std::span<float> row, const Scheme& scheme, float static_scale);

}  // namespace moeq

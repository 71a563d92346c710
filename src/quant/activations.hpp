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

// NaN if any value is NaN.
float largest_magnitude(std::span<const float> values);

// Turns values into codes, held as floats, and returns their scale: the largest magnitude over 448
// for FP8 or over 127.5 for int8, unless the scheme has a static one. If any value is not finite,
// the scale is NaN.
float quantize_activations(std::span<float> values, const Scheme& scheme, float static_scale);

// Rotates and quantizes a row, and leaves the values that its codes stand for.
void simulate_input(std::span<float> row, const Scheme& scheme, float static_scale);

}  // namespace moeq

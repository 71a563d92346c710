// What a scheme does to a matrix's input, in plain code. The GPU's quantizer follows it.
#pragma once

#include <span>

#include "core/scheme.hpp"

namespace moeq {

// NaN if any value is NaN.
float largest_magnitude(std::span<const float> values);

// Turns values into codes, held as floats, and returns their scale: the largest magnitude over 448
// for FP8 or over 127.5 for int8, unless the scheme has a static one. If any value is not finite,
// the scale is NaN.
float quantize_activations(std::span<float> values, const Scheme& scheme, float static_scale);

// Rotates and quantizes a row, and leaves the values that its codes stand for.
void simulate_input(std::span<float> row, const Scheme& scheme, float static_scale);

}  // namespace moeq

// The search for the scale of a group of int4 weights.
#pragma once

#include <array>
#include <span>
#include <utility>

#include "quant/rounding.hpp"

namespace moeq {

// A weight is (code - zero_point) * scale.
struct Step {
  float scale = 0.0F;
  float zero_point = 0.0F;
};

inline constexpr int kCandidates = 8;

// The least and the greatest of the weights and zero.
std::pair<float, float> range_with_zero(std::span<const float> group);

// The scale as `dtype` holds it. Zero becomes the dtype's epsilon, as in compressed-tensors.
float stored_scale(float scale, DType dtype);

// Both take a group whose largest magnitude is finite and not zero, and return stored scales.

// The steps worth trying, from one that clips no weight to one that clips several.
std::array<Step, kCandidates> int4_candidates(std::span<const float> group, float largest,
                                              const Scheme& scheme, Rounding rounding);

// The candidate with the least squared error, once each is refitted to the codes that it gives.
// The errors of large weights count more.
Step search_int4_step(std::span<const float> group, float largest, const Scheme& scheme,
                      Rounding rounding);

}  // namespace moeq

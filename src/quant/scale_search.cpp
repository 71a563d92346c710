#include "quant/scale_search.hpp"

#include <algorithm>
#include <bit>

#include "core/cpu_features.hpp"
#include "core/float_formats.hpp"
#include "core/tensor.hpp"

namespace moeq {
namespace {

// Sums are kept in this many lanes and added in a fixed order, so every CPU finds the same scale.
constexpr std::size_t kLanes = 8;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));

constexpr std::size_t kChunk = 128;
using Chunk = std::array<float, kChunk>;
using Vectors = std::array<Floats, kChunk / kLanes>;
using Distances = std::array<float, kCandidates>;

// How many steps from zero the largest weight may lie. Past the last code it is clipped.
constexpr Distances kWithSixteenCodes = {7.0F, 7.5F, 8.0F, 8.4F, 8.8F, 9.2F, 9.7F, 10.3F};
constexpr Distances kWithFifteenCodes = {6.6F, 7.0F, 7.4F, 7.8F, 8.2F, 8.6F, 9.1F, 9.7F};
// The largest weight of a whole row stands out farther.
constexpr Distances kInLongGroups = {7.0F, 8.0F, 9.0F, 10.0F, 11.0F, 12.5F, 14.0F, 16.0F};
// With a zero point, how many steps the group's range may span.
constexpr Distances kSpans = {14.5F, 15.0F, 15.5F, 16.0F, 16.6F, 17.3F, 18.0F, 19.0F};

// A weight's squared error counts 1 + kEmphasis * weight^2 / (the group's mean square). Plain least
// squares clips the large weights so freely that an expert's output shrinks by 3% to 5%.
constexpr float kEmphasis = 0.25F;

// A candidate, for weights that are divided by their largest magnitude so that no sum overflows.
struct Trial {
  float factor = 0.0F;
  float zero_point = 0.0F;
};
using Trials = std::array<Trial, kCandidates>;

Trials trials_with_zero_points(std::span<const float> group, float largest) {
  const std::pair range = range_with_zero(group);
  const float low = range.first / largest;
  const float high = range.second / largest;
  Trials trials;
  std::ranges::transform(kSpans, trials.begin(), [&](float span) {
    const float factor = span / (high - low);
    // The middle of the range goes to the middle of the codes.
    const float zero = -0.5F - (0.5F * (low + high) * factor);
    return Trial{factor, round_to_even(clamp_float(zero, -8.0F, 7.0F))};
  });
  return trials;
}

Trials trials_for(std::span<const float> group, float largest, const Scheme& scheme,
                  Rounding rounding) {
  if (scheme.zero_points) return trials_with_zero_points(group, largest);
  int reaches_largest = 0;
  for (const float weight : group) reaches_largest |= static_cast<int>(weight == largest);
  const float sign = rounding == Rounding::Search && reaches_largest != 0 ? -1.0F : 1.0F;
  const Distances& in_groups =
      rounding == Rounding::SearchSymmetric ? kWithFifteenCodes : kWithSixteenCodes;
  Trials trials;
  std::ranges::transform(group.size() > kChunk ? kInLongGroups : in_groups, trials.begin(),
                         [&](float distance) { return Trial{sign * distance}; });
  return trials;
}

float sum_of(const Floats& lanes) {
  return ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) +
         ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7]));
}

// Up to kChunk weights of a group, divided by its largest and padded with zeros.
Vectors normalized(std::span<const float> group, std::size_t first, float largest) {
  const auto part = group.subspan(first, std::min(kChunk, group.size() - first));
  Chunk weights{};
  for (std::size_t i = 0; i < part.size(); ++i) weights[i] = part[i] / largest;
  return std::bit_cast<Vectors>(weights);
}

float sum_of_squares(const Vectors& weights) {
  Floats sums{};
  for (const Floats& weight : weights) sums += weight * weight;
  return sum_of(sums);
}

// The sums that weighted least squares needs. A code is here counted from the zero point.
struct Fit {
  void add(const Vectors& weights, const Vectors& importance, const Trial& trial, int lowest_code) {
    // Adding this leaves the nearest integer in the last bits, where it is clamped as an integer.
    constexpr float kAligner = 0x1.8p23F;
    const auto zero = std::bit_cast<std::int32_t>(kAligner - trial.zero_point);
    const Ints low = Ints{} + zero + lowest_code;
    const Ints high = Ints{} + zero + 7;
    Floats cross{};
    Floats squares{};
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const Floats weight = weights[i];
      auto bits = reinterpret_cast<Ints>((weight * trial.factor) + kAligner);
      bits = bits < low ? low : bits;
      bits = bits > high ? high : bits;
      const Floats code = reinterpret_cast<Floats>(bits) - kAligner;
      const Floats weighted_code = code * importance[i];
      cross += weighted_code * weight;
      squares += weighted_code * code;
    }
    weight_times_code += sum_of(cross);
    code_squared += sum_of(squares);
  }

  float weight_times_code = 0.0F;
  float code_squared = 0.0F;
};

MOEQ_VECTORIZED Step best_refitted_step(std::span<const float> group, float largest,
                                        const Scheme& scheme, Rounding rounding) {
  const Trials trials = trials_for(group, largest, scheme, rounding);
  const int lowest = lowest_int4_code(rounding);
  Vectors weights = normalized(group, 0, largest);
  float energy = sum_of_squares(weights);
  for (std::size_t first = kChunk; first < group.size(); first += kChunk)
    energy += sum_of_squares(normalized(group, first, largest));
  const float emphasis = kEmphasis * static_cast<float>(group.size()) / energy;

  std::array<Fit, kCandidates> fits;
  for (std::size_t first = 0; first < group.size(); first += kChunk) {
    if (first > 0) weights = normalized(group, first, largest);
    Vectors importance{};
    for (std::size_t i = 0; i < weights.size(); ++i)
      importance[i] = 1.0F + (emphasis * weights[i] * weights[i]);
    for (int i = 0; i < kCandidates; ++i) fits[i].add(weights, importance, trials[i], lowest);
  }
  Step best;
  float best_gain = -1.0F;
  for (int i = 0; i < kCandidates; ++i) {
    const float scale = fits[i].weight_times_code / fits[i].code_squared;
    // The squared error is that of all-zero codes, less this.
    const float gain = scale * fits[i].weight_times_code;
    if (gain > best_gain) {
      best_gain = gain;
      best = {scale * largest, trials[i].zero_point};
    }
  }
  return best;
}

}  // namespace

MOEQ_VECTORIZED std::pair<float, float> range_with_zero(std::span<const float> group) {
  float low = 0.0F;
  float high = 0.0F;
  const float* end = group.data() + group.size();
#pragma omp simd reduction(min : low) reduction(max : high)
  for (const float* weight = group.data(); weight < end; ++weight) {
    low = *weight < low ? *weight : low;
    high = *weight > high ? *weight : high;
  }
  return {low, high};
}

float stored_scale(float scale, DType dtype) {
  const float rounded = round_to(dtype, scale);
  if (rounded != 0.0F) return rounded;
  if (dtype == DType::Float32) return 0x1p-23F;
  return dtype == DType::Float16 ? 0x1p-10F : 0x1p-7F;
}

std::array<Step, kCandidates> int4_candidates(std::span<const float> group, float largest,
                                              const Scheme& scheme, Rounding rounding) {
  std::array<Step, kCandidates> steps;
  std::ranges::transform(
      trials_for(group, largest, scheme, rounding), steps.begin(), [&](const Trial& trial) {
        return Step{stored_scale(largest / trial.factor, scheme.scale_type), trial.zero_point};
      });
  return steps;
}

Step search_int4_step(std::span<const float> group, float largest, const Scheme& scheme,
                      Rounding rounding) {
  const Step best = best_refitted_step(group, largest, scheme, rounding);
  return {stored_scale(best.scale, scheme.scale_type), best.zero_point};
}

}  // namespace moeq

// The search for the scale of a group of int4 weights, written once for the CPU and the GPU.
//
// Sums are kept in kSearchLanes lanes and added in a fixed order, so every processor finds the same
// scale. `Lanes` says what those lanes are: a vector on the CPU, and as many threads on the GPU.
#pragma once

#include <array>
#include <cmath>
#include <span>

#include "core/any_processor.hpp"
#include "core/float_formats.hpp"
#include "quant/rounding.hpp"

namespace moeq {

// A weight is (code - zero_point) * scale.
struct Step {
  float scale = 0.0F;
  float zero_point = 0.0F;
};

// The least and the greatest of some weights and zero.
struct Range {
  float low = 0.0F;
  float high = 0.0F;
};

inline constexpr int kCandidates = 8;
inline constexpr std::size_t kSearchLanes = 8;
inline constexpr std::size_t kSearchChunk = 128;

// The scale as `dtype` holds it. Zero becomes the dtype's epsilon, as in compressed-tensors.
constexpr float stored_scale(float scale, DType dtype) {
  const float rounded = round_to(dtype, scale);
  if (rounded != 0.0F) return rounded;
  if (dtype == DType::Float32) return 0x1p-23F;
  return dtype == DType::Float16 ? 0x1p-10F : 0x1p-7F;
}

// Any scale would do for a group of zeros, but on the GPU one far above the rest of its row costs
// those their precision: see RowUnits. Exports keep to the epsilon that their readers know.
constexpr float scale_of_zeros(DType dtype, Rounding rounding) {
  return stored_scale(rounding == Rounding::Search ? 0x1p-126F : 0.0F, dtype);
}

// The upper of two levels. The group with the row's largest weight then has about the step that
// suits it at the greatest multiplier.
constexpr float row_scale_for(float largest) {
  return stored_scale(largest * (0.95F / (8 * kMostMultiplier)), DType::BFloat16);
}

// Of a group whose largest magnitude is finite and not zero.
template <class Lanes>
class ScaleSearch {
 public:
  // With two levels, the candidates are all the multiples of `row_scale` that there are.
  MOEQ_ANY_PROCESSOR ScaleSearch(std::span<const float> group, float largest, const Scheme& scheme,
                                 Rounding rounding, float row_scale = 0)
      : group_(group),
        largest_(largest),
        row_scale_(row_scale),
        scale_type_(scheme.scale_type),
        lowest_code_(lowest_int4_code(rounding)),
        trials_(scheme.zero_points ? trials_with_zero_points() : symmetric_trials(rounding)) {}

  // The steps worth trying, from one that clips no weight to one that clips several.
  [[nodiscard]] MOEQ_ANY_PROCESSOR std::array<Step, kCandidates> candidates() const {
    std::array<Step, kCandidates> steps;
    for (int i = 0; i < kCandidates; ++i) {
      steps[i] = {has_two_levels() ? std::copysign(multiple(i), trials_[i].factor)
                                   : stored_scale(largest_ / trials_[i].factor, scale_type_),
                  trials_[i].zero_point};
    }
    return steps;
  }

  // The candidate with the least squared error, once each is refitted to the codes that it gives.
  [[nodiscard]] MOEQ_ANY_PROCESSOR Step best() const {
    const std::array<Fit, kCandidates> fits = fit_all();
    if (has_two_levels()) return best_as_it_is(fits);
    Step best;
    float best_gain = -1.0F;
    for (int i = 0; i < kCandidates; ++i) {
      const float scale = fits[i].weight_times_code / fits[i].code_squared;
      // The squared error is that of all-zero codes, less this.
      const float gain = scale * fits[i].weight_times_code;
      if (gain > best_gain) {
        best_gain = gain;
        best = {scale * largest_, trials_[i].zero_point};
      }
    }
    return {stored_scale(best.scale, scale_type_), best.zero_point};
  }

 private:
  using Floats = typename Lanes::Floats;
  using Chunk = std::array<Floats, kSearchChunk / kSearchLanes>;
  using Distances = std::array<float, kCandidates>;

  // A candidate, for weights that are divided by their largest magnitude so that no sum overflows.
  struct Trial {
    float factor = 0.0F;
    float zero_point = 0.0F;
  };
  using Trials = std::array<Trial, kCandidates>;

  // The sums that weighted least squares needs. A code is here counted from the zero point.
  struct Fit {
    float weight_times_code = 0.0F;
    float code_squared = 0.0F;
  };

  [[nodiscard]] constexpr bool has_two_levels() const { return scale_type_ == DType::Int8; }
  [[nodiscard]] constexpr float multiple(int candidate) const {
    static_assert(kMostMultiplier - kLeastMultiplier + 1 == kCandidates);
    return static_cast<float>(kLeastMultiplier + candidate) * row_scale_;
  }

  [[nodiscard]] MOEQ_ANY_PROCESSOR Step
  best_as_it_is(const std::array<Fit, kCandidates>& fits) const {
    int best = 0;
    float best_gain = 0.0F;
    for (int i = 0; i < kCandidates; ++i) {
      const float scale = 1 / trials_[i].factor;
      const float gain = scale * ((2 * fits[i].weight_times_code) - (scale * fits[i].code_squared));
      if (gain > best_gain) {
        best_gain = gain;
        best = i;
      }
    }
    return candidates()[best];
  }

  [[nodiscard]] MOEQ_ANY_PROCESSOR Trials trials_with_zero_points() const {
    // How many steps the group's range may span.
    constexpr Distances kSpans = {14.5F, 15.0F, 15.5F, 16.0F, 16.6F, 17.3F, 18.0F, 19.0F};
    const Range range = Lanes::range_of(group_);
    const float low = range.low / largest_;
    const float high = range.high / largest_;
    Trials trials;
    for (int i = 0; i < kCandidates; ++i) {
      const float factor = kSpans[i] / (high - low);
      // The middle of the range goes to the middle of the codes.
      const float zero = -0.5F - (0.5F * (low + high) * factor);
      trials[i] = {factor, round_to_even(clamp_float(zero, -8.0F, 7.0F))};
    }
    return trials;
  }

  [[nodiscard]] MOEQ_ANY_PROCESSOR Trials symmetric_trials(Rounding rounding) const {
    // How many steps from zero the largest weight may lie. Past the last code it is clipped.
    constexpr Distances kWithSixteenCodes = {7.0F, 7.5F, 8.0F, 8.4F, 8.8F, 9.2F, 9.7F, 10.3F};
    constexpr Distances kWithFifteenCodes = {6.6F, 7.0F, 7.4F, 7.8F, 8.2F, 8.6F, 9.1F, 9.7F};
    // The largest weight of a whole row stands out farther.
    constexpr Distances kInLongGroups = {7.0F, 8.0F, 9.0F, 10.0F, 11.0F, 12.5F, 14.0F, 16.0F};
    const bool flips = rounding == Rounding::Search && Lanes::range_of(group_).high == largest_;
    Trials trials;
    for (int i = 0; i < kCandidates; ++i) {
      float distance = lowest_code_ == -8 ? kWithSixteenCodes[i] : kWithFifteenCodes[i];
      if (group_.size() > kSearchChunk) distance = kInLongGroups[i];
      if (has_two_levels()) distance = largest_ / multiple(i);
      trials[i] = {flips ? -distance : distance};
    }
    return trials;
  }

  // The weights from `first` on, divided by the largest and padded with zeros.
  [[nodiscard]] MOEQ_ANY_PROCESSOR Chunk normalized(std::size_t first) const {
    const std::size_t left = group_.size() - first;
    Chunk weights = Lanes::load(group_.subspan(first, left < kSearchChunk ? left : kSearchChunk));
    for (Floats& weight : weights) weight /= largest_;
    return weights;
  }

  static MOEQ_ANY_PROCESSOR float sum_of_squares(const Chunk& weights) {
    Floats sums{};
    for (const Floats& weight : weights) sums += weight * weight;
    return Lanes::sum_of(sums);
  }

  MOEQ_ANY_PROCESSOR void add_to(Fit& fit, const Chunk& weights, const Chunk& importance,
                                 const Trial& trial) const {
    using Ints = typename Lanes::Ints;
    // Adding this leaves the nearest integer in the last bits, where it is clamped as an integer.
    constexpr float kAligner = 0x1.8p23F;
    const auto zero = std::bit_cast<std::int32_t>(kAligner - trial.zero_point);
    const Ints low = Ints{} + zero + lowest_code_;
    const Ints high = Ints{} + zero + 7;
    Floats cross{};
    Floats squares{};
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const Floats weight = weights[i];
      auto bits = __builtin_bit_cast(Ints, (weight * trial.factor) + kAligner);
      bits = bits < low ? low : bits;
      bits = bits > high ? high : bits;
      const Floats code = __builtin_bit_cast(Floats, bits) - kAligner;
      const Floats weighted_code = code * importance[i];
      cross += weighted_code * weight;
      squares += weighted_code * code;
    }
    fit.weight_times_code += Lanes::sum_of(cross);
    fit.code_squared += Lanes::sum_of(squares);
  }

  [[nodiscard]] MOEQ_ANY_PROCESSOR std::array<Fit, kCandidates> fit_all() const {
    // A weight's squared error counts 1 + kEmphasis * weight^2 / (the group's mean square). Plain
    // least squares clips the large weights so freely that an expert's output shrinks by 3% to 5%.
    constexpr float kEmphasis = 0.25F;
    Chunk weights = normalized(0);
    float energy = sum_of_squares(weights);
    for (std::size_t first = kSearchChunk; first < group_.size(); first += kSearchChunk)
      energy += sum_of_squares(normalized(first));
    const float emphasis = kEmphasis * static_cast<float>(group_.size()) / energy;

    std::array<Fit, kCandidates> fits;
    for (std::size_t first = 0; first < group_.size(); first += kSearchChunk) {
      if (first > 0) weights = normalized(first);
      Chunk importance{};
      for (std::size_t i = 0; i < weights.size(); ++i)
        importance[i] = 1.0F + (emphasis * weights[i] * weights[i]);
      for (int i = 0; i < kCandidates; ++i) add_to(fits[i], weights, importance, trials_[i]);
    }
    return fits;
  }

  std::span<const float> group_;
  float largest_;
  float row_scale_;
  DType scale_type_;
  int lowest_code_;
  Trials trials_;
};

}  // namespace moeq

// From a group of weights to its scale and codes. The CPU and the GPU both run this, without fused
// multiply-adds, which is why they give the same bytes.
#pragma once

#include <cfloat>

#include "quant/scale_search.hpp"

namespace moeq {

constexpr float lowest_code(WeightType type, Rounding rounding) {
  return type == WeightType::Int4 ? static_cast<float>(lowest_int4_code(rounding))
                                  : traits_of(type).lowest;
}

struct RoundingRule {
  constexpr RoundingRule(const Scheme& scheme, Rounding rounding, DType source_type)
      : scheme(scheme),
        rounding(rounding),
        quotient_type(rounding == Rounding::MinMax ? source_type : DType::Float32) {}

  // `largest` is the greatest magnitude among all rows that share the scale. FastDeploy's rounding
  // goes by that alone, so there it stands in for the scale.
  template <class Lanes>
  [[nodiscard]] MOEQ_ANY_PROCESSOR Step choose_step(std::span<const float> group,
                                                    float largest) const {
    if (rounding == Rounding::FastDeploy) return {largest};
    const bool is_int4 = scheme.weights == WeightType::Int4;
    if (is_int4 && is_searched(rounding) && is_finite(largest)) {
      if (largest == 0.0F && !scheme.zero_points)
        return {scale_of_zeros(scheme.scale_type, rounding)};
      if (largest != 0.0F) return ScaleSearch<Lanes>(group, largest, scheme, rounding).best();
    }
    if (scheme.zero_points) return step_that_spans(Lanes::range_of(group));
    const WeightTraits traits = traits_of(scheme.weights);
    const float limit = (traits.highest - traits.lowest) / 2;
    return {stored_scale(largest / limit, scheme.scale_type)};
  }

  [[nodiscard]] constexpr double scale_of(Step step) const {
    if (rounding != Rounding::FastDeploy) return step.scale;
    if (scheme.weights == WeightType::Fp8) return 1.0F / fastdeploy_factor(step);
    return fastdeploy_limit(step) / 7.0;
  }

  // Overwrites `weights`. Each loop is simple enough to be vectorized.
  constexpr void round(std::span<float> weights, Step step, std::uint8_t* __restrict codes) const {
    if (rounding == Rounding::FastDeploy) {
      divide_like_fastdeploy(weights, step);
    } else {
      divide(weights, step);
    }
    switch (scheme.weights) {
      case WeightType::Fp8:
        for (std::size_t i = 0; i < weights.size(); ++i) codes[i] = float_to_fp8(weights[i]);
        return;
      case WeightType::Int4:
      case WeightType::Int8: break;
      case WeightType::Fp4:       // It has a rounding of its own.
      case WeightType::BFloat16:  // No recipe has these.
      case WeightType::Float16:
      case WeightType::Float32: return;
    }
    const float top = traits_of(scheme.weights).highest;
    const float bottom = lowest_code(scheme.weights, rounding);
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const float code = round_to_even(clamp_float(weights[i], bottom, top));
      codes[i] = static_cast<std::uint8_t>(static_cast<int>(code));
    }
  }

  Scheme scheme;
  Rounding rounding;
  DType quotient_type;

 private:
  [[nodiscard]] constexpr Step step_that_spans(Range range) const {
    const float scale =
        stored_scale(round_to(quotient_type, range.high - range.low) / 15.0F, scheme.scale_type);
    const float zero = round_to(quotient_type, -8.0F - round_to(quotient_type, range.low / scale));
    return {scale, round_to_even(clamp_float(zero, -8.0F, 7.0F))};
  }

  constexpr void round_quotients(std::span<float> values) const {
    if (quotient_type == DType::BFloat16) {
      for (float& value : values) value = round_to(DType::BFloat16, value);
    } else if (quotient_type == DType::Float16) {
      for (float& value : values) value = round_to(DType::Float16, value);
    }
  }

  constexpr void divide(std::span<float> weights, Step step) const {
    for (float& weight : weights) weight /= step.scale;
    round_quotients(weights);
    if (step.zero_point == 0.0F) return;
    for (float& weight : weights) weight += step.zero_point;
    round_quotients(weights);
  }

  // In these three, the operations and their order are FastDeploy's.
  static constexpr float fastdeploy_factor(Step step) {
    return step.scale == 0 ? 1.0F : std::min(kFp8Max / step.scale, FLT_MAX);
  }
  static constexpr float fastdeploy_limit(Step step) { return std::max(step.scale, 1e-8F); }
  constexpr void divide_like_fastdeploy(std::span<float> weights, Step step) const {
    if (scheme.weights == WeightType::Fp8) {
      const float factor = fastdeploy_factor(step);
      for (float& weight : weights) weight *= factor;
    } else {
      const float limit = fastdeploy_limit(step);
      for (float& weight : weights) weight = weight / limit * 7.0F;
    }
  }
};

}  // namespace moeq

#include "quant/rounding.hpp"

#include <array>
#include <cfloat>
#include <cstring>

#include "core/cpu_features.hpp"
#include "core/error.hpp"
#include "core/float_formats.hpp"
#include "core/tensor.hpp"
#include "quant/activations.hpp"
#include "quant/hadamard.hpp"

namespace moeq {
namespace {

// Sums are kept in this many lanes and added in a fixed order, so every CPU finds the same scale.
constexpr std::size_t kLanes = 8;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));

struct Fit {
  float weight_times_code = 0.0F;
  float code_squared = 0.0F;
};

float sum_of(const Floats& lanes) {
  return ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) +
         ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7]));
}

// Rounds `weights * factor` to int4, and returns the sums that least squares needs.
Fit fit_codes(std::span<const float> weights, float factor) {
  // Adding this leaves the nearest integer in the last bits, where it is clamped as an integer.
  constexpr float kAligner = 0x1.8p23F;
  constexpr auto kZero = std::bit_cast<std::int32_t>(kAligner);
  Floats cross{};
  Floats squares{};
  for (std::size_t first = 0; first < weights.size(); first += kLanes) {
    Floats weight{};
    std::memcpy(&weight, &weights[first], sizeof(weight));
    auto bits = reinterpret_cast<Ints>((weight * factor) + kAligner);
    bits = bits < kZero - 8 ? kZero - 8 : bits;
    bits = bits > kZero + 7 ? kZero + 7 : bits;
    const Floats code = reinterpret_cast<Floats>(bits) - kAligner;
    cross += weight * code;
    squares += code * code;
  }
  return {sum_of(cross), sum_of(squares)};
}

// Tries putting the largest weight at each of a few distances from zero, which clips it beyond the
// last code, and refits the scale to the resulting codes. The group has at most 128 weights.
MOEQ_VECTORIZED float search_int4_scale(std::span<const float> group, float largest,
                                        bool may_be_negative) {
  constexpr std::array kDistances = {7.0F, 7.5F, 8.0F, 8.4F, 8.8F, 9.2F, 9.7F, 10.3F};
  std::array<float, 128> weights{};
  int reaches_largest = 0;
  for (std::size_t i = 0; i < group.size(); ++i) {
    weights[i] = group[i] / largest;
    reaches_largest |= static_cast<int>(group[i] == largest);
  }
  const float sign = may_be_negative && reaches_largest != 0 ? -1.0F : 1.0F;

  float best_scale = 0.0F;
  float best_gain = -1.0F;
  for (const float distance : kDistances) {
    const Fit fit = fit_codes(weights, sign * distance);
    const float scale = fit.weight_times_code / fit.code_squared;
    // The squared error is that of all-zero codes, less this.
    const float gain = scale * fit.weight_times_code;
    if (gain > best_gain) {
      best_gain = gain;
      best_scale = scale;
    }
  }
  return best_scale * largest;
}

struct Step {
  float scale = 0.0F;
  float zero_point = 0.0F;
};

// Zero becomes the dtype's epsilon, as in compressed-tensors.
float stored_scale(float scale, DType dtype) {
  const float rounded = round_to(dtype, scale);
  if (rounded != 0.0F) return rounded;
  if (dtype == DType::Float32) return 0x1p-23F;
  return dtype == DType::Float16 ? 0x1p-10F : 0x1p-7F;
}

float choose_scale(std::span<const float> group, float largest, const Scheme& scheme,
                   Rounding rounding) {
  float scale = 0.0F;
  if (scheme.weights == WeightType::Fp8) {
    scale = largest / kFp8Max;
  } else if (scheme.weights == WeightType::Int8) {
    scale = largest / 127.5F;
  } else if (rounding == Rounding::MinMax || largest == 0.0F || !std::isfinite(largest)) {
    scale = largest / 7.5F;
  } else {
    scale = search_int4_scale(group, largest, rounding == Rounding::Search);
  }
  return stored_scale(scale, scheme.scale_type);
}

// The int4 codes span the group's range, stretched to include zero.
MOEQ_VECTORIZED Step choose_asymmetric_step(std::span<const float> group, DType scale_type,
                                            DType quotient_type) {
  float low = 0.0F;
  float high = 0.0F;
  const float* end = group.data() + group.size();
#pragma omp simd reduction(min : low) reduction(max : high)
  for (const float* weight = group.data(); weight < end; ++weight) {
    low = *weight < low ? *weight : low;
    high = *weight > high ? *weight : high;
  }
  const float scale = stored_scale(round_to(quotient_type, high - low) / 15.0F, scale_type);
  const float zero = round_to(quotient_type, -8.0F - round_to(quotient_type, low / scale));
  return {scale, round_to_even(clamp_float(zero, -8.0F, 7.0F))};
}

void round_each_to(DType dtype, std::span<float> values) {
  if (dtype == DType::BFloat16) {
    for (float& value : values) value = bf16_to_float(float_to_bf16(value));
  } else if (dtype == DType::Float16) {
    for (float& value : values) value = fp16_to_float(float_to_fp16(value));
  }
}

// Overwrites `weights`.
MOEQ_VECTORIZED void round_codes(std::span<float> weights, Step step, WeightType type,
                                 DType quotient_type, std::uint8_t* __restrict codes) {
  for (float& weight : weights) weight /= step.scale;
  round_each_to(quotient_type, weights);
  if (step.zero_point != 0.0F) {
    for (float& weight : weights) weight += step.zero_point;
    round_each_to(quotient_type, weights);
  }
  if (type == WeightType::Fp8) {
    for (std::size_t i = 0; i < weights.size(); ++i) codes[i] = float_to_fp8(weights[i]);
    return;
  }
  const float top = type == WeightType::Int4 ? 7.0F : 127.0F;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const float code = round_to_even(clamp_float(weights[i], -top - 1.0F, top));
    codes[i] = static_cast<std::uint8_t>(static_cast<int>(code));
  }
}

// The operations and their order are FastDeploy's. Returns the scale.
MOEQ_VECTORIZED double round_like_fastdeploy(std::span<const float> weights, float largest,
                                             WeightType type, std::uint8_t* __restrict codes) {
  if (type == WeightType::Fp8) {
    const float factor = largest == 0 ? 1.0F : std::min(kFp8Max / largest, FLT_MAX);
    for (std::size_t i = 0; i < weights.size(); ++i) codes[i] = float_to_fp8(weights[i] * factor);
    return 1.0F / factor;
  }
  const float limit = std::max(largest, 1e-8F);
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const float code = round_to_even(clamp_float(weights[i] / limit * 7.0F, -7.0F, 7.0F));
    codes[i] = static_cast<std::uint8_t>(static_cast<int>(code));
  }
  return limit / 7.0;
}

// Quantizes the rows that share scales, starting at `first`. `weights` is scratch space for them.
void quantize_rows(const QuantizedRows& source, int64_t first, Rounding rounding,
                   std::span<float> weights, QuantizedRows& target) {
  const Scheme& scheme = target.scheme;
  const int64_t columns = source.columns;
  const int64_t rows = std::min<int64_t>(scheme.group_rows, source.rows - first);
  for (int64_t row = 0; row < rows; ++row) {
    source.dequantize(first + row, {}, weights.subspan(row * columns, columns));
    rotate(weights.subspan(row * columns, columns), scheme.hadamard_block);
  }
  const DType quotient_type =
      rounding == Rounding::MinMax ? source.scheme.unquantized_dtype() : DType::Float32;
  const int64_t length = scheme.group_length(columns);
  for (int64_t group = 0; group < target.groups; ++group) {
    const int64_t begin = group * length;
    const auto part = [&](int64_t row) {
      return weights.subspan((row * columns) + begin, std::min(length, columns - begin));
    };
    float largest = largest_magnitude(part(0));
    for (int64_t row = 1; row < rows; ++row) {
      largest = std::max(largest, largest_magnitude(part(row)));
    }
    if (rounding == Rounding::FastDeploy) {
      for (int64_t row = 0; row < rows; ++row) {
        target.scales[((first + row) * target.groups) + group] = round_like_fastdeploy(
            part(row), largest, scheme.weights, target.row(first + row) + begin);
      }
      continue;
    }
    const Step step = scheme.zero_points
                          ? choose_asymmetric_step(part(0), scheme.scale_type, quotient_type)
                          : Step{choose_scale(part(0), largest, scheme, rounding)};
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t index = ((first + row) * target.groups) + group;
      target.scales[index] = step.scale;
      if (scheme.zero_points) target.zero_points[index] = static_cast<std::int8_t>(step.zero_point);
      round_codes(part(row), step, scheme.weights, quotient_type, target.row(first + row) + begin);
    }
  }
}

bool can_produce(const Scheme& scheme, int64_t columns, Rounding rounding) {
  if (!scheme.is_quantized() || scheme.reordered || scheme.group_rows == 0 ||
      kBandRows % scheme.group_rows != 0) {
    return false;
  }
  if (rounding == Rounding::FastDeploy)
    return scheme.weights != WeightType::Int8 && !scheme.zero_points;
  if (scheme.weights != WeightType::Int4) return !scheme.zero_points;
  return scheme.group_rows == 1 && scheme.group_length(columns) <= 128;
}

}  // namespace

MatrixSource quantized(MatrixSource source, const Scheme& scheme, Rounding rounding) {
  if (source.scheme.is_quantized()) {
    fail(source.name, ": found ", source.scheme.describe(),
         ", expected float weights: quantizing twice would add the errors");
  }
  in_context(source.name, [&] { scheme.require_runnable(source.columns); });
  if (!can_produce(scheme, source.columns, rounding)) {
    fail(source.name, ": this rounding does not produce ", scheme.describe());
  }
  MatrixSource result{
      .name = source.name, .scheme = scheme, .rows = source.rows, .columns = source.columns};
  result.read = [source = std::move(source), scheme, rounding](int64_t first, int64_t count) {
    const QuantizedRows band = source.read_band(first / kBandRows);
    QuantizedRows target(scheme, count, source.columns);
    std::vector<float> weights(scheme.group_rows * source.columns);
    for (int64_t row = 0; row < count; row += scheme.group_rows) {
      quantize_rows(band, row, rounding, weights, target);
    }
    return target;
  };
  return result;
}

}  // namespace moeq

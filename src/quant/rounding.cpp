#include "quant/rounding.hpp"

#include <cfloat>

#include "core/cpu_features.hpp"
#include "core/error.hpp"
#include "core/float_formats.hpp"
#include "core/tensor.hpp"
#include "quant/activations.hpp"
#include "quant/hadamard.hpp"
#include "quant/scale_search.hpp"

namespace moeq {
namespace {

// The int4 codes span the group's range, stretched to include zero.
Step choose_asymmetric_step(std::span<const float> group, DType scale_type, DType quotient_type) {
  const auto [low, high] = range_with_zero(group);
  const float scale = stored_scale(round_to(quotient_type, high - low) / 15.0F, scale_type);
  const float zero = round_to(quotient_type, -8.0F - round_to(quotient_type, low / scale));
  return {scale, round_to_even(clamp_float(zero, -8.0F, 7.0F))};
}

Step choose_step(std::span<const float> group, float largest, const Scheme& scheme,
                 Rounding rounding, DType quotient_type) {
  const bool is_int4 = scheme.weights == WeightType::Int4;
  if (is_int4 && is_searched(rounding) && largest != 0.0F && std::isfinite(largest))
    return search_int4_step(group, largest, scheme, rounding);
  if (scheme.zero_points) return choose_asymmetric_step(group, scheme.scale_type, quotient_type);
  const float integer_limit = is_int4 ? 7.5F : 127.5F;
  const float limit = scheme.weights == WeightType::Fp8 ? kFp8Max : integer_limit;
  return {stored_scale(largest / limit, scheme.scale_type)};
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
                                 Rounding rounding, DType quotient_type,
                                 std::uint8_t* __restrict codes) {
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
  const float bottom = type == WeightType::Int4 ? float(lowest_int4_code(rounding)) : -128.0F;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const float code = round_to_even(clamp_float(weights[i], bottom, top));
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
    const Step step = choose_step(part(0), largest, scheme, rounding, quotient_type);
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t index = ((first + row) * target.groups) + group;
      target.scales[index] = step.scale;
      if (scheme.zero_points) target.zero_points[index] = static_cast<std::int8_t>(step.zero_point);
      round_codes(part(row), step, scheme.weights, rounding, quotient_type,
                  target.row(first + row) + begin);
    }
  }
}

bool can_produce(const Scheme& scheme, Rounding rounding) {
  if (!scheme.is_quantized() || scheme.reordered || scheme.group_rows == 0 ||
      kBandRows % scheme.group_rows != 0) {
    return false;
  }
  if (rounding == Rounding::FastDeploy)
    return scheme.weights != WeightType::Int8 && !scheme.zero_points;
  if (scheme.weights != WeightType::Int4) return !scheme.zero_points;
  return scheme.group_rows == 1;
}

}  // namespace

MatrixSource quantized(MatrixSource source, const Scheme& scheme, Rounding rounding) {
  if (source.scheme.is_quantized()) {
    fail(source.name, ": found ", source.scheme.describe(),
         ", expected float weights: quantizing twice would add the errors");
  }
  in_context(source.name, [&] { scheme.require_runnable(source.columns); });
  if (!can_produce(scheme, rounding)) {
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

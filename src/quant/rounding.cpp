#include "quant/rounding.hpp"

#include "core/cpu_features.hpp"
#include "core/error.hpp"
#include "quant/activations.hpp"
#include "quant/fp4_rounding.hpp"
#include "quant/hadamard.hpp"
#include "quant/rounding_rule.hpp"
#include "quant/vector_lanes.hpp"

namespace moeq {
namespace {

MOEQ_VECTORIZED Step choose_step(const RoundingRule& rule, std::span<const float> group,
                                 float largest) {
  return rule.choose_step<VectorLanes>(group, largest);
}

MOEQ_VECTORIZED void round_codes(const RoundingRule& rule, std::span<float> weights, Step step,
                                 std::uint8_t* __restrict codes) {
  rule.round(weights, step, codes);
}

// `weights` is the row, rotated.
MOEQ_VECTORIZED void round_in_two_levels(const RoundingRule& rule, std::span<float> weights,
                                         int64_t row, QuantizedRows& target) {
  const float row_scale = row_scale_for(largest_magnitude(weights));
  target.tensor_scales[row] = row_scale;
  for (int64_t group = 0; group < target.groups; ++group) {
    const int64_t begin = group * kTwoLevelGroup;
    const auto part =
        weights.subspan(begin, std::min<int64_t>(kTwoLevelGroup, target.columns - begin));
    const float largest = largest_magnitude(part);
    const Step step =
        largest == 0 || !is_finite(row_scale)
            ? Step{kLeastMultiplier * row_scale}
            : ScaleSearch<VectorLanes>(part, largest, rule.scheme, rule.rounding, row_scale).best();
    target.scales[(row * target.groups) + group] = step.scale / row_scale;
    if (is_finite(row_scale)) rule.round(part, step, target.row(row) + begin);
  }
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
  const RoundingRule rule(scheme, rounding, source.scheme.unquantized_dtype());
  if (scheme.has_two_levels()) return round_in_two_levels(rule, weights, first, target);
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
    const Step step = choose_step(rule, part(0), largest);
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t index = ((first + row) * target.groups) + group;
      target.scales[index] = rule.scale_of(step);
      if (scheme.zero_points) target.zero_points[index] = static_cast<std::int8_t>(step.zero_point);
      round_codes(rule, part(row), step, target.row(first + row) + begin);
    }
  }
}

bool can_produce(const Scheme& scheme, Rounding rounding) {
  if (!scheme.is_quantized() || scheme.reordered || scheme.group_rows == 0 ||
      kBandRows % scheme.group_rows != 0) {
    return false;
  }
  if (scheme.weights == WeightType::Fp4) return is_searched(rounding) && scheme.hadamard_block == 1;
  if (rounding == Rounding::FastDeploy)
    return scheme.weights != WeightType::Int8 && !scheme.zero_points;
  if (scheme.weights != WeightType::Int4) return !scheme.zero_points;
  return scheme.group_rows == 1;
}

}  // namespace

MatrixSource quantized(MatrixSource source, const Scheme& scheme, Rounding rounding) {
  in_context(source.name, [&] { scheme.require_runnable(source.columns); });
  if (scheme.has_two_levels() && rounding != Rounding::Search) {
    fail(source.name,
         ": found two-level scales with another rounding or format, expected moeq's own of both");
  }
  if (!can_produce(scheme, rounding)) {
    fail(source.name, ": this rounding does not produce ", scheme.describe());
  }
  if (scheme.weights == WeightType::Fp4) return rounded_to_fp4(std::move(source), scheme);
  MatrixSource result{
      .name = source.name, .scheme = scheme, .rows = source.rows, .columns = source.columns};
  if (source.floats) result.origin = {*source.floats, rounding};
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

#include "quant/activations.hpp"

#include <cfloat>

#include "core/cpu_features.hpp"
#include "core/float_formats.hpp"
#include "quant/hadamard.hpp"

namespace moeq {
namespace {

MOEQ_VECTORIZED void multiply(std::span<float> values, float factor) {
  for (float& value : values) value *= factor;
}

}  // namespace

MOEQ_VECTORIZED float largest_magnitude(std::span<const float> values) {
  std::int32_t largest = 0;
  for (const float value : values) {
    largest = std::max(largest, magnitude_bits(value));
  }
  return std::bit_cast<float>(largest);
}

MOEQ_VECTORIZED float quantize_activations(std::span<float> values, const Scheme& scheme,
                                           float static_scale) {
  const float largest = largest_magnitude(values);
  if (!std::isfinite(largest)) {
    std::ranges::fill(values, 0.0F);
    return std::numeric_limits<float>::quiet_NaN();
  }
  const bool fp8 = scheme.activations == ActivationType::Fp8;
  const float dynamic_scale = largest / full_scale(scheme.activations);
  const float scale = round_up_scale(
      std::max(scheme.scaling == ActivationScaling::Static ? static_scale : dynamic_scale, FLT_MIN),
      dropped_scale_bits(scheme));
  if (fp8) {
    for (float& value : values) value = round_to_fp8(value / scale);
  } else {
    for (float& value : values) value = int8_code(value / scale);
  }
  return scale;
}

void simulate_input(std::span<float> row, const Scheme& scheme, float static_scale) {
  rotate(row, scheme.hadamard_block);
  if (scheme.activations == ActivationType::Unquantized) return;
  const std::size_t length =
      scheme.scaling == ActivationScaling::PerGroup ? kActivationGroup : row.size();
  for (std::size_t begin = 0; begin < row.size(); begin += length) {
    const auto group = row.subspan(begin, std::min(length, row.size() - begin));
    multiply(group, quantize_activations(group, scheme, static_scale));
  }
}

}  // namespace moeq

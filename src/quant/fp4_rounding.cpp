#include "quant/fp4_rounding.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "core/cpu_features.hpp"
#include "core/float_formats.hpp"
#include "core/lazy.hpp"
#include "quant/activations.hpp"

namespace moeq {
namespace {

// So that the largest weight of the matrix takes the largest code and the largest scale. It is the
// reciprocal of an fp32 number, which is what compressed-tensors stores.
double tensor_scale_of(const MatrixSource& source) {
  float largest = 0;
  std::vector<float> weights(source.columns);
  for (int64_t index = 0; index < source.bands(); ++index) {
    const QuantizedRows band = source.read_band(index);
    for (int64_t row = 0; row < band.rows; ++row) {
      band.dequantize(row, {}, weights);
      largest = std::max(largest, largest_magnitude(weights));
    }
  }
  return 1.0 / (kFp4Max * kFp8Max / std::max(largest, 0x1p-110F));
}

// In units of the largest, which keeps the squares in range.
MOEQ_VECTORIZED float squared_error(std::span<const float> group, float scale, float largest) {
  float sum = 0;
  for (const float weight : group) {
    const float error = (weight - (fp4_to_float(float_to_fp4(weight / scale)) * scale)) / largest;
    sum += error * error;
  }
  return sum;
}

// Both types of scale grow with their byte. The best often clips a little, or with NVFP4 puts the
// largest weight on 4 in place of 6, where the codes lie closer.
float best_scale(std::span<const float> group, DType type, float tensor_scale) {
  const float largest = std::max(largest_magnitude(group), FLT_MIN);
  const float plain = largest / kFp4Max / tensor_scale;
  const bool is_exponent = type == DType::UInt8;
  const int middle = is_exponent ? magnitude_bits(plain) >> 23 : float_to_fp8(plain);
  const int first = std::max(is_exponent ? middle : middle - 2, 1);
  const int last = is_exponent ? middle + 1 : std::min(middle + 5, 0x7E);
  float best = 0;
  float least = INFINITY;
  for (int byte = first; byte <= last; ++byte) {
    const float scale = byte_scale_to_float(type, static_cast<std::uint8_t>(byte));
    const float error = squared_error(group, scale * tensor_scale, largest);
    if (byte == first || error < least) {
      best = scale;
      least = error;
    }
  }
  return best;
}

void round_row(std::span<const float> weights, double exact_tensor_scale, int64_t row,
               QuantizedRows& target) {
  const Scheme& scheme = target.scheme;
  const auto tensor_scale = static_cast<float>(exact_tensor_scale);
  for (int64_t group = 0; group < target.groups; ++group) {
    const int64_t begin = group * scheme.group_size;
    const auto part =
        weights.subspan(begin, std::min<int64_t>(scheme.group_size, target.columns - begin));
    const float scale = best_scale(part, scheme.scale_type, tensor_scale);
    target.scales[(row * target.groups) + group] = scale;
    std::ranges::transform(part, target.row(row) + begin, [&](float weight) {
      return float_to_fp4(weight / (scale * tensor_scale));
    });
  }
  if (scheme.has_tensor_scale()) target.tensor_scales[row] = exact_tensor_scale;
}

}  // namespace

MatrixSource rounded_to_fp4(MatrixSource source, const Scheme& scheme) {
  MatrixSource result{
      .name = source.name, .scheme = scheme, .rows = source.rows, .columns = source.columns};
  const Lazy<double> tensor_scale(
      [source, scheme] { return scheme.has_tensor_scale() ? tensor_scale_of(source) : 1.0; });
  result.read = [source = std::move(source), scheme, tensor_scale](int64_t first, int64_t count) {
    const QuantizedRows band = source.read_band(first / kBandRows);
    QuantizedRows target(scheme, count, source.columns);
    std::vector<float> weights(source.columns);
    for (int64_t row = 0; row < count; ++row) {
      band.dequantize(row, {}, weights);
      round_row(weights, *tensor_scale, row, target);
    }
    return target;
  };
  return result;
}

}  // namespace moeq

#include "formats/compressed_tensors/positive_scales.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace moeq {
namespace {

void mirror_group(QuantizedRows& band, int64_t row, int64_t group, const MatrixSource& matrix) {
  const Scheme& scheme = band.scheme;
  const int64_t index = (row * band.groups) + group;
  const int64_t length = scheme.group_length(band.columns);
  const std::span codes(band.row(row) + (group * length),
                        std::min(length, band.columns - (group * length)));
  band.scales[index] = -band.scales[index];
  if (!traits_of(scheme.weights).is_integer) {
    for (std::uint8_t& code : codes) code ^= 1 << (scheme.weight_bits() - 1);
  } else if (scheme.zero_points) {
    // (q - z) s = ((-1 - q) - (-1 - z)) (-s), and -1 - q has the range of q.
    band.zero_points[index] = static_cast<std::int8_t>(-1 - band.zero_points[index]);
    for (std::uint8_t& code : codes) code = ~code;
  } else {
    const int lowest = -(1 << (scheme.weight_bits() - 1));
    if (std::ranges::count(codes, static_cast<std::uint8_t>(lowest)) > 0) {
      fail(matrix.name, ": found the code ", lowest,
           " under a negative scale, expected positive scales for this format");
    }
    for (std::uint8_t& code : codes) code = -code;
  }
}

}  // namespace

bool needs_zero_points(const MatrixSource& matrix) {
  return matrix.scheme.weights == WeightType::Int4 && !matrix.scheme.zero_points &&
         std::ranges::any_of(matrix.read_band(0).scales, [](double scale) { return scale < 0; });
}

MatrixSource with_positive_scales(MatrixSource matrix, bool add_zero_points) {
  if (!matrix.scheme.is_quantized()) return matrix;
  MatrixSource result = matrix;
  result.scheme.zero_points |= add_zero_points;
  result.origin.reset();
  result.read = [matrix = std::move(matrix), scheme = result.scheme](int64_t first, int64_t count) {
    QuantizedRows band = matrix.read(first, count);
    band.scheme = scheme;
    if (scheme.zero_points) band.zero_points.resize(band.scales.size());
    for (int64_t i = 0; i < std::ssize(band.scales); ++i) {
      if (band.scales[i] < 0) mirror_group(band, i / band.groups, i % band.groups, matrix);
    }
    return band;
  };
  return result;
}

}  // namespace moeq

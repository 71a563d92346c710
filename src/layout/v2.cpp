#include "layout/v2.hpp"

#include "core/tensor.hpp"
#include "layout/v1.hpp"

namespace moeq::v2 {

MatrixLayout lay_out(const Scheme& scheme, int64_t rows, int64_t columns, bool gated) {
  MatrixLayout matrix = v1::lay_out(scheme, rows, columns, gated);
  if (scheme.weights != WeightType::Fp4 && !scheme.narrow_scales) return matrix;
  if (scheme.weights == WeightType::Fp4) matrix.nibbles = NibbleEncoding::Plain;
  matrix.stored_scale_type = scheme.scale_type;
  const int scales = matrix.groups_per_tile * kTileRows;
  matrix.zero_points_offset =
      matrix.scales_offset + (scales * static_cast<int>(dtype_bytes(scheme.scale_type)));
  matrix.tile_bytes = matrix.zero_points_offset + (scheme.zero_points ? scales : 0);
  if (scheme.has_tensor_scale()) {
    matrix.tensor_scales_offset = matrix.tile_bytes;
    matrix.tile_bytes += 2 * sizeof(double);
  }
  const int64_t shift = matrix.tile_offset(matrix.row_tiles, 0) - matrix.input_scale_offset;
  matrix.input_scale_offset += shift;
  matrix.input_order_offset += shift;
  matrix.end += shift;
  return matrix;
}

}  // namespace moeq::v2

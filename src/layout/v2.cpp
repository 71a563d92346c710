#include "layout/v2.hpp"

#include "layout/v1.hpp"

namespace moeq::v2 {

MatrixLayout lay_out(const Scheme& scheme, int64_t rows, int64_t columns, bool gated) {
  MatrixLayout matrix = v1::lay_out(scheme, rows, columns, gated);
  if (scheme.weights != WeightType::Fp4) return matrix;
  matrix.nibbles = NibbleEncoding::Plain;
  matrix.stored_scale_type = scheme.scale_type;
  matrix.zero_points_offset = matrix.scales_offset + (matrix.groups_per_tile * kTileRows);
  matrix.tile_bytes = matrix.zero_points_offset;
  if (scheme.has_tensor_scale()) {
    matrix.tensor_scales_offset = matrix.tile_bytes;
    matrix.tile_bytes += 2 * sizeof(double);
  }
  matrix.end = matrix.row_tiles * matrix.column_tiles * matrix.tile_bytes;
  matrix.input_scale_offset = matrix.input_order_offset = matrix.end;
  return matrix;
}

}  // namespace moeq::v2

#include "layout/v2.hpp"

#include "core/tensor.hpp"
#include "layout/v1.hpp"

namespace moeq::v2 {

bool has_new_tiles(const Scheme& scheme) {
  return scheme.weights == WeightType::Fp4 || scheme.narrow_scales || scheme.has_two_levels();
}

MatrixLayout lay_out(const Scheme& scheme, int64_t rows, int64_t columns, bool gated) {
  MatrixLayout matrix = v1::lay_out(scheme, rows, columns, gated);
  if (!has_new_tiles(scheme)) return matrix;
  if (scheme.weights == WeightType::Fp4) matrix.nibbles = NibbleEncoding::Plain;
  matrix.stored_scale_type = scheme.scale_type;
  const int scales = matrix.groups_per_tile * kTileRows;
  const auto scale_bits =
      static_cast<int>(scheme.has_two_levels() ? 4 : 8 * dtype_bytes(scheme.scale_type));
  matrix.zero_points_offset = matrix.scales_offset + (scales * scale_bits / 8);
  matrix.tile_bytes = matrix.zero_points_offset + (scheme.zero_points ? scales : 0);
  if (scheme.has_tensor_scale()) {
    matrix.tensor_scales_offset = matrix.tile_bytes;
    matrix.tile_bytes += 2 * sizeof(double);
  }
  const int64_t shift = matrix.row_scales_offset(scheme.has_two_levels() ? matrix.row_tiles : 0) -
                        matrix.input_scale_offset;
  matrix.input_scale_offset += shift;
  matrix.input_order_offset += shift;
  matrix.end += shift;
  return matrix;
}

}  // namespace moeq::v2

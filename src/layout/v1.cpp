#include "layout/v1.hpp"

#include "core/error.hpp"
#include "core/tensor.hpp"

namespace moeq::v1 {
namespace {

NibbleEncoding nibbles_of(const Scheme& scheme) {
  const bool is_zigzag = scheme.weights == WeightType::Int4 &&
                         scheme.activations == ActivationType::Fp8 &&
                         scheme.group_size % kTileColumns == 0 && !scheme.zero_points;
  return is_zigzag ? NibbleEncoding::Zigzag : NibbleEncoding::PlusEight;
}

}  // namespace

MatrixLayout lay_out(const Scheme& scheme, int64_t rows, int64_t columns, bool gated) {
  if (rows < 1 || rows > kMaxRows || columns < 1 || columns > kMaxColumns) {
    fail("found a matrix of ", shape_text({rows, columns}), ", expected [1, 1] to ",
         shape_text({kMaxRows, kMaxColumns}));
  }
  scheme.require_runnable(columns);
  MatrixLayout matrix{.scheme = scheme,
                      .rows = rows,
                      .columns = columns,
                      .gated = gated,
                      .nibbles = nibbles_of(scheme)};
  matrix.row_tiles = ceil_div(rows, matrix.outputs_per_tile());
  matrix.column_tiles = ceil_div(columns, kTileColumns);

  if (scheme.is_quantized()) {
    matrix.groups_per_tile =
        scheme.group_size % kTileColumns == 0 ? 1 : kTileColumns / scheme.group_size;
  }
  matrix.stored_scale_type =
      scheme.scale_type == DType::BFloat16 ? DType::BFloat16 : DType::Float32;
  const int scales = matrix.groups_per_tile * kTileRows;
  matrix.scales_offset = tile_code_bytes(scheme.weight_bits());
  matrix.zero_points_offset =
      matrix.scales_offset + (scales * static_cast<int>(dtype_bytes(matrix.stored_scale_type)));
  matrix.tile_bytes = matrix.zero_points_offset + (scheme.zero_points ? scales : 0);

  matrix.input_scale_offset = matrix.row_tiles * matrix.column_tiles * matrix.tile_bytes;
  matrix.input_order_offset =
      matrix.input_scale_offset + (scheme.scaling == ActivationScaling::Static ? 16 : 0);
  matrix.end = matrix.input_order_offset + (scheme.reordered ? 4 * columns : 0);
  return matrix;
}

}  // namespace moeq::v1

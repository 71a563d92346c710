#pragma once

#include "layout/layout.hpp"

namespace moeq {

// Which rows of the tiles a matrix has: all, or if gated the upper or the lower half.
struct TileRows {
  const MatrixLayout& layout;
  int first_tile_row;

  [[nodiscard]] constexpr int tile_row(int64_t row) const {
    return first_tile_row + static_cast<int>(row % layout.outputs_per_tile());
  }
  [[nodiscard]] constexpr int64_t tile_offset(int64_t row, int64_t column_tile) const {
    return layout.tile_offset(row / layout.outputs_per_tile(), column_tile);
  }
  [[nodiscard]] constexpr int64_t row_scale_offset(int64_t row) const {
    return layout.row_scales_offset(row / layout.outputs_per_tile()) +
           (int64_t{2} * scale_index(tile_row(row), 0));
  }
  // The row's group that a tile's group is, or lies in.
  [[nodiscard]] constexpr int64_t group(int64_t column_tile, int group_in_tile) const {
    const int64_t column =
        (column_tile * kTileColumns) + (group_in_tile * kTileColumns / layout.groups_per_tile);
    return column / layout.scheme.group_length(layout.columns);
  }
};

// `index` counts the matrices of a BlockSource.
inline TileRows tile_rows_of(const BlockLayout& layout, std::size_t index) {
  if (layout.is_dense()) return {layout.last(), 0};
  const auto projection = static_cast<Projection>(index);
  return {layout.matrix_of(projection), projection == kUp && layout.is_fused() ? kTilePairs : 0};
}

}  // namespace moeq

#pragma once

#include "core/integer.hpp"
#include "cuda/common/operand.hpp"
#include "layout/layout.hpp"

namespace moeq::cuda {

inline constexpr int kWarpColumns = 256;  // What one warp of a direct kernel rotates by itself.

// The start of a direct kernel's shared memory:
//
//   | the family's own | the expert | each warp's maximum | the row's scale | its groups' scales |
//   | row | the row as it is stored, which a reordered one needs |
struct RowRoom {
  static constexpr int kFound = 16;
  static constexpr int kMaxima = 32;
  static constexpr int kRowScale = kMaxima + 64;
  static constexpr int kGroupScales = kRowScale + 16;

  static RowRoom of(const MatrixLayout& matrix, Operand operand, bool has_raw) {
    const int64_t planes = matrix.column_tiles * planes_per_tile(operand);
    const int64_t row = round_up(kGroupScales + (4 * matrix.column_tiles), 128);
    const int64_t raw = row + ((planes + 1) * kPlaneRowBytes);
    const int64_t raw_bytes = has_raw ? 2 * kTileColumns * matrix.column_tiles : 0;
    return {static_cast<int>(row), static_cast<int>(raw), static_cast<int>(raw + raw_bytes)};
  }

  int row_offset = 0;
  int raw_offset = 0;
  int end = 0;
};

}  // namespace moeq::cuda

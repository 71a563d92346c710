// Parts of matrices, several as one, and any as floats. Nothing is read until someone asks.
#pragma once

#include "quant/quantized_matrix.hpp"

namespace moeq {

// Consecutive rows or columns.
struct IndexRange {
  [[nodiscard]] std::vector<int64_t> indices() const;

  int64_t first = 0;
  int64_t count = 0;
};

MatrixSource select_rows(MatrixSource matrix, std::vector<int64_t> rows);

// Each run of `group_size` of these columns must lie within one group of the matrix, and all within
// one if it is 0. The result is not reordered.
MatrixSource select_columns(MatrixSource matrix, std::vector<int64_t> columns, int group_size);

// A cut through a group makes the groups smaller. Refuses a cut that no kernel could run.
MatrixSource select_columns(MatrixSource matrix, IndexRange columns);

// The weights in bf16 and without their rotation, if they are quantized.
MatrixSource as_floats(MatrixSource matrix);

// Whether they have one scheme, and take their input alike.
bool can_stack(const MatrixSource& first, const MatrixSource& second);

// One below the other.
MatrixSource stack(std::vector<MatrixSource> matrices);

}  // namespace moeq

#include "cuda/common/workspace.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "cuda/common/estimates.hpp"

namespace moeq::cuda {

Workspace::Workspace(const LayerLayout& layout, int64_t choices, DType dtype,
                     OperandOf operand_of) {
  if (choices > kMaxChoices) {
    fail("found ", choices, " choices (tokens times top k), expected at most ", kMaxChoices);
  }
  rows = static_cast<int>(
      round_up(choices + ((kRowAlignment - 1) * std::min<int64_t>(choices, layout.experts())),
               kRowAlignment));
  hidden_pitch = static_cast<int>(round_up(layout.intermediate(), kTileRows));
  output_pitch = static_cast<int>(round_up(layout.outputs(), kTileRows));

  int64_t plane_count = 0;
  int64_t scales_per_row = 1;
  bool has_lone_up = false;
  for (const BlockLayout& kind : layout.kinds()) {
    has_lone_up = has_lone_up || !kind.matrices.front().ends_in_function;
    for (const MatrixLayout& matrix : kind.matrices) {
      plane_count =
          std::max(plane_count, matrix.column_tiles * planes_per_tile(operand_of(matrix)));
      if (matrix.scheme.scaling == ActivationScaling::PerGroup) {
        scales_per_row = std::max(scales_per_row, matrix.column_tiles);
      }
    }
  }

  const auto take = [&](int64_t size) {
    const int64_t offset = bytes;
    bytes += round_up(size, kWorkspaceAlignment);
    return offset;
  };
  scales = take(4 * scales_per_row * rows);
  planes_bytes = plane_count * rows * kPlaneRowBytes;
  planes = take(planes_bytes);
  if (layout.is_dense()) return;
  tile_counts = take(2 * sizeof(int));
  claimed_items = take(4 * std::ssize(kProjections) * std::ssize(layout.kinds()));
  const int64_t list_bytes =
      max_token_tiles(choices, layout.experts(), kTileGranule) * int64_t{sizeof(TokenTile)};
  tiles = take(list_bytes);
  if (layout.is_mixed()) rare_tiles = take(list_bytes);
  row_of_choice = take(4 * choices);
  output_factors = take(int64_t{4} * rows);

  direct_hidden = take(2 * std::min(choices, kMaxDirectChoices) * hidden_pitch);

  const int64_t after_planes = bytes;
  hidden[0] = take(int64_t{2} * rows * hidden_pitch);
  if (has_lone_up) hidden[1] = take(int64_t{2} * rows * hidden_pitch);
  // With one kind of expert, nothing needs the hidden rows once down starts.
  const int64_t after_hidden = bytes;
  if (!layout.is_mixed()) bytes = after_planes;
  output = take(int64_t{dtype == DType::Float32 ? 4 : 2} * rows * output_pitch);
  bytes = std::max(bytes, after_hidden);
}

}  // namespace moeq::cuda

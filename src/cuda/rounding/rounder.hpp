// Quantizing while loading, on the GPU that the weights go to.
#pragma once

#include <algorithm>

#include "cuda/runtime/device.hpp"
#include "cuda/runtime/upload.hpp"
#include "layout/pack.hpp"

namespace moeq::cuda {

// Whether all of the block's matrices are floats that are rounded as they are read, and the GPU
// has shared memory for a row of each, with its scales.
inline bool can_round(const BlockSource& source, const Gpu& gpu) {
  return !source.empty() && std::ranges::all_of(source, [&](const MatrixSource& matrix) {
    const int group_size = matrix.scheme.group_size;
    const int64_t row_bytes = (4 * matrix.columns) + (8 * matrix.scheme.groups(matrix.columns));
    return row_bytes + kReservedSharedBytes <= gpu.shared_bytes && matrix.origin &&
           !matrix.scheme.has_own_input() && (group_size == 0 || group_size == kTileColumns);
  });
}

struct BlockToRound {
  BlockSource source;
  std::byte* target = nullptr;
};

// Gives the bytes of pack_block, and its errors. All threads read. Done when it returns.
void round_blocks(const std::vector<BlockToRound>& blocks, Upload& upload);

}  // namespace moeq::cuda

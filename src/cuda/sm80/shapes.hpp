// Which kernels exist, and their shared memory. Plain C++, shared by them and by the planner.
#pragma once

#include <array>

#include "cuda/common/codec.hpp"
#include "cuda/common/row_room.hpp"

namespace moeq::cuda::sm80 {

// Before Ada there are no FP8 tensor cores, and fp16 holds every FP8 value exactly.
inline Operand operand_for(const MatrixLayout& matrix) {
  const Operand operand = operand_of(codec_of(matrix));
  return operand == Operand::Fp8 ? Operand::Half : operand;
}

// Whether each product of 16 inputs is scaled by itself. Such rare types have only a narrow GEMM.
inline bool has_shortest_steps(const MatrixLayout& matrix) {
  return !is_common(codec_of(matrix)) && matrix.groups_per_tile > 1;
}

// A GEMM is compiled twice. Two warps share a row tile, and the number of warps is free.
struct Width {
  int max_tokens;
  int granule;        // Tokens that are multiplied, or left out, together.
  int max_row_tiles;  // Of a CTA.
  int warps_per_sm;   // That its registers allow.
};

#ifndef MOEQ_WIDE
#define MOEQ_WIDE 96
#endif
inline constexpr Width kNarrow{32, 8, 2, 12};
inline constexpr Width kWide{MOEQ_WIDE, 16, 4, 8};
inline constexpr int kThreadsPerRowTile = 64;

constexpr const Width& width_for(int tile_tokens) {
  return tile_tokens <= kNarrow.max_tokens ? kNarrow : kWide;
}

// The instruction that waits for copies has their number in it.
inline constexpr std::array kStageCounts = {2, 3, 4, 6};

// A stage holds 128 inputs of an item:
//
//   | the item | its block's offset | the tokens' scales | tokens, each with its planes | tiles |
struct StageLayout {
  static constexpr int kBlock = 16;
  static constexpr int kScales = 32;

  static constexpr int tokens_offset(const Width& width) {
    return static_cast<int>(round_up(kScales + (4 * width.max_tokens), kPlaneRowBytes));
  }

  // With no stages, if two would take more than `room`.
  static StageLayout of(const MatrixLayout& matrix, int tile_tokens, int row_tiles, int room) {
    StageLayout layout;
    layout.tiles_offset = tokens_offset(width_for(tile_tokens)) +
                          (tile_tokens * planes_per_tile(operand_for(matrix)) * kPlaneRowBytes);
    layout.stage_bytes = static_cast<int>(
        round_up(layout.tiles_offset + (row_tiles * matrix.tile_bytes), kPlaneRowBytes));
    for (const int count : kStageCounts) {
      if (count * layout.stage_bytes <= room) layout.stages = count;
    }
    layout.total_bytes = layout.stages * layout.stage_bytes;
    return layout;
  }

  int tiles_offset = 0;
  int stage_bytes = 0;
  int stages = 0;
  int total_bytes = 0;
};

// A CTA of the direct kernel has one row tile of one choice: | RowRoom | a tile in each stage |
inline constexpr int kDirectThreads = 128;

constexpr int direct_stages(int weight_bits) { return 1 + (32 / weight_bits); }

inline int direct_shared_bytes(const MatrixLayout& matrix) {
  return RowRoom::of(matrix, operand_for(matrix)).end +
         (direct_stages(matrix.scheme.weight_bits()) * matrix.tile_bytes);
}

}  // namespace moeq::cuda::sm80

// Which kernels exist, and their shared memory. Plain C++, shared by them and by the planner.
#pragma once

#include <algorithm>

#include "cuda/common/codec.hpp"
#include "cuda/common/row_room.hpp"

namespace moeq::cuda::sm80 {

// fp16 holds every FP8 value exactly. Ada's FP8 products are not used, since a Hopper only emulates
// them, and so could not test them.
inline Operand operand_for(const MatrixLayout& matrix) {
  const Operand operand = operand_of(codec_of(matrix));
  return operand == Operand::Fp8 ? Operand::Half : operand;
}

// The inputs of a product whose sums are scaled by themselves. Rare types with short groups take
// the shortest step, and have neither a wide GEMM nor a direct kernel.
inline constexpr int kShortestStep = 16;

inline int step_of(const MatrixLayout& matrix) {
  const Codec codec = codec_of(matrix);
  if (is_common(codec)) return kTileColumns / sums_per_tile(codec);
  return matrix.groups_per_tile > 1 ? kShortestStep : kTileColumns;
}

// The GEMM is compiled in three widths. Two warps share a row tile, and the number of row tiles is
// free.
enum class Width : std::uint8_t { Narrow, Middle, Wide };

inline constexpr int kThreadsPerRowTile = 64;
inline constexpr int kMaxTokens = 96;

// What the registers allow. Shorter steps take more of them, for their scales.
struct Limits {
  int tokens = 0;     // None if there is no such kernel.
  int row_tiles = 0;  // Of a CTA.
  int warps = 0;      // Of an SM.
};

constexpr Limits limits_of(Width width, int step) {
  const bool is_whole = step == kTileColumns;
  if (width == Width::Narrow) return {16, 2, is_whole ? 16 : 12};
  if (step == kShortestStep) return width == Width::Middle ? Limits{32, 2, 8} : Limits{};
  if (width == Width::Middle) return is_whole ? Limits{32, 2, 12} : Limits{};
  return {is_whole ? kMaxTokens : 80, 4, 8};
}

constexpr Width width_for(int tile_tokens, int step) {
  for (const Width width : {Width::Narrow, Width::Middle}) {
    if (tile_tokens <= limits_of(width, step).tokens) return width;
  }
  return Width::Wide;
}

inline constexpr int kMaxStages = 8;

// Shared memory of one CTA is the tokens' scales, and then the stages. Each holds 128 inputs:
//
//   | tokens, each with its planes | their scales for these inputs, if they have such | tiles |
struct StageLayout {
  static constexpr int kScalesBytes = 512;
  static_assert(4 * kMaxTokens <= kScalesBytes);

  // With as many stages as `room` has, or as the matrix needs.
  static StageLayout of(const MatrixLayout& matrix, int tile_tokens, int row_tiles, int room) {
    StageLayout layout;
    layout.group_scales_offset =
        tile_tokens * planes_per_tile(operand_for(matrix)) * kPlaneRowBytes;
    layout.tiles_offset = layout.group_scales_offset;
    if (codec_of(matrix) == Codec::Fp8Block)
      layout.tiles_offset += static_cast<int>(round_up(4 * tile_tokens, kPlaneRowBytes));
    layout.stage_bytes = static_cast<int>(
        round_up(layout.tiles_offset + (row_tiles * matrix.tile_bytes), kPlaneRowBytes));
    layout.stages = std::min({kMaxStages, static_cast<int>(matrix.column_tiles) + 1,
                              (room - kScalesBytes) / layout.stage_bytes});
    layout.total_bytes = kScalesBytes + (layout.stages * layout.stage_bytes);
    return layout;
  }

  int group_scales_offset = 0;
  int tiles_offset = 0;
  int stage_bytes = 0;
  int stages = 0;
  int total_bytes = 0;
};

// A CTA of the direct kernel has an even share of one choice's row tiles. It shares them
// out among its teams, each of which has a ring of stages with a few tiles:
//
//   | RowRoom | the first team's stages | the second's | ...
inline constexpr int kTeamThreads = 128;
inline constexpr int kMaxTeams = 4;

// With more than one tile in a turn, a warp has work while it waits for a product.
constexpr int direct_tiles_per_stage(Codec codec) { return weight_bits(codec) == 16 ? 1 : 2; }

// These also have a kernel for plain products. It has less code to fetch, and so few registers that
// two CTAs fit on an SM.
constexpr bool has_plain_direct(Codec codec) {
  return codec == Codec::Int4Fp8 || codec == Codec::Int4Int8 || codec == Codec::TwoLevel ||
         codec == Codec::Int4Half;
}

struct DirectLayout {
  static constexpr int kStagesWanted = 3;

  static DirectLayout of(const MatrixLayout& matrix, int choices, int most_ctas, int bytes) {
    DirectLayout layout{RowRoom::of(matrix, operand_for(matrix), true)};
    const int64_t share = ceil_div(matrix.row_tiles, std::max(most_ctas / choices, 1));
    layout.ctas_per_choice = static_cast<int>(ceil_div(matrix.row_tiles, share));
    layout.ctas = choices * layout.ctas_per_choice;
    layout.stage_bytes = direct_tiles_per_stage(codec_of(matrix)) * matrix.tile_bytes;
    const int stages = (bytes - layout.room.end) / layout.stage_bytes;
    const int most_teams = std::clamp(stages / kStagesWanted, 1, kMaxTeams);
    layout.teams = static_cast<int>(ceil_div(share, ceil_div(share, most_teams)));
    layout.stages = std::min(kMaxStages, stages / layout.teams);
    layout.total_bytes = bytes;
    return layout;
  }

  RowRoom room;
  int ctas = 0;  // With spare ones, which have no choice.
  int ctas_per_choice = 0;
  int teams = 0;
  int stage_bytes = 0;
  int stages = 0;  // Of each team.
  int total_bytes = 0;
};

}  // namespace moeq::cuda::sm80

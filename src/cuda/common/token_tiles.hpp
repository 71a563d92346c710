// What the sort leaves in the workspace for the other kernels.
//
// Choices are sorted by expert into "rows", and each expert's rows start at a multiple of 8. They
// are cut into token tiles of nearly equal size. Up to kMaxRunTiles tiles of one expert form a run,
// whose GEMM work is handed out token tile first, so that CTAs running side by side read the same
// weights and memory delivers them once.
#pragma once

#include <cstdint>

#include "layout/layout.hpp"

namespace moeq::cuda {

inline constexpr int kRowAlignment = 8;
inline constexpr int kMaxRunTiles = 16;

// Tiles are cut at multiples of this, the step between the widths that GEMMs are compiled for.
inline constexpr int kTileGranule = 16;

// One load tells a GEMM all of it, so the sort looks the expert's address up.
struct alignas(16) TokenTile {
  int64_t block_offset;
  int run_first_row;
  std::uint32_t run_rows : 12;
  std::uint32_t run_tiles : 5;
  std::uint32_t index_in_run : 4;
  std::uint32_t kind : 11;
};
inline constexpr int kMaxTileTokens = 240;
static_assert(sizeof(TokenTile) == 16 && (kMaxRunTiles + 1) * kMaxTileTokens < 1 << 12 &&
              kMaxRunTiles <= 1 << 4 && kMaxExperts <= 1 << 11);

// A dense layer has no sort, and only the last three members: row i is token i.
struct Routing {
  int* row_of_choice;  // -1 for a skipped choice.

  int* tile_count;
  TokenTile* tiles;
  int tile_tokens;
  int dense_rows;
  int dense_tiles;
};

// The input of a GEMM: planes of [rows][128 bytes], already swizzled (16-byte chunk i of row r is
// at i ^ (r % 8)), so that a token tile reaches shared memory in one plain copy.
struct Activations {
  std::byte* planes;
  float* scales;  // [rows], or [column tiles][rows] if there is one per group.
  int rows;
  bool stays_in_cache;
};

}  // namespace moeq::cuda

// What the sort leaves in the workspace for the other kernels.
//
// Slots are sorted by expert into "rows", and each expert's rows start at a multiple of 8. They are
// cut into token tiles of nearly equal size. Up to kMaxRunTiles tiles of one expert form a run,
// whose GEMM work is handed out token tile first, so that blocks running side by side read the same
// weights and memory delivers them once.
#pragma once

#include <cstdint>

#include "layout/layout.hpp"

namespace moeq::cuda {

inline constexpr int kRowAlignment = 8;
inline constexpr int kMaxRunTiles = 16;

// Tiles are cut at multiples of this, the step between the widths that wgmma is compiled for.
inline constexpr int kTileGranule = 16;

struct alignas(16) TokenTile {
  std::int16_t expert;
  std::int16_t kind;
  std::int16_t index_in_run;
  std::int16_t run_tiles;
  int run_first_row;
  int run_rows;
};

// A dense layer has no sort, and only the last three members: row i is token i.
struct Routing {
  int* row_of_slot;  // -1 for a skipped slot.

  int* tile_count;
  TokenTile* tiles;
  int tile_tokens;
  int dense_rows;
  int dense_tiles;
};

// A layer's blocks in device memory.
struct DeviceBlocks {
  const std::byte* base;
  const ExpertEntry* table;  // Null unless the layer is mixed.
  int64_t stride;
  int experts;

  [[nodiscard]] constexpr const std::byte* block(int expert) const {
    return base + (table != nullptr ? table[expert].offset : expert * stride);
  }
  [[nodiscard]] constexpr int kind(int expert) const {
    return table != nullptr ? static_cast<int>(table[expert].kind) : 0;
  }
};

// The input of a GEMM: planes of [rows][128 bytes], already swizzled (16-byte chunk i of row r is
// at i ^ (r % 8)), so that a token tile reaches shared memory in one plain bulk copy.
struct Activations {
  std::byte* planes;
  float* scales;  // [rows], or [column tiles][rows] if there is one per group.
  int rows;
  bool stays_in_cache;
};

}  // namespace moeq::cuda

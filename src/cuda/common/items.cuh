// A GEMM's units of work. An item is one token tile times a few row tiles.
#pragma once

#include "cuda/common/ptx.cuh"
#include "cuda/common/token_tiles.hpp"

namespace moeq::cuda {

// An item, as the threads that copy it tell those that multiply it. No rows means that the CTA is
// done.
struct Work {
  static __device__ __forceinline__ Work load(uint32_t address) {
    const uint4 words = load_shared_16(address);
    return {static_cast<int>(words.x), static_cast<int>(words.y), static_cast<int>(words.z)};
  }

  __device__ __forceinline__ void store(uint32_t address) const {
    store_shared_16(address, make_uint4(first_row, rows, first_row_tile, 0));
  }

  int first_row;
  int rows;
  int first_row_tile;
};

__device__ __forceinline__ TokenTile token_tile(const Routing& routing, uint32_t index) {
  TokenTile tile{};
  if (routing.tiles == nullptr) {
    const int most_rows = kMaxRunTiles * routing.tile_tokens;
    const auto index_in_run = static_cast<int>(index % kMaxRunTiles);
    tile.index_in_run = index_in_run;
    tile.run_first_row = static_cast<int>(index / kMaxRunTiles) * most_rows;
    tile.run_rows = min(most_rows, routing.dense_rows - tile.run_first_row);
    tile.run_tiles =
        min(kMaxRunTiles, routing.dense_tiles - static_cast<int>(index) + index_in_run);
    return tile;
  }
  // Past the L1 cache, which may still hold the previous call's list.
  const int4 words = __ldcg(reinterpret_cast<const int4*>(routing.tiles + index));
  memcpy(&tile, &words, sizeof(tile));
  return tile;
}

__device__ __forceinline__ uint32_t count_tiles(const Routing& routing) {
  return routing.tiles == nullptr ? routing.dense_tiles : __ldcg(routing.tile_count);
}

// `index` counts the items of the tile.
__device__ __forceinline__ Work work_of(const TokenTile& tile, uint32_t index,
                                        uint32_t items_per_tile, int row_tiles) {
  const int run_rows = tile.run_rows;
  if (tile.run_tiles == 1) {
    return {tile.run_first_row, run_rows, static_cast<int>(index) * row_tiles};
  }
  const uint32_t run_tiles = tile.run_tiles;
  const uint32_t item_in_run = (tile.index_in_run * items_per_tile) + index;
  const uint32_t token_tile = item_in_run % run_tiles;
  const uint32_t granules = (run_rows + kTileGranule - 1) / kTileGranule;
  const auto begin = static_cast<int>(token_tile * granules / run_tiles * kTileGranule);
  const auto end = static_cast<int>((token_tile + 1) * granules / run_tiles * kTileGranule);
  return {tile.run_first_row + begin, min(end, run_rows) - begin,
          static_cast<int>(item_in_run / run_tiles) * row_tiles};
}

}  // namespace moeq::cuda

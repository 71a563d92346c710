// The ring of shared-memory stages, and the two warps that fill it.
//
// A block works through items: one token tile times a few row tiles. Each stage holds 128 inputs of
// an item. One warp copies weights and one copies tokens, so that the weights can be on their way
// while the kernel that makes the tokens still runs.
#pragma once

#include "cuda/kernels.hpp"
#include "cuda/ptx.cuh"

namespace moeq::cuda {

// The start of the block's shared memory, which is the first stage.
__device__ __forceinline__ uint32_t first_stage() {
  extern __shared__ __align__(StageLayout::kSwizzleAlignment) std::byte shared[];
  return shared_address(shared);
}

struct Ring {
  // It runs downwards. Less than a stage lies below the first one, so the sign tells when to wrap
  // and no register has to hold a bound.
  __device__ __forceinline__ void advance(const StageLayout& layout) {
    stage -= layout.stage_bytes;
    if (static_cast<int>(stage) < 0) {
      stage += layout.staging_offset;
      parity ^= 1;
    }
  }

  [[nodiscard]] __device__ uint32_t full() const { return stage + StageLayout::kFull; }
  [[nodiscard]] __device__ uint32_t empty() const { return stage + StageLayout::kEmpty; }
  __device__ void wait_full() const { barrier_wait(full(), parity); }
  __device__ void wait_empty() const { barrier_wait(empty(), parity ^ 1); }

  uint32_t stage;
  uint32_t parity = 0;
};

// Every stage says which item it belongs to. No rows means that the block is done.
struct Work {
  static __device__ __forceinline__ Work of_stage(uint32_t stage) {
    const uint4 words = load_shared_16(stage + StageLayout::kWork);
    // The shuffles tell the compiler that a warp agrees, so that it can use uniform registers.
    const auto agreed = [](uint32_t word) {
      return __shfl_sync(kAllLanes, static_cast<int>(word), 0);
    };
    return {agreed(words.x), agreed(words.y), agreed(words.z)};
  }

  __device__ __forceinline__ void publish(uint32_t stage) const {
    store_shared_16(stage + StageLayout::kWork, make_uint4(first_row, rows, first_row_tile, 0));
  }

  int first_row;
  int rows;
  int first_row_tile;
};

// Calls body(work, tile) for each of this block's items.
template <int kRowTiles, class Body>
__device__ __forceinline__ void for_each_item(const GemmArgs& args, const Body& body) {
  const auto load_tile = [&](uint32_t index) {
    // Past the L1 cache, which may still hold the previous call's list.
    const int4 words = __ldcg(reinterpret_cast<const int4*>(args.routing.tiles + index));
    TokenTile tile{};
    memcpy(&tile, &words, sizeof(tile));
    return tile;
  };
  const uint32_t items_per_tile = (args.row_tiles + kRowTiles - 1) / kRowTiles;

  // The grid never reaches past the list's capacity, so this need not wait for the count.
  TokenTile next = load_tile(blockIdx.x / items_per_tile);
  const uint32_t items = __ldcg(args.routing.tile_count) * items_per_tile;
  for (uint32_t item = blockIdx.x; item < items; item += gridDim.x) {
    const TokenTile tile = next;
    if (item + gridDim.x < items) next = load_tile((item + gridDim.x) / items_per_tile);
    if (tile.kind != args.kind) continue;

    const uint32_t run_tiles = tile.run_tiles;
    const uint32_t item_in_run = (tile.index_in_run * items_per_tile) + (item % items_per_tile);
    const uint32_t token_tile = item_in_run % run_tiles;
    const uint32_t granules = (tile.run_rows + kTileGranule - 1) / kTileGranule;
    const auto begin = static_cast<int>(token_tile * granules / run_tiles * kTileGranule);
    const auto end = static_cast<int>((token_tile + 1) * granules / run_tiles * kTileGranule);
    body(Work{tile.run_first_row + begin, min(end, tile.run_rows) - begin,
              static_cast<int>(item_in_run / run_tiles) * kRowTiles},
         tile);
  }
}

template <int kRowTiles, int kWeightsOffset>
__device__ __forceinline__ void copy_weights(const GemmArgs& args, Ring ring) {
  const int row_tile_bytes = args.column_tiles * args.tile_bytes;
  for_each_item<kRowTiles>(args, [&](const Work& work, const TokenTile& tile) {
    const int row_tiles = min(kRowTiles, args.row_tiles - work.first_row_tile);
    const std::byte* source = args.blocks.block(tile.expert) + args.matrix_offset +
                              (int64_t{work.first_row_tile} * row_tile_bytes);
    const std::uint64_t policy = cache_policy(tile.run_tiles == 1);
#pragma unroll 1
    for (int column_tile = 0; column_tile < args.column_tiles; ++column_tile) {
      ring.wait_empty();
      work.publish(ring.stage);
      barrier_arrive_expecting(ring.full(), row_tiles * args.tile_bytes);
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) {
        if (i >= row_tiles) break;
        bulk_copy(ring.stage + kWeightsOffset + (i * args.tile_bytes),
                  source + (i * row_tile_bytes), args.tile_bytes, ring.full(), policy);
      }
      source += args.tile_bytes;
      ring.advance(args.stage);
    }
  });
  ring.wait_empty();
  Work{}.publish(ring.stage);
  barrier_arrive(ring.full());
}

// Only the rows that exist are copied. The rest of the stage keeps whatever it held, which does no
// harm: a token's sums depend on no other token, and only real rows are stored.
template <int kRowTiles, int kPlanes, bool kScalesPerStage>
__device__ __forceinline__ void copy_tokens(const GemmArgs& args, Ring ring) {
  const int64_t plane_stride = int64_t{args.input.rows} * kPlaneRowBytes;
  for_each_item<kRowTiles>(args, [&](const Work& work, const TokenTile& /*tile*/) {
    const std::byte* source = args.input.planes + (int64_t{work.first_row} * kPlaneRowBytes);
    const float* scales = args.input.scales + work.first_row;
    const uint32_t plane_bytes = work.rows * kPlaneRowBytes;
    const uint32_t scale_bytes = (work.rows + 3) / 4 * 16;
    wait_for_previous_kernel();
#pragma unroll 1
    for (int left = args.column_tiles; left > 0; --left) {
      const bool with_scales = kScalesPerStage || left == 1;
      ring.wait_empty();
      barrier_arrive_expecting(ring.full(),
                               (kPlanes * plane_bytes) + (with_scales ? scale_bytes : 0));
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane, source += plane_stride) {
        bulk_copy(ring.stage + args.stage.tokens_offset + (plane * args.stage.plane_bytes), source,
                  plane_bytes, ring.full());
      }
      if (with_scales) {
        bulk_copy(ring.stage + StageLayout::kTokenScales, scales, scale_bytes, ring.full());
      }
      if constexpr (kScalesPerStage) scales += args.input.rows;
      ring.advance(args.stage);
    }
  });
  // Even without work: the next kernel takes this one's end to mean that all earlier ones ended.
  wait_for_previous_kernel();
  ring.wait_empty();
  barrier_arrive(ring.full());
}

}  // namespace moeq::cuda

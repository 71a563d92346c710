// The ring of shared-memory stages, and the two threads that fill it.
//
// A CTA works through items. Each stage holds 128 inputs of
// an item. One thread picks the items and copies weights. Another follows it and copies tokens, so
// that the weights can be on their way while the kernel that makes the tokens still runs.
//
// Tokens come sorted, from the workspace. Gathering them from x here slows the GEMM on an H200 by
// as much as the sort gains, or more. Two column tiles to a stage do not pay there either. Nor does
// running down and the combine in slabs of outputs that fit the L2 cache: each slab reads all of
// down's input again, and leaves the SMs idle at both its ends.
#pragma once

#include <bit>

#include "cuda/common/choices.cuh"
#include "cuda/common/items.cuh"
#include "cuda/sm90/kernels.hpp"
#include "cuda/sm90/ptx.cuh"

namespace moeq::cuda::sm90 {

struct Ring {
  __device__ explicit Ring(const StageLayout& layout)
      : stage(shared_start() + layout.tokens_offset) {}

  // Shared memory starts at 1024 at most, and tokens take more, so no stage lies past ring_bytes.
  __device__ __forceinline__ void advance(const StageLayout& layout) {
    stage += layout.stage_bytes;
    if (stage > static_cast<uint32_t>(layout.ring_bytes)) {
      stage -= layout.ring_bytes;
      parity ^= 1;
    }
  }

  // An item's first stage says what it is.
  [[nodiscard]] __device__ uint32_t work() const { return stage - StageLayout::kWork; }
  [[nodiscard]] __device__ uint32_t full() const { return stage - StageLayout::kFull; }
  [[nodiscard]] __device__ uint32_t empty() const { return stage - StageLayout::kEmpty; }
  [[nodiscard]] __device__ uint32_t announced() const { return stage - StageLayout::kAnnounced; }
  __device__ void wait_full() const { barrier_wait(full(), parity); }
  // The fence orders the next copy, which is asynchronous, after the reads that released the stage.
  __device__ void wait_empty() const {
    barrier_wait(empty(), parity ^ 1);
    fence_async_proxy();
  }
  __device__ void wait_announced() const { barrier_wait(announced(), parity); }

  // An arrival does not wait for the warp's earlier loads, and behind the tensor cores' reads those
  // can take so long that a copy refills the stage first. Loads end in order, so it is enough that
  // the last has. A warp that has not used its last load gets the barrier's address from here.
  [[nodiscard]] __device__ __forceinline__ uint32_t load_key() const {
    return load_shared_4(stage - StageLayout::kKey);
  }

  // `key` is empty(), or from load_key().
  __device__ __forceinline__ void release(uint32_t key, const StageLayout& layout) {
    barrier_arrive(key);
    advance(layout);
  }

  uint32_t stage;
  uint32_t parity = 0;
};

template <int kRowTiles>
__device__ __forceinline__ void copy_item_weights(const GemmArgs& args, Ring& ring,
                                                  const TokenTile& tile, const Work& work) {
  const int row_tile_bytes = args.matrix.column_tiles * args.matrix.tile_bytes;
  const int row_tiles = min(kRowTiles, args.matrix.row_tiles - work.first_row_tile);
  const std::byte* source = args.blocks.base + tile.block_offset + args.matrix.offset +
                            (int64_t{work.first_row_tile} * row_tile_bytes);
  const std::uint64_t policy = load_policy(tile.run_tiles == 1);
  ring.wait_empty();
  work.store(ring.work());
  store_shared_8(ring.stage - StageLayout::kBlockOffset, std::bit_cast<uint2>(tile.block_offset));
#pragma unroll 1
  for (int left = args.matrix.column_tiles;;) {
    barrier_arrive_expecting(ring.full(), row_tiles * args.matrix.tile_bytes);
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
      if (i > 0 && i >= row_tiles) break;
      bulk_copy(ring.stage - args.stage.tokens_offset + (i * args.matrix.tile_bytes),
                source + (i * row_tile_bytes), args.matrix.tile_bytes, ring.full(), policy);
    }
    barrier_arrive(ring.announced());
    source += args.matrix.tile_bytes;
    ring.advance(args.stage);
    if (--left == 0) return;
    ring.wait_empty();
  }
}

// Memory is idle during the sort. If each expert gets one tile, these are the weights that the
// CTA starts with; and if the expert gets a token at all, some CTA needs them soon. An address that
// is just being replaced does no harm, since nothing is computed from it.
template <int kRowTiles>
__device__ __forceinline__ void prefetch_likely_item(const GemmArgs& args) {
  const MatrixTiles& matrix = args.matrix;
  const uint32_t items_per_tile = (matrix.row_tiles + kRowTiles - 1) / kRowTiles;
  const auto expert = static_cast<int>(blockIdx.x / items_per_tile);
  const auto first = static_cast<int>(blockIdx.x % items_per_tile * kRowTiles);
  if (args.prefetch_bytes == 0 || expert >= args.blocks.experts) return;
  const std::byte* source =
      args.blocks.base + early_address_of(args.blocks, expert).offset + matrix.offset;
#pragma unroll 1
  for (int row_tile = first; row_tile < min(first + kRowTiles, matrix.row_tiles); ++row_tile) {
    const std::byte* row = source + (int64_t{row_tile} * matrix.column_tiles * matrix.tile_bytes);
#pragma unroll 1
    for (int offset = 0; offset < args.prefetch_bytes; offset += matrix.tile_bytes) {
      prefetch(row + offset, matrix.tile_bytes, load_policy(true));
    }
  }
}

// A CTA starts with the item of its own number, and claims each further one when it is about to
// run out. The stages that are still full cover the wait for the counter.
template <int kRowTiles>
__device__ __forceinline__ void copy_weights(const GemmArgs& args, Ring ring) {
  const Routing& routing = args.routing;
  const uint32_t items_per_tile = (args.matrix.row_tiles + kRowTiles - 1) / kRowTiles;
  uint32_t item = blockIdx.x;
  uint32_t index = item / items_per_tile;

  // The grid never reaches past the list's capacity, so this need not wait for the count.
  TokenTile tile = token_tile(routing, index);
  const uint32_t items = count_tiles(routing) * items_per_tile;
  while (item < items) {
    if (static_cast<int>(tile.kind) == args.kind) {
      copy_item_weights<kRowTiles>(
          args, ring, tile,
          work_of(tile, item - (index * items_per_tile), items_per_tile, kRowTiles));
    }
    const bool claims = args.claimed_items != nullptr && items > gridDim.x;
    item = gridDim.x + (claims ? atomicAdd(args.claimed_items, 1) : item);
    if (item >= items) break;
    index = item / items_per_tile;
    tile = token_tile(routing, index);
  }
  ring.wait_empty();
  Work{}.store(ring.work());
  barrier_arrive(ring.full());
  barrier_arrive(ring.announced());
}

// Only the rows that exist are copied. The rest of the stage keeps whatever it held, which does no
// harm: a token's sums depend on no other token, and only real rows are ever read.
template <Codec kCodec, unsigned kGroupScalesOffset>
__device__ __forceinline__ void copy_tokens(const GemmArgs& args, Ring ring) {
  constexpr int kPlanes = planes_per_tile(operand_of(kCodec));
  constexpr bool kHasGroupScales = kCodec == Codec::Fp8Block;
  const int64_t plane_stride = int64_t{args.input.rows} * kPlaneRowBytes;
  for (;;) {
    ring.wait_announced();
    const Work work = Work::load(ring.work());
    const std::byte* source = args.input.planes + (int64_t{work.first_row} * kPlaneRowBytes);
    const float* scales = args.input.scales + work.first_row;
    const uint32_t plane_bytes = work.rows * kPlaneRowBytes;
    const uint32_t scale_bytes = kHasGroupScales ? (work.rows + 3) / 4 * 16 : 0;
    // Even without work: the next kernel takes this one's end to mean that all earlier ones ended.
    if (!args.follows_sibling || work.rows == 0) wait_for_previous_kernel();
    if (work.rows == 0) break;
#pragma unroll 1
    for (int left = args.matrix.column_tiles;;) {
      barrier_arrive_expecting(ring.full(), (kPlanes * plane_bytes) + scale_bytes);
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane, source += plane_stride) {
        bulk_copy(ring.stage + (plane * args.stage.plane_bytes), source, plane_bytes, ring.full());
      }
      if constexpr (kHasGroupScales) {
        bulk_copy(ring.stage - kGroupScalesOffset, scales, scale_bytes, ring.full());
        scales += args.input.rows;
      }
      ring.advance(args.stage);
      if (--left == 0) break;
      ring.wait_announced();
    }
  }
  barrier_arrive(ring.full());
}

}  // namespace moeq::cuda::sm90

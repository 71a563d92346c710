// Fills the GEMM's ring of stages, with all threads. It runs ahead of the products, from one item
// into the next.
#pragma once

#include <bit>

#include "cuda/common/items.cuh"
#include "cuda/sm80/kernels.hpp"
#include "cuda/sm80/multiply.cuh"

namespace moeq::cuda::sm80 {

__device__ __forceinline__ uint32_t stage_after(uint32_t stage, const StageLayout& layout) {
  stage += layout.stage_bytes;
  return stage == shared_start() + layout.total_bytes ? shared_start() : stage;
}

// Of the warp, among those of the item.
__device__ __forceinline__ int own_row_tile() {
  return static_cast<int>(threadIdx.x / kThreadsPerRowTile);
}

template <class Decoder, int kTokensOffset>
class Loader {
  static constexpr int kPlanes = planes_per_tile(Decoder::kOperand);

 public:
  // It reads nothing that the previous kernel writes. A CTA takes the items in turn.
  __device__ __forceinline__ explicit Loader(const GemmArgs& args) : args_(args) { find_item(); }

  // The first weights can be on their way while the kernel that makes the tokens still runs.
  __device__ __forceinline__ void prefetch() const {
    if (kIsBeforeHopper || work_.rows == 0) return;
    const int bytes = min(args_.stage.stages, args_.matrix.column_tiles) * args_.matrix.tile_bytes;
#pragma unroll 1
    for (int offset = 8 * own_offset(); offset < bytes; offset += 128 * kThreadsPerRowTile)
      prefetch_line(tile_ - own_offset() + offset);
  }

  // After the last item, a stage only says that there is none.
  __device__ __forceinline__ void fill_next_stage() {
    if (threadIdx.x == 0) work_.store(stage_);
    if (work_.rows != 0) {
      const MatrixTiles& matrix = args_.matrix;
      copy_tile<Decoder, kThreadsPerRowTile>(
          stage_ + args_.stage.tiles_offset + (own_row_tile() * matrix.tile_bytes) + own_offset(),
          tile_, own_offset(), matrix.tile_bytes);
      copy_tokens();
      tile_ += matrix.tile_bytes;
      if (++column_tile_ == matrix.column_tiles) end_item();
    }
    end_group_of_copies();
    stage_ = stage_after(stage_, args_.stage);
  }

 private:
  static __device__ __forceinline__ int own_offset() {
    return static_cast<int>(16 * (threadIdx.x % kThreadsPerRowTile));
  }

  __device__ __forceinline__ void find_item() {
    const MatrixTiles& matrix = args_.matrix;
    const auto row_tiles = static_cast<int>(blockDim.x / kThreadsPerRowTile);
    const uint32_t per_tile = args_.items_per_tile;
    const uint32_t tiles = count_tiles(args_.routing);
    column_tile_ = 0;
    work_ = {};
#pragma unroll 1
    for (;; item_ += gridDim.x) {
      const uint32_t index = item_ / per_tile;
      // Within the list's capacity, this need not wait for the count.
      const TokenTile tile = token_tile(args_.routing, min(index, args_.last_possible_tile));
      if (index >= tiles) return;
      if (static_cast<int>(tile.kind) != args_.kind) continue;
      work_ = work_of(tile, item_ - (index * per_tile), per_tile, row_tiles);
      // Past the matrix's end, warps repeat its last rows, and store nothing.
      const int row_tile = min(work_.first_row_tile + own_row_tile(), matrix.row_tiles - 1);
      tile_ = args_.blocks.base + tile.block_offset + matrix.offset +
              (int64_t{row_tile} * matrix.column_tiles * matrix.tile_bytes) + own_offset();
      tokens_ =
          args_.input.planes + (int64_t{work_.first_row} * kPlaneRowBytes) + (16 * threadIdx.x);
      return;
    }
  }

  // An item's last stage also has what its epilogue needs.
  __device__ __forceinline__ void end_item() {
    if (!kHasGroupScales<Decoder>) copy_scales(0);
    if (args_.epilogue.first_bias >= 0 && threadIdx.x == 0) {
      const MatrixTiles& matrix = args_.matrix;
      const int64_t tiles = int64_t{work_.first_row_tile + 1} * matrix.column_tiles;
      const int64_t offset =
          (tile_ - args_.blocks.base) - matrix.offset - (tiles * matrix.tile_bytes);
      store_shared_8(stage_ + StageLayout::kBlock, std::bit_cast<uint2>(offset));
    }
    item_ += gridDim.x;
    find_item();
  }

  __device__ __forceinline__ void copy_scales(int group) const {
    const auto token = static_cast<int>(4 * threadIdx.x);
    start_copy_16_if(
        token < work_.rows, stage_ + StageLayout::kScales + (4 * token),
        args_.input.scales + (int64_t{group} * args_.input.rows) + work_.first_row + token);
  }

  // Only the rows that exist. The rest of the stage keeps whatever it held, which does no harm: a
  // token's sums depend on no other token.
  __device__ __forceinline__ void copy_tokens() {
    const std::byte* source = tokens_;
    tokens_ += kPlanes * args_.plane_bytes;
    uint32_t target = stage_ + kTokensOffset + (threadIdx.x / 8 * kPlanes * kPlaneRowBytes) +
                      (threadIdx.x % 8 * 16);
#pragma unroll 1
    for (auto row = static_cast<int>(threadIdx.x / 8); row < work_.rows;
         row += args_.rows_at_once) {
      start_copy_16(target, source);
      if (kPlanes == 2) start_copy_16(target + kPlaneRowBytes, source + args_.plane_bytes);
      source += static_cast<uint32_t>(args_.rows_at_once * kPlaneRowBytes);
      target += args_.rows_at_once * kPlanes * kPlaneRowBytes;
    }
    if (kHasGroupScales<Decoder>) copy_scales(column_tile_);
  }

  const GemmArgs& args_;
  uint32_t stage_ = shared_start();
  uint32_t item_ = blockIdx.x;
  Work work_{};
  int column_tile_ = 0;
  const std::byte* tile_ = nullptr;    // The thread's first bytes of the next tile.
  const std::byte* tokens_ = nullptr;  // Likewise.
};

}  // namespace moeq::cuda::sm80

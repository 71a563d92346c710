// The GEMM's ring of stages, which all threads fill.
#pragma once

#include "cuda/common/items.cuh"
#include "cuda/sm80/kernels.hpp"
#include "cuda/sm80/multiply.cuh"

namespace moeq::cuda::sm80 {

// Of the warp, among those of the item.
__device__ __forceinline__ int own_row_tile() {
  return static_cast<int>(threadIdx.x / kThreadsPerRowTile);
}

template <class Decoder>
class Ring {
  static constexpr int kPlanes = planes_per_tile(Decoder::kOperand);

 public:
  static constexpr int kRowBytes = kPlanes * kPlaneRowBytes;

  // It reads nothing that the previous kernel writes.
  __device__ __forceinline__ Ring(const GemmArgs& args, const Work& work, const std::byte* block)
      : args_(args), work_(work), unfilled_(args.matrix.column_tiles) {
    const MatrixTiles& matrix = args.matrix;
    // Past the matrix's end, warps repeat its last rows, and store nothing.
    const int row_tile = min(work.first_row_tile + own_row_tile(), matrix.row_tiles - 1);
    tile_ = block + matrix.offset + (int64_t{row_tile} * matrix.column_tiles * matrix.tile_bytes) +
            own_offset();
    tokens_ = args.input.planes + (int64_t{work.first_row} * kPlaneRowBytes) + (16 * threadIdx.x);
    tile_target_ =
        keep(args.stage.tiles_offset + (own_row_tile() * matrix.tile_bytes) + own_offset());
    token_target_ = keep((threadIdx.x / 8 * kRowBytes) + (threadIdx.x % 8 * 16));
  }

  // Fills all stages but one. Their weights are on their way while the kernel that makes the tokens
  // still runs.
  __device__ __forceinline__ void start() {
    const int stages = args_.stage.stages - 1;
#pragma unroll 1
    for (int i = 0; i < min(stages, unfilled_); ++i)
      copy_weights(stage_ + (i * args_.stage.stage_bytes));
    wait_for_previous_kernel();
    if (!kHasGroupScales<Decoder>) copy_scales(shared_start(), 0);
#pragma unroll 1
    for (int i = 0; i < stages; ++i, stage_ += args_.stage.stage_bytes) {
      if (unfilled_ > 0) copy_tokens(stage_);
      end_group_of_copies();
    }
  }

  // Waits for the next stage, and gives its address. All warps have then left the one before it.
  __device__ __forceinline__ uint32_t next() {
    emptied_ = stage_;
    stage_ += args_.stage.stage_bytes;
    if (stage_ == shared_start() + args_.stage.total_bytes) stage_ = first_stage();
    wait_for_copies(args_.stage.stages - 2);
    __syncthreads();
    return stage_;
  }

  __device__ __forceinline__ void refill() {
    if (unfilled_ > 0) {
      copy_weights(emptied_);
      copy_tokens(emptied_);
    }
    end_group_of_copies();
  }

  [[nodiscard]] __device__ uint32_t stage() const { return stage_; }

 private:
  static __device__ __forceinline__ uint32_t first_stage() {
    return shared_start() + StageLayout::kScalesBytes;
  }

  static __device__ __forceinline__ int own_offset() {
    return static_cast<int>(16 * (threadIdx.x % kThreadsPerRowTile));
  }

  __device__ __forceinline__ void copy_weights(uint32_t stage) {
    constexpr int kCodeBytes = tile_code_bytes(weight_bits(Decoder::kCodec));
    constexpr int kAtOnce = 16 * kThreadsPerRowTile;
    const uint32_t target = stage + tile_target_;
#pragma unroll
    for (int offset = 0; offset < kCodeBytes; offset += kAtOnce)
      start_copy_16(target + offset, tile_ + offset);
#pragma unroll
    for (int offset = kCodeBytes; offset < most_tile_bytes<Decoder>(); offset += kAtOnce)
      start_copy_16_if(offset + own_offset() < args_.matrix.tile_bytes, target + offset,
                       tile_ + offset);
    tile_ += static_cast<uint32_t>(args_.matrix.tile_bytes);
  }

  __device__ __forceinline__ void copy_scales(uint32_t target, int group) const {
    const auto token = static_cast<int>(4 * threadIdx.x);
    start_copy_16_if(
        token < work_.rows, target + (4 * token),
        args_.input.scales + (int64_t{group} * args_.input.rows) + work_.first_row + token);
  }

  // Only the rows that exist. The rest of the stage keeps whatever it held, which does no harm: a
  // token's sums depend on no other token.
  __device__ __forceinline__ void copy_tokens(uint32_t stage) {
    const std::byte* source = tokens_;
    uint32_t target = stage + token_target_;
    auto row = static_cast<int>(threadIdx.x / 8);
    const auto copy_rows = [&] {
      start_copy_16_if(row < work_.rows, target, source);
      if (kPlanes == 2)
        start_copy_16_if(row < work_.rows, target + kPlaneRowBytes, source + args_.plane_bytes);
    };
    copy_rows();
#pragma unroll 1
    for (int done = args_.rows_at_once; done < work_.rows; done += args_.rows_at_once) {
      row += args_.rows_at_once;
      source += static_cast<uint32_t>(args_.rows_at_once * kPlaneRowBytes);
      target += args_.rows_at_once * kRowBytes;
      copy_rows();
    }
    if (kHasGroupScales<Decoder>)
      copy_scales(stage + args_.stage.group_scales_offset, args_.matrix.column_tiles - unfilled_);
    tokens_ += kPlanes * args_.plane_bytes;
    --unfilled_;
  }

  const GemmArgs& args_;
  const Work& work_;
  int unfilled_;  // Column tiles.
  uint32_t stage_ = first_stage();
  uint32_t emptied_ = 0;
  // The thread's first bytes of the next column tile, and their places in a stage.
  const std::byte* tile_;
  const std::byte* tokens_;
  uint32_t tile_target_;
  uint32_t token_target_;
};

}  // namespace moeq::cuda::sm80

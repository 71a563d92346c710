// The grouped GEMM, over the sort's list of token tiles. A CTA has one item, and K is never split.
//
// For each stage, a warp decodes 32 rows of one tile, once for all its tokens. It holds them and
// goes through those in parts, so that it keeps the sums of only a few. With few tokens and whole
// steps there is instead a loop for each number of tokens, which holds nothing.
//
// CTAs that stay for further items gain nothing on an H200, and balance worse.
#pragma once

#include <bit>

#include "cuda/sm80/decoders.cuh"
#include "cuda/sm80/gemm_output.cuh"

namespace moeq::cuda::sm80 {

template <class Decoder, Width kWidth>
class Item {
  static constexpr Limits kLimits = limits_of(kWidth, Decoder::kStep);
  static constexpr int kEights = kLimits.tokens / 8;
  using Total = TotalOf<Decoder>;
  using Eight = Total[kFragments][4];

 public:
  static constexpr int kMaxThreads = kLimits.row_tiles * kThreadsPerRowTile;
  static constexpr int kMinCtas = 32 * kLimits.warps / kMaxThreads;

  __device__ __forceinline__ Item(const GemmArgs& args, const Work& work, const std::byte* block)
      : args_(args),
        work_(work),
        block_(block),
        ring_(args, work, block),
        readers_{reader(args, 0), reader(args, 1)} {
    // Chunk i of a plane's row r lies at i ^ r.
    const uint32_t row = threadIdx.x % 8;
    chunk_ = keep((row * Ring<Decoder>::kRowBytes) + (16 * ((threadIdx.x % 32 / 8) ^ row)));
  }

  __device__ __forceinline__ void run() {
    ring_.start();
    if constexpr (Decoder::kStep == kTileColumns && kWidth != Width::Wide) {
      multiply_exactly<1>();
    } else {
      multiply_stages<kEights, kWidth == Width::Wide ? 2 : 1>();
    }
    // A loop, since the epilogue of every function for all tokens would be most of the kernel.
    const ItemOutput<Decoder> output(args_, work_, block_, ring_.stage(), readers_);
    if (!output.exists()) return;
#pragma unroll 1
    for (int first = 0; first < work_.rows; first += 16) {
      Eight taken[2];
      take_totals<0, kEights>(taken, first / 8);
      output.store(taken, first);
    }
  }

 private:
  static __device__ __forceinline__ TileReader<Decoder> reader(const GemmArgs& args, int fragment) {
    return {args.matrix, args.stage.tiles_offset + (own_row_tile() * args.matrix.tile_bytes),
            (4 * own_pair(fragment)) + (threadIdx.x % 4)};
  }

  template <int kLeast>
  __device__ __forceinline__ void multiply_exactly() {
    if constexpr (kLeast < kEights) {
      if (work_.rows > 8 * kLeast) return multiply_exactly<kLeast + 1>();
    }
    multiply_stages<kLeast, kLeast>();
  }

  // The counts are of eights of tokens.
  template <int kMost, int kAtOnce>
  __device__ __forceinline__ void multiply_stages() {
    int left = args_.matrix.column_tiles;
#pragma unroll 1
    do {
      const uint32_t stage = ring_.next();
      ring_.refill();
      Weights<Decoder> weights[kFragments];
#pragma unroll
      for (int i = 0; i < kFragments; ++i) weights[i].read(readers_[i], stage);
      const uint32_t chunks[] = {stage + chunk_, stage + (chunk_ ^ 64)};
      const uint32_t scales = stage + args_.stage.group_scales_offset + (8 * (threadIdx.x % 4));
      multiply<kMost, kAtOnce>(
          totals_, weights,
          [&](int eight, int i) {
            return load_matrices(chunks[i % 2] + (8 * eight * Ring<Decoder>::kRowBytes) +
                                 (i / 2 * kPlaneRowBytes));
          },
          [&](int eight) { return load_shared_floats(scales + (32 * eight)); },
          [&](int eight) { return 8 * eight < work_.rows; });
    } while (--left > 0);
  }

  // Registers have no index, hence the search.
  template <int kLow, int kHigh>
  __device__ __forceinline__ void take_totals(Eight (&taken)[2], int first) const {
    constexpr int kMiddle = (kLow + kHigh) / 4 * 2;
    if constexpr (kHigh - kLow == 2) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        // Volatile, or every total would go through a selection in every turn.
        auto bits = std::bit_cast<uint32_t>(totals_[kLow + (i / 8)][i / 4 % 2][i % 4]);
        asm volatile("" : "+r"(bits));
        taken[i / 8][i / 4 % 2][i % 4] = std::bit_cast<Total>(bits);
      }
    } else if (first < kMiddle) {
      take_totals<kLow, kMiddle>(taken, first);
    } else {
      take_totals<kMiddle, kHigh>(taken, first);
    }
  }

  const GemmArgs& args_;
  const Work& work_;
  const std::byte* block_;
  Ring<Decoder> ring_;
  const TileReader<Decoder> readers_[kFragments];
  uint32_t chunk_;  // The lane's first in a stage, for load_matrices.
  Eight totals_[kEights] = {};
};

// The grid has a CTA for each item that any routing could make.
template <class Body>
__global__ void __launch_bounds__(Body::kMaxThreads, Body::kMinCtas)
    gemm_kernel(const __grid_constant__ GemmArgs args) {
  start_kernel(args.waits_first);
  const uint32_t index = blockIdx.x / args.items_per_tile;
  const TokenTile tile = token_tile(args.routing, index);
  // By a vote and a shuffle, ptxas sees that the warp agrees, and uses uniform registers.
  if (__any_sync(kAllLanes,
                 index >= count_tiles(args.routing) || static_cast<int>(tile.kind) != args.kind))
    return wait_for_previous_kernel();
  Work work = work_of(tile, blockIdx.x - (index * args.items_per_tile), args.items_per_tile,
                      static_cast<int>(blockDim.x / kThreadsPerRowTile));
  work.rows = __shfl_sync(kAllLanes, work.rows, 0);
  Body(args, work, args.blocks.base + tile.block_offset).run();
}

template <Width kWidth>
void launch_gemm(const MatrixLayout& matrix, const GemmArgs& args, const Grid& grid) {
  with_decoder(matrix, [&]<class Decoder>(Decoder /*type*/) {
    if constexpr (limits_of(kWidth, Decoder::kStep).tokens == 0) {
      fail("no GEMM of this width was built for this weight type");
    } else {
      launch_dependent(reinterpret_cast<const void*>(gemm_kernel<Item<Decoder, kWidth>>), &args,
                       grid.ctas, grid.threads, grid.shared_bytes, grid.stream);
    }
  });
}

}  // namespace moeq::cuda::sm80

// The grouped GEMM, over the sort's list of token tiles.
//
// For each stage, a warp decodes 32 rows of one tile into registers, and then goes through the
// tokens, so that it decodes once for all of them and keeps the sums of only a few. It stops at the
// last that exists. K is never split.
#pragma once

#include "cuda/sm80/decoders.cuh"
#include "cuda/sm80/gemm_output.cuh"

namespace moeq::cuda::sm80 {

template <class Decoder, bool kIsWide>
class Gemm {
  static constexpr Width kWidth = kIsWide ? kWide : kNarrow;
  static constexpr int kMaxTokens = kWidth.max_tokens;
  static constexpr int kGranule = kWidth.granule;
  static constexpr int kTokensOffset = StageLayout::tokens_offset(kWidth);
  static constexpr int kRowBytes = planes_per_tile(Decoder::kOperand) * kPlaneRowBytes;
  using Total = TotalOf<Decoder>;
  using Totals = Total[kMaxTokens / kGranule][kGranule / 8][kFragments][4];

 public:
  static constexpr int kMaxThreads = kWidth.max_row_tiles * kThreadsPerRowTile;
  // The shortest steps take more registers for their scales than the planner counts on.
  static constexpr int kMinCtas =
      kHasShortestSteps<Decoder> ? 1 : 32 * kWidth.warps_per_sm / kMaxThreads;

  __device__ __forceinline__ explicit Gemm(const GemmArgs& args)
      : args_(args), loader_(args), readers_{reader(args, 0), reader(args, 1)} {}

  __device__ __forceinline__ void run() {
    loader_.prefetch();
    wait_for_previous_kernel();
#pragma unroll 1
    for (int i = 1; i < args_.stage.stages; ++i) loader_.fill_next_stage();
#pragma unroll 1
    for (;;) {
      wait_for_stage();
      const int rows = __shfl_sync(kAllLanes, Work::load(stage_).rows, 0);
      if (rows == 0) return;
      Totals totals = {};
#pragma unroll 1
      for (int left = args_.matrix.column_tiles;;) {
        multiply_stage(totals, rows);
        if (--left == 0) break;
        stage_ = stage_after(stage_, args_.stage);
        wait_for_stage();
      }
      store(totals);
      stage_ = stage_after(stage_, args_.stage);
    }
  }

 private:
  static __device__ __forceinline__ TileReader<Decoder> reader(const GemmArgs& args, int fragment) {
    return {args.matrix, args.stage.tiles_offset + (own_row_tile() * args.matrix.tile_bytes),
            (4 * own_pair(fragment)) + (threadIdx.x % 4)};
  }

  // All warps have then also left the stage before it.
  __device__ __forceinline__ void wait_for_stage() const {
    static_assert(kStageCounts == std::array{2, 3, 4, 6});
    const int stages = args_.stage.stages;
    wait_for_copies<4>();
    if (stages == 4) wait_for_copies<2>();
    if (stages == 3) wait_for_copies<1>();
    if (stages == 2) wait_for_copies<0>();
    __syncthreads();
  }

  __device__ __forceinline__ void multiply_stage(Totals& totals, int rows) {
#ifndef MOEQ_FILL
#define MOEQ_FILL 0
#endif
    const bool fills_first =
        !kIsWide || MOEQ_FILL == 0 || (MOEQ_FILL == 2 && __any_sync(kAllLanes, threadIdx.x >= 128));
    if (fills_first) loader_.fill_next_stage();
    Weights<Decoder> weights[kFragments];
#pragma unroll
    for (int i = 0; i < kFragments; ++i) weights[i].read(readers_[i], stage_);
    // Chunk i of a plane's row r lies at i ^ r.
    const uint32_t row = threadIdx.x % 8;
    const uint32_t first_chunks =
        stage_ + (row * kRowBytes) + (16 * ((threadIdx.x % 32 / 8) ^ row));
    const uint32_t scales = stage_ + StageLayout::kScales + (8 * (threadIdx.x % 4));
#pragma unroll
    for (int first = 0; first < kMaxTokens; first += kGranule) {
      if (first == kGranule && !fills_first) loader_.fill_next_stage();
      if (first > 0 && first >= rows) break;
      const auto tokens = [&](int eight, int i) {
        return load_matrices((first_chunks ^ (64 * (i % 2))) + kTokensOffset +
                             ((first + (8 * eight)) * kRowBytes) + (i / 2 * kPlaneRowBytes));
      };
      multiply(totals[first / kGranule], weights, tokens,
               [&](int eight) { return load_shared_floats(scales + (4 * (first + (8 * eight)))); });
    }
  }

  // A loop, since the epilogue of every function for all tokens would be most of the kernel.
  __device__ __forceinline__ void store(const Totals& totals) const {
    const ItemOutput<Decoder> output(args_, stage_, readers_);
#pragma unroll 1
    for (int first = 0; __any_sync(kAllLanes, first < output.rows()); first += 16) {
      typename ItemOutput<Decoder>::Totals taken;
      take_totals<0, kMaxTokens>(totals, taken, first);
      output.store(taken, first);
    }
  }

  // Registers have no index, hence the search.
  template <int kLow, int kHigh>
  static __device__ __forceinline__ void take_totals(const Totals& totals,
                                                     Total (&taken)[2][kFragments][4], int first) {
    constexpr int kMiddle = (kLow + kHigh) / 32 * 16;
    if constexpr (kHigh - kLow == 16) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int token = kLow + (i / 8 * 8);
        // Volatile, or every total would go through a selection in every turn.
        auto bits = std::bit_cast<uint32_t>(
            totals[token / kGranule][token % kGranule / 8][i / 4 % 2][i % 4]);
        asm volatile("" : "+r"(bits));
        taken[i / 8][i / 4 % 2][i % 4] = std::bit_cast<Total>(bits);
      }
    } else if (first < kMiddle) {
      take_totals<kLow, kMiddle>(totals, taken, first);
    } else {
      take_totals<kMiddle, kHigh>(totals, taken, first);
    }
  }

  const GemmArgs& args_;
  Loader<Decoder, kTokensOffset> loader_;
  const TileReader<Decoder> readers_[kFragments];
  uint32_t stage_ = shared_start();
};

template <class Body>
__global__ void __launch_bounds__(Body::kMaxThreads, Body::kMinCtas)
    gemm_kernel(const __grid_constant__ GemmArgs args) {
  start_kernel(args.waits_first);
  Body(args).run();
}

template <bool kIsWide>
void launch_gemm(const MatrixLayout& matrix, const GemmArgs& args, const Grid& grid) {
  with_decoder(matrix, [&]<class Decoder>(Decoder /*type*/) {
    if constexpr (kIsWide && kHasShortestSteps<Decoder>) {
      fail("no wide GEMM was built for this weight type");
    } else {
      launch_dependent(reinterpret_cast<const void*>(gemm_kernel<Gemm<Decoder, kIsWide>>), &args,
                       grid.ctas, grid.threads, args.stage.total_bytes, grid.stream);
    }
  });
}

}  // namespace moeq::cuda::sm80

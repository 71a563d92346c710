// One warpgroup's share of an item: the loop over the inputs, and the epilogue.
#pragma once

#include <type_traits>

#include "cuda/decoders.cuh"
#include "cuda/gemm_pipeline.cuh"
#include "cuda/swiglu.cuh"
#include "cuda/wgmma.cuh"

namespace moeq::cuda {

// wgmma leaves four sums in a thread for every 8 tokens:
//
//   sums[4j + 0], sums[4j + 1]    row p,      tokens 8j + 2c and 8j + 2c + 1
//   sums[4j + 2], sums[4j + 3]    row p + 32, the same tokens          (p = thread / 4, c = thread
//   % 4)
//
// The arithmetic of a token is the same whatever kShape and kTokens are. So its result does not
// depend on the rest of the batch.
template <class Decoder, int kShape, int kTokens>
class Item {
  static constexpr int kTiles = kShapes[kShape].tiles_per_warpgroup;
  static constexpr bool kDecodesAhead = kShapes[kShape].decodes_ahead;
  static constexpr int kWeightsOffset = StageLayout::weights_offset(kShapes[kShape]);
  static constexpr int kStepsPerTile = kTileColumns / Decoder::kStep;
  static constexpr int kStepsPerStage = kTiles * kStepsPerTile;
  static constexpr int kSums = kTokens / 2;
  static constexpr bool kTokenScalesPerStage = Decoder::kCodec == Codec::Fp8Block;

  using Sum = std::conditional_t<Decoder::kOperand == Operand::Int8, int, float>;
  using Total = std::conditional_t<Decoder::kScaledPerStep, float, Sum>;
  using Fragment = typename Decoder::Fragment;

 public:
  __device__ __forceinline__ Item(const GemmArgs& args, Ring& ring, int warpgroup)
      : args_(args), ring_(ring), warpgroup_(warpgroup) {
    const uint32_t first_tile = kWeightsOffset + (warpgroup * kTiles * args.tile_bytes);
    // Passing through a shuffle keeps them in registers; else every step computes them anew.
    const auto keep = [](uint32_t value) { return __shfl_xor_sync(kAllLanes, value, 0); };
    codes_ = keep(first_tile + (16 * thread()));
    scales_ = keep(first_tile + args.scales_offset + (thread() / 4 * (args.fp32_scales ? 8 : 4)));
  }

  // The ring is at the item's first stage, which is full.
  __device__ __forceinline__ void run() {
    if constexpr (kStepsPerTile > 2) {
      multiply_in_short_steps();
    } else {
      multiply();
    }
    // The last stage holds the scales, so it is still ours.
    const Work work = Work::of_stage(ring_.stage);
    float values[kTiles][kSums];
    apply_final_scales(values);
    release_stage();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int row_tile = work.first_row_tile + (warpgroup_ * kTiles) + tile;
      if (row_tile >= args_.row_tiles) break;
      if (args_.gated) {
        store<true>(values[tile], work, row_tile);
      } else if (args_.fp32_output) {
        store_floats(values[tile], work, row_tile);
      } else {
        store<false>(values[tile], work, row_tile);
      }
    }
  }

 private:
  static __device__ __forceinline__ int thread() { return static_cast<int>(threadIdx.x % 128); }

  [[nodiscard]] __device__ __forceinline__ int group_of(int step) const {
    return kStepsPerTile == 1 ? 0 : (step * Decoder::kStep) >> args_.group_shift;
  }

  [[nodiscard]] __device__ __forceinline__ float2 weight_scales(int tile, int step) const {
    const uint32_t scales = ring_.stage + scales_ + (tile * args_.tile_bytes);
    if (args_.fp32_scales) return load_shared_floats(scales + (4 * kTileRows * group_of(step)));
    return unpack_bf16(load_shared_4(scales + (2 * kTileRows * group_of(step))));
  }

  [[nodiscard]] __device__ __forceinline__ float2 token_scales(int eight) const {
    return load_shared_floats(ring_.stage + StageLayout::kTokenScales + (32 * eight) +
                              (8 * (thread() % 4)));
  }

  __device__ __forceinline__ void decode(Fragment& fragment, uint32_t stage, int tile,
                                         int step) const {
    const uint32_t codes = stage + codes_ + (tile * args_.tile_bytes);
    if constexpr (Decoder::kHasZeroPoints) {
      uint32_t pair = 0;
      if (args_.zero_points_offset != 0) {
        pair = load_shared_2(codes - (16 * thread()) + args_.zero_points_offset +
                             (kTileRows * group_of(step)) + (2 * (thread() / 4)));
      }
      Decoder::decode(fragment, codes, step,
                      {static_cast<std::int8_t>(pair), static_cast<std::int8_t>(pair >> 8)});
    } else {
      Decoder::decode(fragment, codes, step);
    }
  }

  __device__ __forceinline__ void start_wgmmas(Sum (&sums)[kSums], Fragment& fragment, int step) {
    const uint32_t tokens = (ring_.stage + args_.stage.tokens_offset) / 16;
    pin(fragment);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < Decoder::kWgmmas; ++i) {
      const int position = (step * Decoder::kWgmmas) + i;
      const std::uint64_t descriptor = token_descriptor(
          tokens + (position / 4 * (args_.stage.plane_bytes / 16U)) + (2 * (position % 4)));
      if (i == 0 && Decoder::kScaledPerStep) {
        Wgmma<kTokens>::template run<Decoder::kOperand, false>(sums, fragment, descriptor);
      } else {
        Wgmma<kTokens>::template run<Decoder::kOperand, true>(sums, fragment + (4 * i), descriptor);
      }
    }
    wgmma_commit();
  }

  __device__ __forceinline__ void add_scaled(float (&totals)[kSums], const Sum (&sums)[kSums],
                                             float2 scales) const {
#pragma unroll
    for (int eight = 0; eight < kTokens / 8; ++eight) {
      float factors[4] = {scales.x, scales.x, scales.y, scales.y};
      if constexpr (kTokenScalesPerStage) {
        const float2 tokens = token_scales(eight);
#pragma unroll
        for (int i = 0; i < 4; ++i) factors[i] *= i % 2 == 0 ? tokens.x : tokens.y;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int at = (4 * eight) + i;
        totals[at] = fmaf(static_cast<float>(sums[at]), factors[i], totals[at]);
      }
    }
  }

  __device__ __forceinline__ void release_stage() {
    barrier_arrive(ring_.empty());
    ring_.advance(args_.stage);
  }

  // Waits for a step's wgmmas and adds their sums in.
  template <bool kReleasesStage>
  __device__ __forceinline__ void finish_step(int tile, float2 scales) {
    wgmma_wait();
    if constexpr (Decoder::kScaledPerStep) {
      pin(sums_);
      if constexpr (kReleasesStage && !kTokenScalesPerStage) release_stage();
      add_scaled(totals_[tile], sums_, scales);
      pin(totals_[tile]);
      if constexpr (kReleasesStage && kTokenScalesPerStage) release_stage();
    } else {
      pin(totals_[tile]);
      if constexpr (kReleasesStage) release_stage();
    }
  }

  // With kDecodesAhead, `fragment` is ready, and the other one is left ready for the next stage.
  template <bool kLastStage, int kIndex = 0>
  __device__ __forceinline__ void multiply_stage(Fragment& fragment, Fragment& other) {
    constexpr int kTile = kIndex / kStepsPerTile;
    constexpr int kStep = kIndex % kStepsPerTile;
    constexpr bool kEndsStage = kIndex == kStepsPerStage - 1;
    constexpr bool kMovesOn = kEndsStage && !kLastStage;
    float2 scales{};
    if constexpr (!kDecodesAhead) decode(fragment, ring_.stage, kTile, kStep);
    if constexpr (Decoder::kScaledPerStep) {
      start_wgmmas(sums_, fragment, kStep);
      scales = weight_scales(kTile, kStep);
    } else {
      start_wgmmas(totals_[kTile], fragment, kStep);
    }

    if constexpr (kDecodesAhead && kMovesOn) {
      Ring ahead = ring_;
      ahead.advance(args_.stage);
      ahead.wait_full();
      decode(other, ahead.stage, 0, 0);
    } else if constexpr (kDecodesAhead && !kEndsStage) {
      decode(other, ring_.stage, (kIndex + 1) / kStepsPerTile, (kIndex + 1) % kStepsPerTile);
    }

    // This wait passes at once. Its branch keeps ptxas from moving the decoding below wgmma_wait.
    if constexpr (kDecodesAhead && (kMovesOn || !kEndsStage)) ring_.wait_full();
    finish_step<kMovesOn>(kTile, scales);
    if constexpr (kMovesOn && !kDecodesAhead) ring_.wait_full();
    if constexpr (!kEndsStage) multiply_stage<kLastStage, kIndex + 1>(other, fragment);
  }

  // Written out like the long ones, short steps would take the compiler minutes.
  __device__ __forceinline__ void multiply_in_short_steps() {
#pragma unroll 1
    for (int left = args_.column_tiles;;) {
#pragma unroll 1
      for (int step = 0; step < kStepsPerTile; ++step) {
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          Fragment fragment;
          decode(fragment, ring_.stage, tile, step);
          start_wgmmas(sums_, fragment, step);
          finish_step<false>(tile, weight_scales(tile, step));
        }
      }
      if (--left == 0) return;
      release_stage();
      ring_.wait_full();
    }
  }

  __device__ __forceinline__ void multiply() {
    Fragment even;
    Fragment odd;
    int left = args_.column_tiles;
    if constexpr (kDecodesAhead) decode(even, ring_.stage, 0, 0);
    if constexpr (kDecodesAhead && kStepsPerStage % 2 == 1) {
      // The two fragments swap roles with every stage.
#pragma unroll 1
      for (; left > 2; left -= 2) {
        multiply_stage<false>(even, odd);
        multiply_stage<false>(odd, even);
      }
      if (left == 2) {
        multiply_stage<false>(even, odd);
        multiply_stage<true>(odd, even);
        return;
      }
    } else {
#pragma unroll 1
      for (; left > 1; --left) multiply_stage<false>(even, odd);
    }
    multiply_stage<true>(even, odd);
  }

  __device__ __forceinline__ void apply_final_scales(float (&values)[kTiles][kSums]) const {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const float2 rows =
          Decoder::kCodec == Codec::Int8Int8 ? weight_scales(tile, 0) : float2{1, 1};
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        values[tile][i] = static_cast<float>(totals_[tile][i]) * (i % 4 < 2 ? rows.x : rows.y);
      }
    }
    if constexpr (!kTokenScalesPerStage) {
#pragma unroll
      for (int eight = 0; eight < kTokens / 8; ++eight) {
        const float2 tokens = token_scales(eight);
#pragma unroll
        for (int i = 0; i < 4 * kTiles; ++i) {
          values[i / 4][(4 * eight) + (i % 4)] *= i % 2 == 0 ? tokens.x : tokens.y;
        }
      }
    }
  }

  // For fp32 models, where speed matters less: straight from the registers.
  __device__ __forceinline__ void store_floats(const float (&values)[kSums], const Work& work,
                                               int row_tile) const {
    const int token = 2 * (thread() % 4);
    float* output = static_cast<float*>(args_.output) +
                    (int64_t{work.first_row + token} * args_.pitch) +
                    ((row_tile * kTileRows) + (thread() / 4));
#pragma unroll
    for (int eight = 0; eight < kTokens / 8; ++eight, output += 8 * args_.pitch) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        store_global_if((8 * eight) + token + (i % 2) < work.rows,
                        output + (i % 2 * args_.pitch) + (i / 2 * kTilePairs),
                        values[(4 * eight) + i]);
      }
    }
  }

  // The output is token by token, but a thread has few outputs of many tokens. So it is transposed
  // through shared memory, as [token][8 chunks of 8 outputs], chunk i of token t at i ^ (t % 8).
  template <bool kGated>
  __device__ __forceinline__ void store(const float (&values)[kSums], const Work& work,
                                        int row_tile) const {
    const uint32_t staging =
        first_stage() + args_.stage.staging_offset + (warpgroup_ * args_.stage.plane_bytes);
    const auto chunk_address = [&](int token, int chunk) {
      return staging + (token * 128) + (16 * (chunk ^ (token % 8)));
    };

    const uint32_t target = chunk_address(thread() % 8, (thread() / 32) + (4 * (thread() / 8 % 2)));
    sync_warpgroup(warpgroup_);
#pragma unroll
    for (int eight = 0; eight < kTokens / 8; ++eight) {
      const float* four = values + (4 * eight);
      if constexpr (kGated) {
        store_transposed(target + (1024 * eight),
                         pack_bf16(swiglu(four[0], four[2]), swiglu(four[1], four[3])));
      } else {
        store_transposed(target + (1024 * eight), pack_bf16(four[0], four[1]),
                         pack_bf16(four[2], four[3]));
      }
    }
    sync_warpgroup(warpgroup_);

    constexpr int kChunks = kGated ? 4 : 8;
    constexpr int kTokensAtOnce = 128 / kChunks;
    const int token = thread() / kChunks;
    const int chunk = thread() % kChunks;
    const uint32_t source = chunk_address(token, chunk);
    const int chunks_per_row = args_.pitch / 8;
    uint4* output = static_cast<uint4*>(args_.output) +
                    (int64_t{work.first_row + token} * chunks_per_row) +
                    ((row_tile * kChunks) + chunk);
    // Four loads are in flight before the first store waits for its own.
    constexpr int kPasses = (kTokens + kTokensAtOnce - 1) / kTokensAtOnce;
#pragma unroll
    for (int first_pass = 0; first_pass < kPasses; first_pass += 4) {
      uint4 chunks[4];
#pragma unroll
      for (int i = 0; i < 4 && first_pass + i < kPasses; ++i) {
        const int first = (first_pass + i) * kTokensAtOnce;
        const bool is_staged = first + kTokensAtOnce <= kTokens || first + token < kTokens;
        chunks[i] = load_shared_16(is_staged ? source + (first * 128) : staging);
      }
#pragma unroll
      for (int i = 0; i < 4 && first_pass + i < kPasses; ++i) {
        const int first = (first_pass + i) * kTokensAtOnce;
        store_global_if(first + token < work.rows, output + (first * chunks_per_row), chunks[i]);
      }
    }
  }

  const GemmArgs& args_;
  Ring& ring_;
  int warpgroup_;
  uint32_t codes_;   // The thread's share of its first tile, from the start of a stage.
  uint32_t scales_;  // Likewise.
  Sum sums_[kSums];
  Total totals_[kTiles][kSums] = {};
};

}  // namespace moeq::cuda

// One warpgroup's share of an item: the loop over the inputs.
#pragma once

#include "cuda/common/tile_reader.cuh"
#include "cuda/sm90/decoders.cuh"
#include "cuda/sm90/gemm_output.cuh"
#include "cuda/sm90/pair_loop.cuh"
#include "cuda/sm90/row_units.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace moeq::cuda::sm90 {

// A part is all the tokens, or half of them. The arithmetic of a token is the same whatever kShape
// and kTokens are, so its result does not depend on the rest of the batch.
template <class Decoder, int kShape, int kTokens>
class Item {
  static constexpr int kTiles = kShapes[kShape].tiles_per_warpgroup;
  static constexpr int kSteps = kTileColumns / Decoder::kStep;
  static constexpr bool kDecodesAhead = kShapes[kShape].decodes_ahead;
  // Narrower halves would not keep the tensor cores busy.
  static constexpr bool kIsHalved = kShapes[kShape].halves_tokens && kTokens >= 96;
  static constexpr int kParts = kIsHalved ? 2 : 1;
  static constexpr int kWidth = kTokens / kParts;
  static constexpr int kGroups = Decoder::kIsGrouped ? kSteps : 1;
  // With two sets of sums, one is scaled while the other is made.
  static constexpr bool kAlternates =
      kIsHalved || (kGroups > 1 && (3 * kTokens / 2) + 56 <= kShapes[kShape].registers());
  using Types = Product<Decoder, kWidth>;
  static constexpr int kSums = Types::kRegisters;
  static constexpr bool kIsFp16 = Types::kIsFp16;
  static constexpr bool kHasTwoLevels = Decoder::kCodec == Codec::TwoLevel;
  static constexpr bool kHasGroupScales = Decoder::kCodec == Codec::Fp8Block;
  static constexpr unsigned kGroupScalesOffset =
      StageLayout::group_scales_offset(kShapes[kShape], Decoder::kCodec);
  // Whether there are registers to load them into while the wgmmas run.
  static constexpr bool kHoldsGroupScales =
      kHasGroupScales && kShapes[kShape].warpgroups * kShapes[kShape].ctas_per_sm <= 2;

  using Sum = typename Types::Sum;
  using Total = typename Types::Total;
  using Fragment = typename Decoder::Fragment;

  static_assert(!kIsFp16 || !kIsHalved);
  static_assert(!kIsHalved || (kTiles == 1 && kSteps == kGroups));

 public:
  __device__ __forceinline__ Item(const GemmArgs& args, Ring& ring,
                                  const TileReader<Decoder>& reader)
      : args_(args), ring_(ring), reader_(reader) {}

  // The ring is at the item's first stage, which is full, and is left at the stage after its last.
  __device__ __forceinline__ void run(const Work& work, int warpgroup) {
    const int first_row_tile = work.first_row_tile + (warpgroup * kTiles);
    const ItemOutput<kTokens, !kHasGroupScales> output(args_, work, warpgroup, ring_.stage,
                                                       first_row_tile);
    float2 row_scales[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      row_scales[tile] = reader_.row_scales(ring_.stage + (tile * args_.matrix.tile_bytes));
    }
    uint32_t upper_level = 0;
    if constexpr (kHasTwoLevels)
      upper_level = reader_.load_row_scales(block_of(args_, ring_.stage), first_row_tile);
    if constexpr (kIsFp16) units_.move_up_to(reader_.scales(ring_.stage), args_.matrix.scale_limit);
    if constexpr (kTiles == 2) {
      PairLoop<Decoder, kShape, kTokens>(args_, ring_, reader_).run(totals_);
    } else if constexpr (kGroups > 1) {
      multiply_in_groups();
    } else if constexpr (kSteps > 1) {
      multiply_in_short_steps();
    } else {
      multiply();
    }
    if constexpr (kIsFp16) row_scales[0] = units_.units();
    if constexpr (kHasTwoLevels) row_scales[0] = unpack_bf16(upper_level);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int row_tile = first_row_tile + tile;
      if (tile > 0 && row_tile >= args_.matrix.row_tiles) break;
      float values[kTokens / 2];
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) {
        values[i] = total_of(tile, i) * (i % 4 < 2 ? row_scales[tile].x : row_scales[tile].y);
      }
      output.store(values, row_tile, tile);
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ float total_of(int tile, int index) const {
    if constexpr (kIsFp16) {
      const float2 pair = unpack_fp16(totals_[0][index / 2]);
      return index % 2 == 0 ? pair.x : pair.y;
    } else {
      const int part = tile + (index / kSums);
      return static_cast<float>(totals_[part][index % kSums]);
    }
  }

  [[nodiscard]] __device__ __forceinline__ float2 group_scales(int eight) const {
    return load_shared_floats(ring_.stage - kGroupScalesOffset + (32 * eight) +
                              (8 * (threadIdx.x % 4)));
  }

  __device__ __forceinline__ auto sums_of(int part, int step) -> Sum (&)[kSums] {
    if constexpr (Decoder::kScaledPerStep) {
      return sums_[kAlternates ? ((step * kParts) + part) % 2 : 0];
    } else {
      return totals_[part];
    }
  }

  __device__ __forceinline__ void start(int part, Fragment& fragment, int step = 0) {
    const uint32_t tokens = (ring_.stage + (part * kWidth * kPlaneRowBytes)) / 16;
    if (part == 0) pin(fragment);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < Decoder::kMmas; ++i) {
      const int position = (step * Decoder::kMmas) + i;
      const std::uint64_t descriptor = token_descriptor(
          tokens + (position / 4 * (args_.stage.plane_bytes / 16U)) + (2 * (position % 4)));
      if (i == 0 && Decoder::kScaledPerStep) {
        Types::Instruction::template run<Decoder::kOperand, false>(sums_of(part, step), fragment,
                                                                   descriptor);
      } else {
        Types::Instruction::template run<Decoder::kOperand, true>(sums_of(part, step),
                                                                  fragment + (4 * i), descriptor);
      }
    }
    wgmma_commit();
  }

  __device__ __forceinline__ void express_in_units(float2 scales) {
    scales_in_units_ = units_.express(scales, args_.matrix.scale_limit, [&](uint32_t ratios) {
#pragma unroll
      for (int i = 0; i < kSums; ++i)
        totals_[0][i] = multiply_fp16(totals_[0][i], both_fp16(ratios, i % 2 != 0));
    });
  }

  // Adds a finished part to the totals, unless the tensor cores keep those themselves.
  __device__ __forceinline__ void add(int part, float2 scales, int step = 0) {
    auto& sums = sums_of(part, step);
    pin(sums);
    if constexpr (kIsFp16) {
#pragma unroll
      for (int i = 0; i < kSums; ++i)
        totals_[0][i] = fma_fp16(sums[i], both_fp16(scales_in_units_, i % 2 != 0), totals_[0][i]);
      pin(totals_[0]);
    } else if constexpr (Decoder::kScaledPerStep) {
#pragma unroll
      for (int eight = 0; eight < kWidth / 8; ++eight) {
        float factors[4] = {scales.x, scales.x, scales.y, scales.y};
        if constexpr (kHasGroupScales) {
          const int index = (part * kWidth / 8) + eight;
          const float2 tokens = kHoldsGroupScales ? held_scales_[index] : group_scales(index);
#pragma unroll
          for (int i = 0; i < 4; ++i) factors[i] *= i % 2 == 0 ? tokens.x : tokens.y;
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& total = totals_[part][(4 * eight) + i];
          total = fmaf(static_cast<float>(sums[(4 * eight) + i]), factors[i], total);
        }
      }
      pin(totals_[part]);
    }
  }

  // Mostly the last load is of the weights, which wgmma has used, or of their scales, on which
  // RowUnits has branched.
  [[nodiscard]] __device__ __forceinline__ uint32_t release_key() const {
    constexpr bool kLoadsAfterWeights =
        kHasGroupScales || kGroups > 1 || (kDecodesAhead && !kIsFp16);
    return kLoadsAfterWeights ? ring_.load_key() : ring_.empty();
  }

  // With kDecodesAhead, `fragment` is ready, and `next` is left ready if a stage follows.
  __device__ __forceinline__ void multiply_stage(Fragment& fragment, Fragment& next, bool is_last) {
    float2 scales = {};
    if constexpr (Decoder::kScaledPerStep) scales = reader_.scales(ring_.stage);
    if constexpr (!kDecodesAhead) reader_.decode(fragment, ring_.stage);
    start(0, fragment);
    if constexpr (kIsHalved) start(1, fragment);
    if constexpr (kIsFp16) express_in_units(scales);
    if constexpr (kHoldsGroupScales) {
#pragma unroll
      for (int i = 0; i < kTokens / 8; ++i) held_scales_[i] = group_scales(i);
    }
    if constexpr (kIsHalved) {
      wgmma_wait<1>();
      add(0, scales);
    }
    constexpr bool kStillNeedsStage = kHasGroupScales && !kHoldsGroupScales;
    const uint32_t key = kStillNeedsStage ? 0 : release_key();
    if (kDecodesAhead && !is_last) {
      Ring ahead = ring_;
      ahead.advance(args_.stage);
      ahead.wait_full();
      reader_.decode(next, ahead.stage);
    }
    wgmma_wait();
    if constexpr (!kStillNeedsStage) ring_.release(key, args_.stage);
    add(kParts - 1, scales);
    if constexpr (kStillNeedsStage) ring_.release(release_key(), args_.stage);
  }

  __device__ __forceinline__ void multiply() {
    Fragment even;
    Fragment odd;
    if constexpr (kDecodesAhead) reader_.decode(even, ring_.stage);
#pragma unroll 1
    for (int left = args_.matrix.column_tiles;;) {
      multiply_stage(even, odd, left == 1);
      if (--left == 0) return;
      if constexpr (kDecodesAhead) {
        multiply_stage(odd, even, left == 1);
        if (--left == 0) return;
      } else {
        ring_.wait_full();
      }
    }
  }

  // Each group has sums of its own. The next is decoded while it is multiplied.
  __device__ __forceinline__ void multiply_in_groups() {
#pragma unroll 1
    for (int left = args_.matrix.column_tiles;;) {
      const GroupedTile<Decoder> tile = reader_.read_groups(ring_.stage);
      const auto finish = [&](int i) { add(i % kParts, tile.scales[i / kParts], i / kParts); };
      constexpr int kLast = (kGroups * kParts) - 1;
      Fragment fragments[2];
      tile.decode(fragments[0], 0);
#pragma unroll
      for (int i = 0; i <= kLast; ++i) {
        const int group = i / kParts;
        start(i % kParts, fragments[group % 2], group);
        if (kAlternates && i > 0) {
          wgmma_wait<1>();
          finish(i - 1);
        }
        if (i % kParts == 0 && group + 1 < kGroups)
          tile.decode(fragments[(group + 1) % 2], group + 1);
        if (!kAlternates && i < kLast) {
          wgmma_wait();
          finish(i);
        }
      }
      const uint32_t key = release_key();
      wgmma_wait();
      ring_.release(key, args_.stage);
      finish(kLast);
      if (--left == 0) return;
      ring_.wait_full();
    }
  }

  // Written out like the long ones, short steps would take the compiler minutes.
  __device__ __forceinline__ void multiply_in_short_steps() {
    constexpr int kUnrolled = kSteps == 2 ? 2 : 1;
#pragma unroll 1
    for (int left = args_.matrix.column_tiles;;) {
#pragma unroll kUnrolled
      for (int step = 0; step < kSteps; ++step) {
        Fragment fragment;
        const float2 scales =
            Decoder::kScaledPerStep ? reader_.scales(ring_.stage, step) : float2{};
        reader_.decode(fragment, ring_.stage, step);
        start(0, fragment, step);
        wgmma_wait();
        add(0, scales);
      }
      ring_.release(release_key(), args_.stage);
      if (--left == 0) return;
      ring_.wait_full();
    }
  }

  const GemmArgs& args_;
  Ring& ring_;
  const TileReader<Decoder>& reader_;
  float2 held_scales_[kTokens / 8];
  RowUnits units_;
  uint32_t scales_in_units_ = 0;
  Sum sums_[kAlternates ? 2 : 1][kSums];
  Total totals_[kTiles * kParts][kSums] = {};
};

}  // namespace moeq::cuda::sm90

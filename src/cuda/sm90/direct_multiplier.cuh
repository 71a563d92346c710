// A multiplying warpgroup of the direct kernel.
#pragma once

#include <bit>

#include "cuda/common/tile_reader.cuh"
#include "cuda/sm90/direct_ring.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace moeq::cuda::sm90 {

// Leaves each pair of rows' sums and scales in the stage. Past the CTA's last tile it multiplies
// whatever the stage holds, which is cheaper than asking.
template <class Decoder>
class Multiplier {
  static constexpr int kCount = direct_multipliers(Decoder::kCodec);
  static constexpr int kGroups = sums_per_tile(Decoder::kCodec);
  static constexpr int kChunksPerTile = 2 * kGroups * Decoder::kMmas;
  static_assert(kGroups * Decoder::kStep == kTileColumns);
  using Types = Product<Decoder, 8>;

 public:
  __device__ __forceinline__ Multiplier(const DirectArgs& args, int warpgroup)
      : args_(args),
        reader_(args.matrix,
                DirectLayout::tiles_offset(Decoder::kCodec) + (warpgroup * args.matrix.tile_bytes)),
        result_((threadIdx.x / 128 * kGroups * DirectLayout::kSumBytes) +
                (threadIdx.x % 128 / 4 * 16)),
        column_tile_(__shfl_sync(kAllLanes, warpgroup % args.matrix.column_tiles, 0)),
        stride_(__shfl_sync(kAllLanes, kCount % args.matrix.column_tiles, 0)) {}

  __device__ __forceinline__ void run(int tiles) {
    DirectRing ring(args_.layout);
#pragma unroll 1
    do {
      barrier_wait(ring.full(), ring.parity);
      multiply(ring);
      // The sums that it has just stored depend on all that it loaded.
      barrier_arrive(ring.empty());
      ring.advance(args_.layout);
      column_tile_ += stride_;
      if (column_tile_ >= args_.matrix.column_tiles) column_tile_ -= args_.matrix.column_tiles;
      tiles -= kCount;
    } while (__any_sync(kAllLanes, tiles > 0));
  }

 private:
  __device__ __forceinline__ void multiply(const DirectRing& ring) const {
    typename Decoder::Fragment fragments[2];
    typename Types::Sum sums[kGroups][Types::kRegisters];
    float2 scales[kGroups];
    if constexpr (Decoder::kCodec == Codec::Half || Decoder::kCodec == Codec::BFloat) {
      // A mixed kernel has registers for half a tile of these.
      uint32_t half[Decoder::kRegisters / 2];
      reader_.decode(half, ring.stage, 0);
      start(sums[0], half, 0);
      wgmma_wait();
      reader_.decode(half, ring.stage, 1);
      start<true>(sums[0], half, 1);
      scales[0] = {1, 1};
    } else if constexpr (!Decoder::kIsGrouped) {
#pragma unroll
      for (int step = 0; step < kGroups; ++step) {
        reader_.decode(fragments[step], ring.stage, step);
        start(sums[step], fragments[step], step);
        scales[step] = scales_of(ring.stage, step);
      }
    } else {
      const GroupedTile<Decoder> tile = reader_.read_groups(ring.stage);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        // There are registers for two groups' weights.
        if (group >= 2) wgmma_wait<1>();
        tile.decode(fragments[group % 2], group);
        start(sums[group], fragments[group % 2], group);
        scales[group] = tile.scales[group];
      }
    }
    wgmma_wait();
#pragma unroll
    for (auto& of_group : sums) pin(of_group);
    if (threadIdx.x % 4 != 0) return;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      store_shared_16(ring.sums(group) + result_,
                      {std::bit_cast<uint32_t>(sums[group][0]), __float_as_uint(scales[group].x),
                       std::bit_cast<uint32_t>(sums[group][Types::kRegisters / 2]),
                       __float_as_uint(scales[group].y)});
    }
  }

  template <bool kKeep = false, int kRegisters>
  __device__ __forceinline__ void start(typename Types::Sum (&sums)[Types::kRegisters],
                                        uint32_t (&fragment)[kRegisters], int step) const {
    constexpr int kMmas = kRegisters / 4;
    pin(fragment);
    wgmma_fence();
    const uint32_t row = (shared_start() + args_.layout.room.row_offset) / 16;
    const auto token = [&](int i) {
      return single_token_descriptor(row + (column_tile_ * kChunksPerTile) +
                                     (2 * ((step * kMmas) + i)));
    };
    Types::Instruction::template run<Decoder::kOperand, kKeep>(sums, fragment, token(0));
#pragma unroll
    for (int i = 1; i < kMmas; ++i) {
      Types::Instruction::template run<Decoder::kOperand, true>(sums, fragment + (4 * i), token(i));
    }
    wgmma_commit();
  }

  [[nodiscard]] __device__ __forceinline__ float2 scales_of(uint32_t stage, int step) const {
    const float2 scales =
        Decoder::kHasRowScales ? reader_.row_scales(stage) : reader_.scales(stage, step);
    if constexpr (Decoder::kCodec != Codec::Fp8Block) return scales;
    const float of_group =
        __uint_as_float(load_shared_4(shared_start() + RowRoom::kGroupScales + (4 * column_tile_)));
    return {scales.x * of_group, scales.y * of_group};
  }

  const DirectArgs& args_;
  TileReader<Decoder> reader_;
  uint32_t result_;
  int column_tile_;
  int stride_;
};

}  // namespace moeq::cuda::sm90

// A thread's share of the weight tiles in shared memory: its codes, decoded, and its scales.
#pragma once

#include "cuda/sm90/decoders.cuh"
#include "cuda/sm90/kernels.hpp"

namespace moeq::cuda::sm90 {

template <class Decoder>
class TileReader {
 public:
  // The methods take an address, and read the tile that lies `offset` from it.
  __device__ __forceinline__ TileReader(const MatrixTiles& matrix, int offset) : matrix_(matrix) {
    // Passing through a shuffle keeps them in registers; else every step computes them anew.
    const auto keep = [](uint32_t value) { return __shfl_xor_sync(kAllLanes, value, 0); };
    codes_ = keep(offset + (16 * thread()));
    scales_ = keep(offset + matrix.scales_offset + (thread() / 4 * matrix.scale_format.pair_bytes));
  }

  // A pair of fp32 or of bf16, without a branch or a predicate.
  [[nodiscard]] __device__ __forceinline__ float2 scales(uint32_t address, int step = 0) const {
    const ScaleFormat& format = matrix_.scale_format;
    const uint32_t first = address + (format.pair_bytes * kTilePairs * group_of(step));
    return {__uint_as_float(load_shared_4(first + scales_) * format.first_factor),
            __uint_as_float(load_shared_4(first + format.second_offset + scales_) &
                            format.second_mask)};
  }

  // What the whole sums of the two rows are still to be multiplied by.
  [[nodiscard]] __device__ __forceinline__ float2 row_scales(uint32_t address) const {
    if constexpr (Decoder::kCodec == Codec::Int8Int8) return scales(address);
    if (Decoder::kCodec != Codec::Fp4BFloat || matrix_.tensor_scales_offset == 0) return {1, 1};
    const uint4 words =
        load_shared_16(address + codes_ - (16 * thread()) + matrix_.tensor_scales_offset);
    double both[2];
    memcpy(both, &words, sizeof(both));
    return {static_cast<float>(both[0]), static_cast<float>(both[1])};
  }

  __device__ __forceinline__ void decode(typename Decoder::Fragment& fragment, uint32_t address,
                                         int step = 0) const {
    const uint32_t codes = address + codes_;
    if constexpr (Decoder::kCodec == Codec::Fp4BFloat) {
      uint32_t scales[Decoder::kRuns];
#pragma unroll
      for (int run = 0; run < Decoder::kRuns; ++run) {
        const int group = ((step * Decoder::kStep) + (16 * run)) >> matrix_.group_shift;
        scales[run] = Decoder::widen_scales(load_shared_2(address + scales_ + (kTileRows * group)),
                                            matrix_.tensor_scales_offset != 0);
      }
      Decoder::decode(fragment, codes, step, scales);
    } else if constexpr (Decoder::kHasZeroPoints) {
      uint32_t pair = 0;
      if (matrix_.zero_points_offset != 0) {
        pair = load_shared_2(codes - (16 * thread()) + matrix_.zero_points_offset +
                             (kTileRows * group_of(step)) + (2 * (thread() / 4)));
      }
      Decoder::decode(fragment, codes, step,
                      {static_cast<std::int8_t>(pair), static_cast<std::int8_t>(pair >> 8)});
    } else {
      Decoder::decode(fragment, codes, step);
    }
  }

 private:
  static __device__ __forceinline__ uint32_t thread() { return threadIdx.x % 128; }

  [[nodiscard]] __device__ __forceinline__ int group_of(int step) const {
    return Decoder::kStep == kTileColumns ? 0 : (step * Decoder::kStep) >> matrix_.group_shift;
  }

  const MatrixTiles& matrix_;
  uint32_t codes_;
  uint32_t scales_;
};

}  // namespace moeq::cuda::sm90

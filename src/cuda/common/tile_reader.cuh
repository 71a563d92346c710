// A thread's share of the weight tiles in shared memory: its codes, decoded, and its scales.
#pragma once

#include "cuda/common/decoders.cuh"
#include "cuda/common/product.hpp"

namespace moeq::cuda {

// All of a tile whose groups are short. Read at once, it takes one test of the scales' type.
template <class Decoder>
struct GroupedTile {
  static constexpr int kGroups = kTileColumns / Decoder::kStep;

  __device__ __forceinline__ void decode(typename Decoder::Fragment& fragment, int group) const {
    const uint32_t* own = words + (group * 8 / kGroups);
    if constexpr (Decoder::kHasZeroPoints) {
      Decoder::widen(fragment, own, offsets[group]);
    } else {
      Decoder::widen(fragment, own, factors);
    }
  }

  Fp4Factors factors;
  uint32_t words[8] = {};
  uint32_t offsets[kGroups] = {};  // See Int4HalfDecoder.
  float2 scales[kGroups] = {};
};

template <class Decoder>
class TileReader {
 public:
  // The methods take an address, and read the tile that lies `offset` from it. `thread` is the
  // one of the tile's 128 whose share it reads.
  __device__ __forceinline__ TileReader(const MatrixTiles& matrix, int offset,
                                        uint32_t thread = threadIdx.x % 128)
      : matrix_(matrix), thread_(thread) {
    codes_ = keep(offset + (16 * thread));
    scales_ = keep(offset + matrix.scales_offset + (thread / 4 * matrix.scale_format.pair_bytes));
    if constexpr (Decoder::kHasZeroPoints)
      zero_points_ = keep(offset + matrix.zero_points_offset + (thread / 4 * 2));
  }

  // What a step's sums of the two rows are multiplied by.
  [[nodiscard]] __device__ __forceinline__ float2 scales(uint32_t address, int step = 0) const {
    if constexpr (Decoder::kHasRowScales) return {1, 1};
    return stored_scales(address, step);
  }

  // The same of another pair of rows, so that a warp has those of the whole tile.
  [[nodiscard]] __device__ __forceinline__ float2 scales_of_lane(uint32_t address) const {
    return scales(address + (((thread_ % 32) - (thread_ / 4)) * matrix_.scale_format.pair_bytes));
  }

  // What the whole sums of the two rows are still to be multiplied by.
  [[nodiscard]] __device__ __forceinline__ float2 row_scales(uint32_t address) const {
    if constexpr (Decoder::kCodec == Codec::Int8Int8) {
      return stored_scales(address, 0);
    } else if constexpr (Decoder::kCodec == Codec::Nvfp4Half) {
      const uint4 words =
          load_shared_16(address + codes_ - (16 * thread_) + matrix_.tensor_scales_offset);
      double both[2];
      memcpy(both, &words, sizeof(both));
      return {static_cast<float>(both[0]), static_cast<float>(both[1])};
    } else {
      return {1, 1};
    }
  }

  // The same for two levels, whose rows' scales are in no tile. It is a pair of bf16 numbers, so
  // that nothing waits for the load until they are needed.
  [[nodiscard]] __device__ __forceinline__ uint32_t load_row_scales(const std::byte* block,
                                                                    int row_tile) const {
    const std::byte* scales =
        block + matrix_.row_scales_offset + (min(row_tile, matrix_.row_tiles - 1) * kRowScaleBytes);
    return __ldcg(reinterpret_cast<const uint32_t*>(scales) + (thread_ / 4));
  }

  template <class Fragment>
  __device__ __forceinline__ void decode(Fragment& fragment, uint32_t address, int step = 0) const {
    const uint32_t codes = address + codes_;
    if constexpr (Decoder::kCodec == Codec::Nvfp4Half) {
      Decoder::decode(fragment, codes, address + scales_, matrix_.fp4_factors);
    } else if constexpr (Decoder::kCodec == Codec::TwoLevel) {
      Decoder::decode(fragment, codes, address + scales_);
    } else if constexpr (Decoder::kHasZeroPoints) {
      Decoder::decode(
          fragment, codes, step,
          matrix_.zero_points_offset == 0 ? int2{} : zero_points(address, group_of(step)));
    } else {
      Decoder::decode(fragment, codes, step);
    }
  }

  [[nodiscard]] __device__ __forceinline__ GroupedTile<Decoder> read_groups(
      uint32_t address) const {
    GroupedTile<Decoder> tile{matrix_.fp4_factors};
    load_words(tile.words, address + codes_, 0);
    const auto for_each = [&](auto& targets, const auto& read) {
#pragma unroll
      for (int group = 0; group < GroupedTile<Decoder>::kGroups; ++group)
        targets[group] = read(group);
    };
    const uint32_t scales = address + scales_;
    if constexpr (Decoder::kCodec == Codec::Mxfp4Half) {
      // Each byte is a float's exponent. The lowest stands for a subnormal number.
      for_each(tile.scales, [&](int group) {
        const uint32_t pair = load_shared_2(scales + (kTileRows * group));
        const auto power = [](uint32_t byte) {
          return fmaxf(fabsf(__uint_as_float(byte << 23)), 0x1p-127F);
        };
        return float2{power(pair), power(__byte_perm(pair, 0, 0x4441))};
      });
    } else {
      if (matrix_.zero_points_offset == 0) {
        for_each(tile.offsets, [](int /*group*/) { return Decoder::offsets_for({}); });
      } else {
        for_each(tile.offsets,
                 [&](int group) { return Decoder::offsets_for(zero_points(address, group)); });
      }
      if (matrix_.scale_format.pair_bytes == 8) {
        for_each(tile.scales,
                 [&](int group) { return load_shared_floats(scales + (4 * kTileRows * group)); });
      } else if (matrix_.scale_format.is_fp16) {
        for_each(tile.scales, [&](int group) {
          return unpack_fp16(load_shared_4(scales + (2 * kTileRows * group)));
        });
      } else {
        for_each(tile.scales, [&](int group) {
          return unpack_bf16(load_shared_4(scales + (2 * kTileRows * group)));
        });
      }
    }
    return tile;
  }

 private:
  // fp32 and bf16 take no branch or predicate.
  [[nodiscard]] __device__ __forceinline__ float2 stored_scales(uint32_t address, int step) const {
    const ScaleFormat& format = matrix_.scale_format;
    const uint32_t first = address + (format.pair_bytes * kTilePairs * group_of(step));
    const uint32_t word = load_shared_4(first + scales_);
    const uint32_t second = load_shared_4(first + format.second_offset + scales_);
    if (Decoder::kHasZeroPoints && format.is_fp16) return unpack_fp16(word);
    return {__uint_as_float(word * format.first_factor),
            __uint_as_float(second & format.second_mask)};
  }

  [[nodiscard]] __device__ __forceinline__ int group_of(int step) const {
    return Decoder::kStep == kTileColumns ? 0 : (step * Decoder::kStep) >> matrix_.group_shift;
  }

  [[nodiscard]] __device__ __forceinline__ int2 zero_points(uint32_t address, int group) const {
    const uint32_t pair = address + zero_points_ + (kTileRows * group);
    return {load_shared_signed_byte(pair), load_shared_signed_byte(pair + 1)};
  }

  const MatrixTiles& matrix_;
  uint32_t thread_;
  uint32_t codes_;
  uint32_t scales_;
  uint32_t zero_points_ = 0;
};

}  // namespace moeq::cuda

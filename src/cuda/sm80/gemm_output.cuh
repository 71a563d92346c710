// The GEMM's epilogue: from a warp's totals to memory, 16 tokens at a time.
#pragma once

#include "cuda/common/biases.cuh"
#include "cuda/sm80/gemm_ring.cuh"

namespace moeq::cuda::sm80 {

inline constexpr int kFragments = 2;  // Of a warp.

// The pair of a tile's rows that a lane has in a fragment. Transposed, lane 4t + c then has token
// t's outputs of pairs 4c to 4c + 3, and a warp stores whole sectors.
//
//   lane / 4        0  1  2  3  4  5  6   7     The second warp of a tile has 16 more.
//   fragment 0      0  1  4  5  8  9  12  13
//   fragment 1      2  3  6  7  10 11 14  15
__device__ __forceinline__ int own_pair(int fragment) {
  return static_cast<int>((threadIdx.x % 64 / 8 * 4) + (threadIdx.x / 4 % 2)) + (2 * fragment);
}

template <class Decoder>
class ItemOutput {
 public:
  using Totals = TotalOf<Decoder>[2][kFragments][4];

  // `stage` is the item's last.
  __device__ __forceinline__ ItemOutput(const GemmArgs& args, const Work& work,
                                        const std::byte* block, uint32_t stage,
                                        const TileReader<Decoder> (&readers)[kFragments])
      : args_(args), work_(work), row_tile_(work.first_row_tile + own_row_tile()) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      row_scales_[i] = Decoder::kCodec == Codec::TwoLevel
                           ? unpack_bf16(readers[i].load_row_scales(block, row_tile_))
                           : readers[i].row_scales(stage);
    }
    if (args.epilogue.first_bias < 0) return;
#pragma unroll
    for (int i = 0; i < kFragments; ++i)
      biases_[i] = load_biases(args.epilogue, args.matrix.gated, block, row_tile_, own_pair(i));
  }

  [[nodiscard]] __device__ bool exists() const {
    return __any_sync(kAllLanes, row_tile_ < args_.matrix.row_tiles);
  }

  __device__ __forceinline__ void store(const Totals& totals, int first_token) const {
    float2 pairs[8];
#pragma unroll
    for (int eight = 0; eight < 2; ++eight) {
      float2 of_tokens = {1, 1};
      if (!kHasGroupScales<Decoder> && args_.scales_tokens) {
        of_tokens = load_shared_floats(shared_start() + (4 * (first_token + (8 * eight))) +
                                       (8 * (threadIdx.x % 4)));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto& four = totals[eight][i / 2];
        const float scale = i % 2 == 0 ? of_tokens.x : of_tokens.y;
        pairs[(4 * eight) + i] = {
            __fmul_rn(static_cast<float>(four[i % 2]) * row_scales_[i / 2].x, scale),
            __fmul_rn(static_cast<float>(four[2 + (i % 2)]) * row_scales_[i / 2].y, scale)};
      }
    }
    finish(pairs, args_.epilogue, args_.matrix.gated, [&](int i) { return biases_[i / 2 % 2]; });
    if (args_.has_aligned_fours) {
      store_fours(pairs, first_token);
    } else {
      store_one_by_one(pairs, first_token);
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int first_column() const {
    return row_tile_ * (args_.matrix.gated ? kTilePairs : kTileRows);
  }

  [[nodiscard]] __device__ __forceinline__ uint32_t pack(float low, float high) const {
    return args_.output.dtype == DType::Float16 ? pack_fp16(low, high) : pack_bf16(low, high);
  }

  // pairs[4e + 2f + t] is of fragment f, and of the lane's token t among the e-th eight.
  __device__ __forceinline__ void store_fours(const float2 (&pairs)[8], int first_token) const {
    const GemmOutput& output = args_.output;
    const auto token = static_cast<int>(first_token + (threadIdx.x % 32 / 4));
    const auto column =
        static_cast<int>(first_column() + (threadIdx.x % 64 / 32 * 16) + (threadIdx.x % 4 * 4));
    auto* target = static_cast<std::uint16_t*>(output.data) +
                   (int64_t{work_.first_row + token} * output.pitch) + column;
    const std::uint64_t policy = store_policy(output.stays_in_cache);
    const auto store_rows = [&](float float2::* row, int offset) {
#pragma unroll
      for (int eight = 0; eight < 2; ++eight) {
        const float2* four = pairs + (4 * eight);
        store_global_8_if(token + (8 * eight) < work_.rows && column + offset < output.columns,
                          target + (8 * eight * output.pitch) + offset,
                          {transposed(pack(four[0].*row, four[1].*row)),
                           transposed(pack(four[2].*row, four[3].*row))},
                          policy);
      }
    };
    store_rows(&float2::x, 0);
    if (!args_.matrix.gated) store_rows(&float2::y, kTilePairs);
  }

  // A gated matrix never needs this.
  __device__ __forceinline__ void store_one_by_one(const float2 (&pairs)[8],
                                                   int first_token) const {
    const GemmOutput& output = args_.output;
#pragma unroll 1
    for (int i = 0; i < 16; ++i) {
      float value = 0;
#pragma unroll
      for (int j = 0; j < 16; ++j) {
        if (i == j) value = j < 8 ? pairs[j % 8].x : pairs[j % 8].y;
      }
      const auto token =
          static_cast<int>(first_token + (i / 4 % 2 * 8) + (2 * (threadIdx.x % 4)) + (i % 2));
      const int column = first_column() + own_pair(i / 2 % 2) + (i / 8 * kTilePairs);
      if (token >= work_.rows || column >= output.columns) continue;
      const int64_t index = (int64_t{work_.first_row + token} * output.pitch) + column;
      if (output.dtype == DType::Float32) {
        static_cast<float*>(output.data)[index] = value;
      } else {
        static_cast<std::uint16_t*>(output.data)[index] =
            static_cast<std::uint16_t>(pack(value, 0));
      }
    }
  }

  const GemmArgs& args_;
  const Work& work_;
  int row_tile_;
  float2 row_scales_[kFragments] = {};
  float2 biases_[kFragments] = {};
};

}  // namespace moeq::cuda::sm80

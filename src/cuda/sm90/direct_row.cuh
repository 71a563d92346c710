// Rotates and quantizes one row into shared memory, with all of a CTA's multiplying threads.
//
// Only latency counts here, so a thread takes just 8 values at a time, and a warp 256:
//
//   column bit    0 1 2    3         4 5         6         7
//   lies in       value    lane 4    lane 1 2    lane 8    lane 16
//
// The arithmetic and its order are those of rows.cuh, and so are the bits.
#pragma once

#include "cuda/common/choices.cuh"
#include "cuda/common/quantizer.cuh"
#include "cuda/common/rotation.cuh"
#include "cuda/sm90/kernels.hpp"
#include "cuda/sm90/ptx.cuh"

namespace moeq::cuda::sm90 {

template <Codec kCodec, int kThreads>
class DirectRow {
  static constexpr bool kIsWide = planes_per_tile(operand_of(kCodec)) == 2;
  static constexpr bool kPerGroup = kCodec == Codec::Fp8Block;
  static constexpr int kValues = 8;
  static constexpr int kStride = kValues * kThreads;

 public:
  __device__ __forceinline__ DirectRow(const DirectArgs& args, int choice)
      : args_(args), choice_(choice) {
    const auto thread = static_cast<int>(threadIdx.x);
    const bool reads_x = args.hidden == nullptr;
    source_ = static_cast<const std::uint16_t*>(reads_x ? args.batch.x : args.hidden) +
              (reads_x ? int64_t{choice / args.batch.top_k} * args.format.columns
                       : int64_t{choice} * args.pitch);
    column_ = (thread / 8 * 64) + (thread % 4 * 16) + (thread / 4 % 2 * 8);
  }

  __device__ __forceinline__ void quantize() const {
    const int end = args_.matrix.column_tiles * kTileColumns;
    // Whole warps take part, since they shuffle.
    const int warp_column = column_ & -256;
    float values[kValues];
    uint32_t largest = 0;
    if constexpr (!kPerGroup) {
#pragma unroll 1
      for (int first = 0; first + warp_column < end; first += kStride) {
        load(values, first);
        largest = max(largest, __float_as_uint(largest_in_thread(values)));
      }
      largest = largest_in_cta(largest);
    }

#pragma unroll 1
    for (int first = 0; first + warp_column < end; first += kStride) {
      // A short row is still in the registers.
      if (kPerGroup || end > kStride) load(values, first);
      if constexpr (kPerGroup) largest = largest_in_group(values);
      const Quantizer quantizer(__uint_as_float(largest), args_.format, 0.0F);
      quantizer.divide(values, args_.format, args_.hidden == nullptr);
      if (first + column_ < end) store(values, first + column_, quantizer.scale);
    }
    fence_async_proxy();
    sync_threads(1, kThreads);
  }

 private:
  __device__ __forceinline__ void load(float (&values)[kValues], int first) const {
    uint4 eight{};
    if (first + column_ < args_.format.columns) {
      eight = *reinterpret_cast<const uint4*>(source_ + first + column_);
    }
    const uint32_t pairs[] = {eight.x, eight.y, eight.z, eight.w};
    if (args_.format.hadamard_block == 1) {
      widen_pairs(pairs, values, args_.hidden == nullptr ? args_.batch.dtype : DType::BFloat16);
      if (!args_.weighs_rows) return;
      const float weight = early_weight_of(args_.batch, choice_);
#pragma unroll
      for (float& value : values) value *= weight;
      return;
    }
    rotation_.start(pairs, values);
    butterfly_in_thread<2>(values);
    butterflies_across_lanes(values, 4, args_.format.hadamard_block / kValues);
  }

  static __device__ __forceinline__ uint32_t largest_in_cta(uint32_t in_thread) {
    const uint32_t maxima = shared_start() + DirectLayout::kMaxima;
    const uint32_t in_warp = __reduce_max_sync(kAllLanes, in_thread);
    if (threadIdx.x % 32 == 0) store_shared_4(maxima + (threadIdx.x / 32 * 4), in_warp);
    sync_threads(1, kThreads);
    return __reduce_max_sync(
        kAllLanes, load_shared_4(maxima + (4 * min(threadIdx.x % 32, kThreads / 32 - 1))));
  }

  static __device__ __forceinline__ uint32_t largest_in_group(const float (&values)[kValues]) {
    const uint32_t half_warp = 0xFFFFU << (threadIdx.x & 16);
    return __reduce_max_sync(half_warp, __float_as_uint(largest_in_thread(values)));
  }

  __device__ __forceinline__ void store(const float (&values)[kValues], int column,
                                        float scale) const {
    const uint32_t row = shared_start() + args_.layout.row_offset;
    std::conditional_t<kIsWide, uint2, uint32_t> fours[2];
    pack_values<kIsWide>(values, args_.format, [&](int i, auto packed) { fours[i] = packed; });
    if constexpr (kIsWide) {
      const uint32_t target = row + (column / 16 * 32) + (column % 16);
      store_shared_8(target, {fours[0].x, fours[1].x});
      store_shared_8(target + 16, {fours[0].y, fours[1].y});
    } else {
      store_shared_8(row + column, {fours[0], fours[1]});
    }
    if (column == 0) {
      store_shared_4(shared_start() + DirectLayout::kRowScale,
                     __float_as_uint(kPerGroup ? 1.0F : scale));
    }
    if (kPerGroup && column % kTileColumns == 0) {
      store_shared_4(shared_start() + DirectLayout::kGroupScales + (column / kTileColumns * 4),
                     __float_as_uint(scale));
    }
  }

  const DirectArgs& args_;
  int choice_;
  const std::uint16_t* source_;
  int column_;
  TensorRotation rotation_;
};

}  // namespace moeq::cuda::sm90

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
#include "cuda/common/product.hpp"
#include "cuda/common/quantizer.cuh"
#include "cuda/common/rotation.cuh"
#include "cuda/common/row_room.hpp"

namespace moeq::cuda {

inline constexpr int kWholeCta = 0;  // For kThreads.

// With kIsCopied, the row is first copied to shared memory. Few threads then wait for it only once.
template <class Decoder, int kThreads, bool kIsGeneral, bool kIsCopied = false>
class DirectRow {
  static constexpr bool kIsWide = planes_per_tile(Decoder::kOperand) == 2;
  static constexpr bool kPerGroup = Decoder::kCodec == Codec::Fp8Block;
  static constexpr int kValues = 8;

  static __device__ __forceinline__ int threads() {
    return kThreads == kWholeCta ? static_cast<int>(blockDim.x) : kThreads;
  }
  static __device__ __forceinline__ int stride() { return kValues * threads(); }

 public:
  // It reads nothing that the previous kernel writes. Only a general one needs the expert's block.
  __device__ __forceinline__ DirectRow(const DirectProduct& args, const RowRoom& room, int choice,
                                       const std::byte* block)
      : args_(args), room_(room) {
    const auto thread = static_cast<int>(threadIdx.x);
    source_ = source_of(args, choice);
    column_ = (thread / 8 * 64) + (thread % 4 * 16) + (thread / 4 % 2 * 8);
    if constexpr (kIsGeneral) {
      const InputFormat& format = args.format;
      if (format.scaling == ActivationScaling::Static)
        static_scale_ = __ldcg(reinterpret_cast<const float*>(block + format.scale_offset));
      if (args.weighs_rows) weight_ = early_weight_of(args.batch, choice);
      if (format.order_offset < 0) return;
      order_ = reinterpret_cast<const int*>(block + format.order_offset);
      prefetch_line(order_ + min(32 * thread, format.columns - 1));
    }
  }

  // As copies that the threads must all have waited for, before they quantize.
  static __device__ __forceinline__ void start_copies(const DirectProduct& args,
                                                      const RowRoom& room, int choice) {
    const std::uint16_t* source = source_of(args, choice);
#pragma unroll 1
    for (auto column = static_cast<int>(kValues * threadIdx.x); column < args.format.columns;
         column += stride())
      start_copy_16(shared_start() + room.raw_offset + (2 * column), source + column);
  }

  // The threads must then meet, before they read the row.
  __device__ __forceinline__ void quantize() const {
    const int end = args_.matrix.column_tiles * kTileColumns;
    // Whole warps take part, since they shuffle.
    const int warp_column = column_ & -kWarpColumns;
    float values[kValues];
    uint32_t largest = 0;
    if constexpr (!kPerGroup) {
#pragma unroll 1
      for (int first = 0; first + warp_column < end; first += stride()) {
        load(values, first, false);
        largest = max(largest, __float_as_uint(largest_in_thread(values)));
      }
      largest = largest_in_cta(largest);
    }

#pragma unroll 1
    for (int first = 0; first + warp_column < end; first += stride()) {
      // A short row is still in the registers.
      if (kPerGroup || end > stride() || is_reordered()) load(values, first, is_reordered());
      if constexpr (kPerGroup) largest = largest_in_group(values);
      const Quantizer quantizer(__uint_as_float(largest), args_.format, static_scale_);
      quantizer.divide(values, args_.format, args_.reads_x());
      if (first + column_ < end) store(values, first + column_, quantizer.scale);
    }
  }

 private:
  static __device__ __forceinline__ const std::uint16_t* source_of(const DirectProduct& args,
                                                                   int choice) {
    const bool reads_x = args.reads_x();
    return static_cast<const std::uint16_t*>(reads_x ? args.batch.x : args.hidden) +
           (reads_x ? int64_t{choice / args.batch.top_k} * args.format.columns
                    : int64_t{choice} * args.pitch);
  }

  [[nodiscard]] __device__ __forceinline__ bool is_reordered() const {
    return kIsGeneral && order_ != nullptr;
  }

  __device__ __forceinline__ void load(float (&values)[kValues], int first, bool gathers) const {
    const int column = first + column_;
    if (kIsGeneral && args_.format.hadamard_block > kWarpColumns) {
      load_long_block(values, column);
    } else {
      const uint4 eight = gathers ? gather(column) : read(column);
      if (!kIsCopied && is_reordered() && !gathers && column < args_.format.columns)
        store_shared_16(raw_row() + (2 * column), eight);
      widen(values, eight);
    }
    if constexpr (kIsGeneral) {
#pragma unroll
      for (float& value : values) value *= weight_;
    }
  }

  [[nodiscard]] __device__ __forceinline__ uint32_t raw_row() const {
    return shared_start() + room_.raw_offset;
  }

  [[nodiscard]] __device__ __forceinline__ uint4 read(int column) const {
    if (column >= args_.format.columns) return {};
    return kIsCopied ? load_shared_16(raw_row() + (2 * column))
                     : *reinterpret_cast<const uint4*>(source_ + column);
  }

  // From where the search for the largest has left them. From the cache it takes microseconds.
  [[nodiscard]] __device__ __forceinline__ uint4 gather(int column) const {
    if (column >= args_.format.columns) return {};
    const int4 low = __ldcg(reinterpret_cast<const int4*>(order_ + column));
    const int4 high = __ldcg(reinterpret_cast<const int4*>(order_ + column + 4));
    const auto pair = [&](int a, int b) {
      return load_shared_2(raw_row() + (2 * a)) | (load_shared_2(raw_row() + (2 * b)) << 16);
    };
    return {pair(low.x, low.y), pair(low.z, low.w), pair(high.x, high.y), pair(high.z, high.w)};
  }

  __device__ __forceinline__ void rotate_in_warp(float (&values)[kValues], uint4 eight,
                                                 int block) const {
    const uint32_t pairs[] = {eight.x, eight.y, eight.z, eight.w};
    rotation_.start(pairs, values);
    butterfly_in_thread<2>(values);
    butterflies_across_lanes(values, 4, block / kValues);
  }

  __device__ __forceinline__ void widen(float (&values)[kValues], uint4 eight) const {
    if (args_.format.hadamard_block > 1)
      return rotate_in_warp(values, eight, args_.format.hadamard_block);
    const uint32_t pairs[] = {eight.x, eight.y, eight.z, eight.w};
    widen_pairs(pairs, values, args_.reads_x() ? args_.batch.dtype : DType::BFloat16);
  }

  // Each warp rotates all two or four parts of its block, and so needs nothing from the others.
  __device__ __forceinline__ void load_long_block(float (&values)[kValues], int column) const {
    const int block = args_.format.hadamard_block;
    const auto sign = [&](int bit) { return (column & bit) != 0 ? -1.0F : 1.0F; };
#pragma unroll 1
    for (int half = 0; half < block; half += 2 * kWarpColumns) {
      const int first = (column & -block) + half + (column % kWarpColumns);
      const uint4 raw[] = {read(first), read(first + kWarpColumns)};
      float parts[2][kValues];
      rotate_in_warp(parts[0], raw[0], kWarpColumns);
      rotate_in_warp(parts[1], raw[1], kWarpColumns);
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        const float both = fmaf(sign(kWarpColumns), parts[1][i], parts[0][i]);
        values[i] = half == 0 ? both : fmaf(sign(2 * kWarpColumns), both, values[i]);
      }
    }
  }

  static __device__ __forceinline__ uint32_t largest_in_cta(uint32_t in_thread) {
    const uint32_t maxima = shared_start() + RowRoom::kMaxima;
    const uint32_t in_warp = __reduce_max_sync(kAllLanes, in_thread);
    if (threadIdx.x % 32 == 0) store_shared_4(maxima + (threadIdx.x / 32 * 4), in_warp);
    sync_threads(1, threads());
    return __reduce_max_sync(
        kAllLanes, load_shared_4(maxima + (4 * min(threadIdx.x % 32, threads() / 32 - 1))));
  }

  static __device__ __forceinline__ uint32_t largest_in_group(const float (&values)[kValues]) {
    const uint32_t half_warp = 0xFFFFU << (threadIdx.x & 16);
    return __reduce_max_sync(half_warp, __float_as_uint(largest_in_thread(values)));
  }

  __device__ __forceinline__ void store(const float (&values)[kValues], int column,
                                        float scale) const {
    const uint32_t row = shared_start() + room_.row_offset;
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
      store_shared_4(shared_start() + RowRoom::kRowScale,
                     __float_as_uint(kPerGroup ? 1.0F : scale));
    }
    if (kPerGroup && column % kTileColumns == 0) {
      store_shared_4(shared_start() + RowRoom::kGroupScales + (column / kTileColumns * 4),
                     __float_as_uint(scale));
    }
  }

  const DirectProduct& args_;
  const RowRoom& room_;
  const std::uint16_t* source_;
  int column_;
  TensorRotation rotation_;
  float static_scale_ = 0;
  float weight_ = 1;
  const int* order_ = nullptr;
};

}  // namespace moeq::cuda

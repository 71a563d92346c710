// Loading, rotating and quantizing rows of activations.
//
// A team of whole warps holds one row in registers, 32 values to a thread. Four neighbouring
// threads cover 128 columns: thread q has columns 16q to 16q + 15 and the same 64 further on, so
// that each of their stores fills whole sectors.
#pragma once

#include "cuda/common/quantizer.cuh"
#include "cuda/common/rotation.cuh"

namespace moeq::cuda {

inline constexpr int kValuesPerThread = 32;
inline constexpr int kMaxRowThreads = 1024;
static_assert(kMaxColumns == int64_t{kValuesPerThread} * kMaxRowThreads);

constexpr int team_threads(int columns) {
  return static_cast<int>(round_up(ceil_div(columns, kValuesPerThread), 32));
}

struct Team {
  __device__ explicit Team(int columns)
      : size(team_threads(columns)),
        index(static_cast<int>(threadIdx.x) / size),
        count(static_cast<int>(blockDim.x) / size),
        rank(static_cast<int>(threadIdx.x) - (index * size)) {}

  [[nodiscard]] __device__ int column(int value) const {
    return (rank / 4 * 128) + (rank % 4 * 16) + (value / 16 * 64) + (value % 16);
  }

  int size;
  int index;  // Among the CTA's teams.
  int count;
  int rank;  // Of this thread in its team.
};

// The thread's share of a row of 16-bit values, as stored.
struct RawRow {
  // Columns past the end read as zero. The row is aligned to 16 bytes, and so is its end.
  __device__ __forceinline__ void load_aligned(const Team& team, const void* row, int columns) {
    const auto* source = static_cast<const uint4*>(row) + (team.column(0) / 8);
#pragma unroll
    for (int i = 0; i < kValuesPerThread / 8; ++i) {
      uint4 eight{};
      if (team.column(8 * i) < columns) eight = source[(i / 2 * 8) + (i % 2)];
      memcpy(pairs + (4 * i), &eight, sizeof(eight));
    }
  }

  // `order`, if set, names the column that each one comes from.
  __device__ __forceinline__ void load(const Team& team, const void* row, int columns,
                                       const int* order = nullptr) {
    if (order == nullptr && (reinterpret_cast<std::uintptr_t>(row) % 16 | columns % 8) == 0) {
      load_aligned(team, row, columns);
      return;
    }
    const auto* source = static_cast<const std::uint16_t*>(row);
    const auto one = [&](int value) -> uint32_t {
      const int column = team.column(value);
      if (column >= columns) return 0;
      return source[order != nullptr ? order[column] : column];
    };
#pragma unroll
    for (int i = 0; i < kValuesPerThread / 2; ++i) pairs[i] = one(2 * i) | (one((2 * i) + 1) << 16);
  }

  uint32_t pairs[kValuesPerThread / 2] = {};
};

// Like RawRow, for a row of fp32.
__device__ __forceinline__ void load_floats(float (&values)[kValuesPerThread], const Team& team,
                                            const float* row, int columns, const int* order) {
#pragma unroll
  for (int i = 0; i < kValuesPerThread; ++i) {
    const int column = team.column(i);
    values[i] = 0.0F;
    if (column < columns) values[i] = row[order != nullptr ? order[column] : column];
  }
}

// The Hadamard transform, not normalized. Each bit of the column number is one round of
// butterflies:
//
//   column bit    0 1 2 3    4 5       6         7 8 9
//   lies in       value      lane      value     lane
__device__ __forceinline__ void rotate(float (&values)[kValuesPerThread], int block) {
  if (block > 1) butterfly_in_thread<1>(values);
  if (block > 2) butterfly_in_thread<2>(values);
  if (block > 4) butterfly_in_thread<4>(values);
  if (block > 8) butterfly_in_thread<8>(values);
  if (block > 64) butterfly_in_thread<16>(values);
  butterflies_across_lanes(values, 1, block > 64 ? block / 32 : block / 16);
}

// The same for bf16 values and the blocks that TensorRotation takes, at a third of the
// instructions.
__device__ __forceinline__ void rotate(const TensorRotation& rotation, const RawRow& raw,
                                       float (&values)[kValuesPerThread], int block) {
#pragma unroll
  for (int i = 0; i < kValuesPerThread; i += 8) rotation.start(raw.pairs + (i / 2), values + i);
  butterfly_in_thread<2>(values);
  butterfly_in_thread<8>(values);
  if (block > 64) butterfly_in_thread<16>(values);
  butterflies_across_lanes(values, 4, block / 32);
}

// The largest magnitude of the row, or of the thread's 128 columns. It is not finite if any value
// is not. Every thread of the team must call this, with `round` counting the calls.
__device__ __forceinline__ float largest_magnitude(const float (&values)[kValuesPerThread],
                                                   const Team& team, bool per_group, int barrier,
                                                   int round) {
  float largest = largest_in_thread(values);
  if (per_group) {
    largest = max_or_nan(largest, __shfl_xor_sync(kAllLanes, largest, 1));
    return max_or_nan(largest, __shfl_xor_sync(kAllLanes, largest, 2));
  }

  uint32_t bits = __reduce_max_sync(kAllLanes, __float_as_uint(largest));
  if (team.size > 32) {
    __shared__ uint32_t of_warp[2][kMaxRowThreads / 32];
    const int lane = team.rank % 32;
    if (lane == 0) of_warp[round % 2][threadIdx.x / 32] = bits;
    sync_threads(barrier, team.size);
    const int warps = team.size / 32;
    bits = __reduce_max_sync(kAllLanes,
                             lane < warps ? of_warp[round % 2][(team.index * warps) + lane] : 0);
  }
  return __uint_as_float(bits);
}

// Where the thread's chunks of row 0 go, after QuantizedRow's trade: to two planes.
template <bool kWide>
struct RowTarget {
  __device__ RowTarget(const Team& team, const InputFormat& format, const Activations& output)
      : stays_in_cache(output.stays_in_cache) {
    const int column_tile = team.rank / 4;
    const int q = team.rank % 4;
    const int plane = kWide ? 2 * column_tile : column_tile & -2;
    const auto exists = [&](int index) {
      return index * (kWide ? 64 : 128) < round_up(format.columns, 128);
    };
    const int64_t bytes = int64_t{output.rows} * kPlaneRowBytes;
    chunk = kWide ? (q / 2 * 4) + (q % 2) : team.rank % 8;
    if (exists(plane)) planes = output.planes + (plane * bytes);
    if (exists(plane + 1)) plane_bytes = bytes;
    const bool leads = format.scaling == ActivationScaling::PerGroup ? q == 0 : team.rank == 0;
    if (leads && column_tile * kTileColumns < format.columns) {
      scales = output.scales + (int64_t{column_tile} * output.rows);
    }
  }

  std::byte* planes = nullptr;  // Null past the row's end.
  int64_t plane_bytes = 0;      // To the second plane; zero if that is past the end.
  float* scales = nullptr;      // Null unless this thread writes one.
  int chunk;
  bool stays_in_cache;
};

// The thread's share of a row as the tensor cores take it.
template <bool kWide>
class QuantizedRow {
 public:
  // All lanes of the warp must call this.
  __device__ __forceinline__ QuantizedRow(float (&values)[kValuesPerThread], float largest,
                                          const InputFormat& format, float static_scale,
                                          bool minds_ties) {
    const Quantizer quantizer(largest, format, static_scale);
    scale_ = quantizer.scale;
    quantizer.divide(values, format, minds_ties);
    pack_values<kWide>(values, format, [&](int four, auto packed) {
      if constexpr (kWide) {
        words_[(four / 4 * 8) + (four % 4)] = packed.x;
        words_[(four / 4 * 8) + (four % 4) + 4] = packed.y;
      } else {
        words_[four] = packed;
      }
    });
    trade_halves();
  }

  [[nodiscard]] __device__ float scale() const { return scale_; }

  __device__ __forceinline__ void store(const RowTarget<kWide>& target, int row) const {
    if (target.planes == nullptr) return;
    std::byte* start = target.planes + (int64_t{row} * kPlaneRowBytes);
    const uint32_t first = 16 * (target.chunk ^ (row & 7));
    const std::uint64_t policy = store_policy(target.stays_in_cache);
    store_global_16(start + first, words_, policy);
    if constexpr (kWide) {
      store_global_16(start + (first ^ 32), words_ + 4, policy);
      store_global_16(start + target.plane_bytes + first, words_ + 8, policy);
      store_global_16(start + target.plane_bytes + (first ^ 32), words_ + 12, policy);
    } else if (target.plane_bytes != 0) {
      store_global_16(start + target.plane_bytes + first, words_ + 4, policy);
    }
    if (target.scales != nullptr) target.scales[row] = scale_;
  }

 private:
  // A thread's chunks come in pairs. Of two lanes, the lower takes both first chunks and the upper
  // both second ones, so that a store fills whole sectors of a wide row, and whole lines of others.
  __device__ __forceinline__ void trade_halves() {
    constexpr int kDistance = kWide ? 1 : 4;
    const bool is_upper = (threadIdx.x & kDistance) != 0;
#pragma unroll
    for (int i = 0; i < (kWide ? 8 : 4); ++i) {
      uint32_t& first = words_[(i / 4 * 8) + (i % 4)];
      uint32_t& second = words_[(i / 4 * 8) + (i % 4) + 4];
      const uint32_t traded = __shfl_xor_sync(kAllLanes, is_upper ? first : second, kDistance);
      first = is_upper ? traded : first;
      second = is_upper ? second : traded;
    }
  }

  uint32_t words_[kWide ? 16 : 8];
  float scale_;
};

}  // namespace moeq::cuda

// Loading, rotating and quantizing rows of activations.
//
// A team of whole warps holds one row in registers, 32 values to a thread. Four neighbouring
// threads cover 128 columns: thread q has columns 16q to 16q + 15 and the same 64 further on, so
// that each of their stores fills whole sectors.
#pragma once

#include <cfloat>

#include "cuda/kernels.hpp"
#include "cuda/ptx.cuh"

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
  int index;  // Among the block's teams.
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

  __device__ __forceinline__ void widen(float (&values)[kValuesPerThread], DType dtype) const {
    const auto with = [&](const auto& unpack) {
#pragma unroll
      for (int i = 0; i < kValuesPerThread / 2; ++i) {
        const float2 pair = unpack(pairs[i]);
        values[2 * i] = pair.x;
        values[(2 * i) + 1] = pair.y;
      }
    };
    if (dtype == DType::Float16) {
      with([](uint32_t pair) { return unpack_fp16(pair); });
    } else {
      with([](uint32_t pair) { return unpack_bf16(pair); });
    }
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

template <int kDistance>
__device__ __forceinline__ void butterfly_in_thread(float (&values)[kValuesPerThread]) {
#pragma unroll
  for (int i = 0; i < kValuesPerThread; ++i) {
    if ((i & kDistance) != 0) continue;
    const float sum = values[i] + values[i + kDistance];
    values[i + kDistance] = values[i] - values[i + kDistance];
    values[i] = sum;
  }
}

__device__ __forceinline__ void butterflies_across_lanes(float (&values)[kValuesPerThread],
                                                         int first_distance, int lanes) {
#pragma unroll 1
  for (int distance = first_distance; distance < lanes; distance *= 2) {
    const float sign = (threadIdx.x & distance) != 0 ? -1.0F : 1.0F;
#pragma unroll
    for (float& value : values) {
      value = fmaf(sign, value, __shfl_xor_sync(kAllLanes, value, distance));
    }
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

// The same for bf16 values and blocks of 64 or more, at a third of the instructions. A row of an
// mma operand is four values in each of four lanes, so a product with the 16 x 16 Hadamard matrix
// widens them and does the rounds of column bits 0, 1, 4 and 5.
class TensorRotation {
 public:
  static constexpr int kSmallestBlock = 64;

  // The lane's entries of the matrix's first quarter: rows 2c and 2c + 1 of column lane / 4.
  __device__ TensorRotation() {
    const uint32_t column = threadIdx.x % 32 / 4;
    const auto sign = [&](uint32_t row) { return (__popc(row & column) % 2) << 15; };
    ones_ = 0x3F803F80 | sign(2 * (threadIdx.x % 4)) | (sign((2 * (threadIdx.x % 4)) + 1) << 16);
  }

  __device__ __forceinline__ void apply(const RawRow& raw, float (&values)[kValuesPerThread],
                                        int block) const {
#pragma unroll
    for (int i = 0; i < kValuesPerThread; i += 8) {
      const uint32_t* pairs = raw.pairs + (i / 2);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float4 sums = multiply_bf16({pairs[0], pairs[2], pairs[1], pairs[3]},
                                          {ones_, half == 0 ? ones_ : ones_ ^ 0x80008000});
        float* target = values + i + (2 * half);
        target[0] = sums.x;
        target[1] = sums.y;
        target[4] = sums.z;
        target[5] = sums.w;
      }
    }
    butterfly_in_thread<4>(values);
    butterfly_in_thread<8>(values);
    if (block > 64) butterfly_in_thread<16>(values);
    butterflies_across_lanes(values, 4, block / 32);
  }

 private:
  uint32_t ones_;
};

// The largest magnitude of the row, or of the thread's 128 columns. It is not finite if any value
// is not. Every thread of the block must call this, with `round` counting the calls.
__device__ __forceinline__ float largest_magnitude(const float (&values)[kValuesPerThread],
                                                   const Team& team, bool per_group, int round) {
  float four[4] = {};
#pragma unroll
  for (int i = 0; i < kValuesPerThread; ++i)
    four[i % 4] = max_or_nan(four[i % 4], fabsf(values[i]));
  float largest = max_or_nan(max_or_nan(four[0], four[1]), max_or_nan(four[2], four[3]));
  if (per_group) {
    largest = max_or_nan(largest, __shfl_xor_sync(kAllLanes, largest, 1));
    return max_or_nan(largest, __shfl_xor_sync(kAllLanes, largest, 2));
  }
  // As integers, magnitudes keep their order and NaN is the largest.
  uint32_t bits = __reduce_max_sync(kAllLanes, __float_as_uint(largest));
  if (team.size > 32) {
    __shared__ uint32_t of_warp[2][kMaxRowThreads / 32];
    const int lane = team.rank % 32;
    if (lane == 0) of_warp[round % 2][threadIdx.x / 32] = bits;
    __syncthreads();
    const int warps = team.size / 32;
    bits = __reduce_max_sync(kAllLanes,
                             lane < warps ? of_warp[round % 2][(team.index * warps) + lane] : 0);
  }
  return __uint_as_float(bits);
}

// Where the thread's share of row 0 goes. The pointers are null if it has none.
struct RowTarget {
  __device__ RowTarget(const Team& team, const InputFormat& format, const Activations& output)
      : plane_bytes(int64_t{output.rows} * kPlaneRowBytes) {
    const int column_tile = team.rank / 4;
    const int q = team.rank % 4;
    const int planes_each = planes_per_tile(format.operand);
    chunk = planes_each == 2 ? (q / 2 * 4) + (q % 2) : q;
    if (column_tile * kTileColumns >= format.columns) return;
    planes = output.planes + (planes_each * column_tile * plane_bytes);
    if (format.scaling == ActivationScaling::PerGroup ? q == 0 : team.rank == 0) {
      scales = output.scales + (int64_t{column_tile} * output.rows);
    }
  }

  int64_t plane_bytes;
  std::byte* planes = nullptr;
  float* scales = nullptr;
  int chunk;
};

// The thread's share of a row as the tensor cores take it.
template <bool kWide>
class QuantizedRow {
 public:
  // `values` are the true ones times the format's gain. Ties matter only where they are exact,
  // which the results of a GEMM are not. All lanes of the warp must call this.
  __device__ __forceinline__ QuantizedRow(float (&values)[kValuesPerThread], float largest,
                                          const InputFormat& format, float static_scale,
                                          bool minds_ties) {
    float step = 1.0F;
    if (format.scaling == ActivationScaling::Static) {
      step = static_scale * format.gain;
    } else if (format.type != ActivationType::Unquantized) {
      step = largest / (format.type == ActivationType::Fp8 ? 448.0F : 127.5F);
    } else if (format.operand == Operand::Half) {
      // A power of two that puts the largest value at the top of fp16's range. That is exact for
      // fp16 values, and for bf16 values down to 2^-32 of the largest.
      step = __uint_as_float(__float_as_uint(largest) & 0x7F800000) * 0x1p-14F;
    }
    step = fmaxf(step, FLT_MIN);
    // A row that is not finite must not come out as a plausible one.
    scale_ = largest <= FLT_MAX ? step * format.scale_factor : __uint_as_float(0x7FC00000);

    const float reciprocal = __frcp_rn(step);
    if (minds_ties && format.type != ActivationType::Unquantized) {
      // One correction makes the product with the reciprocal the rounded quotient, so that ties
      // fall as they do in the reference.
#pragma unroll
      for (float& value : values) {
        const float estimate = value * reciprocal;
        value = fmaf(fmaf(-estimate, step, value), reciprocal, estimate);
      }
    } else {
#pragma unroll
      for (float& value : values) value *= reciprocal;
    }
    pack(values, format);
    if constexpr (kWide) trade_halves();
  }

  [[nodiscard]] __device__ float scale() const { return scale_; }

  __device__ __forceinline__ void store(const RowTarget& target, int row) const {
    if (target.planes == nullptr) return;
    std::byte* start = target.planes + (int64_t{row} * kPlaneRowBytes);
    const uint32_t first = 16 * (target.chunk ^ (row & 7));
    const auto put = [&](std::byte* plane, uint32_t offset, const uint32_t* words) {
      *reinterpret_cast<uint4*>(plane + offset) =
          make_uint4(words[0], words[1], words[2], words[3]);
    };
    put(start, first, words_);
    put(start, first ^ (kWide ? 32 : 64), words_ + 4);
    if constexpr (kWide) {
      put(start + target.plane_bytes, first, words_ + 8);
      put(start + target.plane_bytes, first ^ 32, words_ + 12);
    }
    if (target.scales != nullptr) target.scales[row] = scale_;
  }

 private:
  // A run of 16 wide values is a sector of two chunks. An even lane takes the first chunks of its
  // own runs and of its neighbour's, and the neighbour the second, so that stores fill sectors.
  __device__ __forceinline__ void trade_halves() {
    const bool is_odd = threadIdx.x % 2 == 1;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      uint32_t& first = words_[(i / 4 * 8) + (i % 4)];
      uint32_t& second = words_[(i / 4 * 8) + (i % 4) + 4];
      const uint32_t traded = __shfl_xor_sync(kAllLanes, is_odd ? first : second, 1);
      first = is_odd ? traded : first;
      second = is_odd ? second : traded;
    }
  }

  // A thread of the GEMM holds the weights of inputs 4c to 4c + 3 as the pairs (0, 2) and (1, 3),
  // and a 16-bit wgmma takes those for positions 2c and 8 + 2c. So the words of a run of 16 are:
  //
  //   0 2 | 4 6 | 8 10 | 12 14 | 1 3 | 5 7 | 9 11 | 13 15
  __device__ __forceinline__ void pack(const float (&values)[kValuesPerThread],
                                       const InputFormat& format) {
    const auto each_four = [&](const auto& convert) {
#pragma unroll
      for (int i = 0; i < kValuesPerThread / 4; ++i) {
        const auto converted = convert(values + (4 * i));
        if constexpr (kWide) {
          words_[(i / 4 * 8) + (i % 4)] = converted.x;
          words_[(i / 4 * 8) + (i % 4) + 4] = converted.y;
        } else {
          words_[i] = converted;
        }
      }
    };
    if constexpr (!kWide) {
      if (format.type == ActivationType::Fp8) {
        each_four([](const float* v) { return pack_fp8(v); });
      } else {
        each_four([](const float* v) { return pack_int8(v); });
      }
    } else if (format.type == ActivationType::Fp8) {
      each_four([](const float* v) { return widen_fp8(pack_fp8(v)); });
    } else if (format.type == ActivationType::Int8) {
      each_four([](const float* v) { return widen_int8(pack_int8(v)); });
    } else if (format.operand == Operand::Half) {
      each_four([](const float* v) { return uint2{pack_fp16(v[0], v[2]), pack_fp16(v[1], v[3])}; });
    } else {
      each_four([](const float* v) { return uint2{pack_bf16(v[0], v[2]), pack_bf16(v[1], v[3])}; });
    }
  }

  uint32_t words_[kWide ? 16 : 8];
  float scale_;
};

}  // namespace moeq::cuda

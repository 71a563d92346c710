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
  // Columns past the end read as zero. `order`, if set, names the column that each one comes from.
  __device__ __forceinline__ void load(const Team& team, const void* row, int columns,
                                       const int* order = nullptr) {
    const auto* source = static_cast<const std::uint16_t*>(row);
    if (order == nullptr && (reinterpret_cast<std::uintptr_t>(row) % 16 | columns % 8) == 0) {
#pragma unroll
      for (int i = 0; i < kValuesPerThread / 8; ++i) {
        uint4 eight{};
        const int column = team.column(8 * i);
        if (column < columns) eight = *reinterpret_cast<const uint4*>(source + column);
        memcpy(pairs + (4 * i), &eight, sizeof(eight));
      }
      return;
    }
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
  const int lanes = block > 64 ? block / 32 : block / 16;
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
    const float sign = (threadIdx.x & distance) != 0 ? -1.0F : 1.0F;
#pragma unroll
    for (float& value : values) {
      value = fmaf(sign, value, __shfl_xor_sync(kAllLanes, value, distance));
    }
  }
}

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

// The thread's share of a row as the tensor cores take it.
template <bool kWide>
class QuantizedRow {
 public:
  // `values` are the true ones times sqrt(hadamard_block).
  __device__ __forceinline__ QuantizedRow(float (&values)[kValuesPerThread], float largest,
                                          const InputFormat& format, float static_scale) {
    const float gain = sqrtf(static_cast<float>(format.hadamard_block));
    float step = 1.0F;
    if (format.scaling == ActivationScaling::Static) {
      step = static_scale * gain;
    } else if (format.type != ActivationType::Unquantized) {
      step = largest / (format.type == ActivationType::Fp8 ? 448.0F : 127.5F);
    } else if (format.operand == Operand::Half) {
      // A power of two that puts the largest value at the top of fp16's range. That is exact for
      // fp16 values, and for bf16 values down to 2^-32 of the largest.
      step = __uint_as_float(__float_as_uint(largest) & 0x7F800000) * 0x1p-14F;
    }
    step = fmaxf(step, FLT_MIN);
    // A row that is not finite must not come out as a plausible one.
    scale_ = largest <= FLT_MAX ? step / gain * format.correction : __uint_as_float(0x7FC00000);

    // One correction makes the product with the reciprocal the rounded quotient, so that ties
    // fall as they do in the reference.
    const float reciprocal = 1.0F / step;
#pragma unroll
    for (float& value : values) {
      const float estimate = value * reciprocal;
      value = fmaf(fmaf(-estimate, step, value), reciprocal, estimate);
    }
    pack(values, format);
  }

  __device__ __forceinline__ void store(const Team& team, const InputFormat& format,
                                        const Activations& output, int row) const {
    const int column_tile = team.rank / 4;
    const int q = team.rank % 4;
    if (column_tile * kTileColumns >= format.columns) return;
    const auto put = [&](int plane, int chunk, const uint32_t* words) {
      auto* chunks = reinterpret_cast<uint4*>(
          output.planes + (((int64_t{plane} * output.rows) + row) * kPlaneRowBytes));
      chunks[chunk ^ (row & 7)] = make_uint4(words[0], words[1], words[2], words[3]);
    };
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      if constexpr (kWide) {
        put((2 * column_tile) + run, 2 * q, words_ + (8 * run));
        put((2 * column_tile) + run, (2 * q) + 1, words_ + (8 * run) + 4);
      } else {
        put(column_tile, q + (4 * run), words_ + (4 * run));
      }
    }
    if (format.scaling == ActivationScaling::PerGroup ? q == 0 : team.rank == 0) {
      output.scales[(int64_t{column_tile} * output.rows) + row] = scale_;
    }
  }

 private:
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

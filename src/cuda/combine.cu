// The last kernel of a call: each token's weighted sum, in the order of its slots.
#include "cuda/kernels.hpp"
#include "cuda/ptx.cuh"

namespace moeq::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kColumnsPerThread = 8;
constexpr int kSlotsInFlight = 8;

constexpr int blocks_per_token(int columns) {
  return (columns + (kThreads * kColumnsPerThread) - 1) / (kThreads * kColumnsPerThread);
}

__device__ float routing_weight(const Batch& batch, int slot) {
  if (batch.weight_type == DType::Float32) return static_cast<const float*>(batch.weights)[slot];
  const uint32_t bits = static_cast<const std::uint16_t*>(batch.weights)[slot];
  return batch.weight_type == DType::Float16 ? unpack_fp16(bits).x : unpack_bf16(bits).x;
}

// The thread's columns of one row, in bf16 or fp32.
template <class Element>
struct Columns {
  __device__ __forceinline__ void load(const Element* first) {
    const auto* source = reinterpret_cast<const uint4*>(first);
#pragma unroll
    for (int i = 0; i < kWords / 4; ++i) {
      const uint4 four = __ldcs(source + i);
      memcpy(words + (4 * i), &four, sizeof(four));
    }
  }

  __device__ __forceinline__ float operator[](int column) const {
    if constexpr (kWords == kColumnsPerThread) return __uint_as_float(words[column]);
    const float2 pair = unpack_bf16(words[column / 2]);
    return column % 2 == 0 ? pair.x : pair.y;
  }

  static constexpr int kWords = kColumnsPerThread * sizeof(Element) / 4;
  uint32_t words[kWords] = {};
};

__device__ void store(const CombineArgs& args, float* y, int column,
                      const float (&sums)[kColumnsPerThread]) {
#pragma unroll
  for (int i = 0; i < kColumnsPerThread; ++i) {
    if (column + i < args.columns) y[i] = sums[i];
  }
}

__device__ void store(const CombineArgs& args, std::uint16_t* y, int column,
                      const float (&sums)[kColumnsPerThread]) {
  uint32_t pairs[kColumnsPerThread / 2];
#pragma unroll
  for (int i = 0; i < kColumnsPerThread / 2; ++i) {
    pairs[i] = args.batch.dtype == DType::Float16 ? pack_fp16(sums[2 * i], sums[(2 * i) + 1])
                                                  : pack_bf16(sums[2 * i], sums[(2 * i) + 1]);
  }
  if (column + kColumnsPerThread <= args.columns && reinterpret_cast<std::uintptr_t>(y) % 16 == 0) {
    *reinterpret_cast<uint4*>(y) = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    return;
  }
#pragma unroll
  for (int i = 0; i < kColumnsPerThread; ++i) {
    if (column + i < args.columns) y[i] = static_cast<std::uint16_t>(pairs[i / 2] >> (i % 2 * 16));
  }
}

template <class Element>
__global__ void __launch_bounds__(kThreads)
    combine_kernel(const __grid_constant__ CombineArgs args) {
  allow_next_kernel();
  const uint32_t per_token = blocks_per_token(args.columns);
  const auto token = static_cast<int>(blockIdx.x / per_token);
  const auto column =
      static_cast<int>((blockIdx.x % per_token * kThreads) + threadIdx.x) * kColumnsPerThread;
  const int top_k = args.batch.top_k;
  const int lane = static_cast<int>(threadIdx.x % 32);

  float sums[kColumnsPerThread] = {};
#pragma unroll 1
  for (int first = 0; first < top_k; first += kSlotsInFlight) {
    const bool has_slot = lane < kSlotsInFlight && first + lane < top_k;
    const int slot = (token * top_k) + first + lane;
    const int lane_row = has_slot ? __ldcg(args.row_of_slot + slot) : -1;
    const float weight = has_slot ? routing_weight(args.batch, slot) : 0.0F;
    const Element* sources[kSlotsInFlight];
#pragma unroll
    for (int i = 0; i < kSlotsInFlight; ++i) {
      const int row = __shfl_sync(kAllLanes, lane_row, i);
      sources[i] = row < 0 || column >= args.columns ? nullptr
                                                     : static_cast<const Element*>(args.rows) +
                                                           (int64_t{row} * args.pitch) + column;
    }
    wait_for_previous_kernel();

    const float row_factor = lane_row >= 0 ? __ldcg(args.factors + lane_row) : 0.0F;
    Columns<Element> loaded[kSlotsInFlight];
#pragma unroll
    for (int i = 0; i < kSlotsInFlight; ++i) {
      if (sources[i] != nullptr) loaded[i].load(sources[i]);
    }
    // A skipped slot's weight may be anything, even NaN.
    const float lane_weight = lane_row >= 0 ? weight * row_factor : 0.0F;
#pragma unroll
    for (int i = 0; i < kSlotsInFlight; ++i) {
      const float factor = __shfl_sync(kAllLanes, lane_weight, i);
#pragma unroll
      for (int j = 0; j < kColumnsPerThread; ++j) sums[j] = fmaf(factor, loaded[i][j], sums[j]);
    }
  }
  if (column >= args.columns) return;
  store(args, static_cast<Element*>(args.batch.y) + (int64_t{token} * args.columns) + column,
        column, sums);
}

}  // namespace

void launch_combine(const CombineArgs& args, cudaStream_t stream) {
  const auto kernel =
      args.batch.dtype == DType::Float32 ? combine_kernel<float> : combine_kernel<std::uint16_t>;
  launch_dependent(reinterpret_cast<const void*>(kernel), &args,
                   args.batch.tokens * blocks_per_token(args.columns), kThreads, 0, stream);
}

}  // namespace moeq::cuda

// The last kernel of a call: each token's weighted sum, in the order of its choices.

#include "cuda/common/choices.cuh"
#include "cuda/common/passes.hpp"

namespace moeq::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kChoicesInFlight = 8;

constexpr int ctas_per_token(int columns, int per_thread) {
  return (columns + (kThreads * per_thread) - 1) / (kThreads * per_thread);
}

// -1 if the choice is skipped.
__device__ int row_of(const CombineArgs& args, int choice) {
  if (args.row_of_choice != nullptr) return __ldcg(args.row_of_choice + choice);
  return early_expert_of(args.batch, choice, args.experts) < 0 ? -1 : choice;
}

// The thread's columns of one row: 16 or 4 bytes of bf16 or fp32.
template <class Element, class Vector>
struct Columns {
  static constexpr int kCount = sizeof(Vector) / sizeof(Element);

  __device__ __forceinline__ void load(const Element* first) {
    const Vector vector = __ldcs(reinterpret_cast<const Vector*>(first));
    memcpy(words, &vector, sizeof(vector));
  }

  __device__ __forceinline__ float operator[](int column) const {
    if constexpr (sizeof(Element) == 4) return __uint_as_float(words[column]);
    const float2 pair = unpack_bf16(words[column / 2]);
    return column % 2 == 0 ? pair.x : pair.y;
  }

  // Writes as many as `room`.
  static __device__ __forceinline__ void store(const float (&sums)[kCount], DType dtype, Element* y,
                                               int room) {
    Element values[kCount];
    if constexpr (sizeof(Element) == 4) {
      memcpy(values, sums, sizeof(values));
    } else {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        const uint32_t pair = dtype == DType::Float16 ? pack_fp16(sums[i], sums[i + 1])
                                                      : pack_bf16(sums[i], sums[i + 1]);
        memcpy(values + i, &pair, sizeof(pair));
      }
    }
    if (room >= kCount && reinterpret_cast<std::uintptr_t>(y) % sizeof(Vector) == 0) {
      Vector vector{};
      memcpy(&vector, values, sizeof(vector));
      *reinterpret_cast<Vector*>(y) = vector;
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < room) y[i] = values[i];
    }
  }

  uint32_t words[sizeof(Vector) / 4] = {};
};

// The bound leaves registers for all of a thread's loads to be in flight at once.
template <class Element, class Vector>
__global__ void __launch_bounds__(kThreads, 8)
    combine_kernel(const __grid_constant__ CombineArgs args) {
  constexpr int kColumnsPerThread = Columns<Element, Vector>::kCount;
  allow_next_kernel();
  const uint32_t per_token = ctas_per_token(args.columns, kColumnsPerThread);
  const auto token = static_cast<int>(blockIdx.x / per_token);
  const auto column =
      static_cast<int>((blockIdx.x % per_token * kThreads) + threadIdx.x) * kColumnsPerThread;
  const int top_k = args.batch.top_k;
  const int lane = static_cast<int>(threadIdx.x % 32);

  float sums[kColumnsPerThread] = {};
#pragma unroll 1
  for (int first = 0; first < top_k; first += kChoicesInFlight) {
    const bool has_choice = lane < kChoicesInFlight && first + lane < top_k;
    const int choice = (token * top_k) + first + lane;
    const int lane_row = has_choice ? row_of(args, choice) : -1;
    const float weight =
        has_choice && args.weighs_rows ? early_weight_of(args.batch, choice) : 1.0F;
    const Element* sources[kChoicesInFlight];
#pragma unroll
    for (int i = 0; i < kChoicesInFlight; ++i) {
      const int row = __shfl_sync(kAllLanes, lane_row, i);
      sources[i] = row < 0 || column >= args.columns ? nullptr
                                                     : static_cast<const Element*>(args.rows) +
                                                           (int64_t{row} * args.pitch) + column;
    }
    wait_for_previous_kernel();

    const float row_factor =
        lane_row >= 0 && args.factors != nullptr ? __ldcg(args.factors + lane_row) : 1.0F;
    Columns<Element, Vector> loaded[kChoicesInFlight];
#pragma unroll
    for (int i = 0; i < kChoicesInFlight; ++i) {
      if (sources[i] != nullptr) loaded[i].load(sources[i]);
    }
    // A skipped choice's weight may be anything, even NaN.
    const float lane_weight = lane_row >= 0 ? weight * row_factor : 0.0F;
#pragma unroll
    for (int i = 0; i < kChoicesInFlight; ++i) {
      const float factor = __shfl_sync(kAllLanes, lane_weight, i);
#pragma unroll
      for (int j = 0; j < kColumnsPerThread; ++j) sums[j] = fmaf(factor, loaded[i][j], sums[j]);
    }
    if (sizeof(Vector) == 16 && args.discards) {
      // A line holds the columns of eight lanes, so their loads must come first.
      __syncwarp();
#pragma unroll
      for (const Element* source : sources) {
        if (source != nullptr && lane % 8 == 0) discard_line(source);
      }
    }
  }
  if (column >= args.columns) return;
  Columns<Element, Vector>::store(
      sums, args.batch.dtype,
      static_cast<Element*>(args.batch.y) + (int64_t{token} * args.columns) + column,
      args.columns - column);
}

template <class Element, class Vector>
void launch(const CombineArgs& args, cudaStream_t stream) {
  launch_dependent(
      reinterpret_cast<const void*>(combine_kernel<Element, Vector>), &args,
      args.batch.tokens * ctas_per_token(args.columns, Columns<Element, Vector>::kCount), kThreads,
      0, stream);
}

}  // namespace

void launch_combine(const CombineArgs& args, cudaStream_t stream) {
  // While a few warps are all there is, the time goes by the length of a thread's work.
  constexpr int64_t kFewOutputs = 1 << 16;
  if (args.batch.dtype == DType::Float32) {
    launch<float, uint4>(args, stream);
  } else if (args.batch.tokens * args.columns <= kFewOutputs) {
    launch<std::uint16_t, uint32_t>(args, stream);
  } else {
    launch<std::uint16_t, uint4>(args, stream);
  }
}

}  // namespace moeq::cuda

// Rotates and quantizes one row per slot: the input of down, and x too where experts differ in how
// they take it.
#include <algorithm>

#include "cuda/rows.cuh"
#include "cuda/swiglu.cuh"

namespace moeq::cuda {
namespace {

template <bool kWide>
__global__ void __launch_bounds__(kMaxRowThreads)
    quantize_kernel(const __grid_constant__ QuantizeArgs args) {
  wait_for_routing(args.follows_sort);
  const InputFormat& format = args.format;
  const Team team(format.columns);
  const int slot = (static_cast<int>(blockIdx.x) * team.count) + team.index;
  int row = slot < args.batch.slots() ? __ldcg(args.row_of_slot + slot) : -1;

  float static_scale = 0.0F;
  const int* order = nullptr;
  const bool is_static = format.scaling == ActivationScaling::Static;
  if (row >= 0 && (args.blocks.table != nullptr || is_static || format.order_offset >= 0)) {
    const int expert = args.batch.expert_of(slot, args.blocks.experts);
    const std::byte* block = args.blocks.block(expert);
    if (args.blocks.kind(expert) != args.kind) {
      row = -1;
    } else {
      if (is_static) static_scale = *reinterpret_cast<const float*>(block + format.scale_offset);
      if (format.order_offset >= 0)
        order = reinterpret_cast<const int*>(block + format.order_offset);
    }
  }
  wait_for_previous_kernel();

  const bool reads_x = args.hidden == nullptr;
  const int64_t start =
      reads_x ? int64_t{slot / args.batch.top_k} * format.columns : int64_t{row} * args.pitch;
  RawRow raw;
  const auto load = [&](const void* matrix) {
    if (row < 0) return;
    raw.load(team, static_cast<const std::uint16_t*>(matrix) + start, format.columns, order);
  };
  float values[kValuesPerThread];
  if (reads_x && args.batch.dtype == DType::Float32) {
    load_floats(values, team, static_cast<const float*>(args.batch.x) + start,
                row < 0 ? 0 : format.columns, order);
  } else {
    load(reads_x ? args.batch.x : args.hidden);
    raw.widen(values, reads_x ? args.batch.dtype : DType::BFloat16);
  }
  if (args.up != nullptr) {
    load(args.up);
#pragma unroll
    for (int i = 0; i < kValuesPerThread; ++i) {
      const float2 up = unpack_bf16(raw.pairs[i / 2]);
      values[i] = swiglu(values[i], i % 2 == 0 ? up.x : up.y);
    }
  }

  rotate(values, format.hadamard_block);
  const float largest =
      largest_magnitude(values, team, format.scaling == ActivationScaling::PerGroup, 0);
  if (row < 0) return;
  QuantizedRow<kWide>(values, largest, format, static_scale).store(team, format, args.output, row);
}

}  // namespace

void launch_quantize(const QuantizeArgs& args, cudaStream_t stream) {
  const int team = team_threads(args.format.columns);
  const int teams = std::max(1, 128 / team);
  const auto kernel =
      planes_per_tile(args.format.operand) == 2 ? quantize_kernel<true> : quantize_kernel<false>;
  launch_dependent(reinterpret_cast<const void*>(kernel), &args,
                   ceil_div(args.batch.slots(), teams), teams * team, 0, stream);
}

}  // namespace moeq::cuda

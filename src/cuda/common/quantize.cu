// Rotates and quantizes one row per choice: the input of down, and x too where the sort does not.
#include <algorithm>

#include "cuda/common/choices.cuh"
#include "cuda/common/hidden.cuh"
#include "cuda/common/rows.cuh"

namespace moeq::cuda {
namespace {

// Fewer than an SM could hold, for the registers to keep two rows.
constexpr int kMaxPlainThreads = 640;

// The choice's row, or -1 if it is skipped or does not exist.
__device__ __forceinline__ int row_of(const QuantizeArgs& args, int choice) {
  if (choice >= args.batch.choices()) return -1;
  return args.row_of_choice != nullptr ? __ldcg(args.row_of_choice + choice) : choice;
}

// Every thread of the team calls this, with `round` counting the calls.
template <bool kWide>
__device__ __forceinline__ void quantize_row(const QuantizeArgs& args, const Team& team,
                                             const RowTarget<kWide>& target,
                                             float (&values)[kValuesPerThread], int row,
                                             float static_scale, int round) {
  const bool per_group = args.format.scaling == ActivationScaling::PerGroup;
  const float largest = largest_magnitude(values, team, per_group, 0, round);
  if (row < 0) return;
  const QuantizedRow<kWide> quantized(values, largest, args.format, static_scale,
                                      args.hidden == nullptr);
  quantized.store(target, row);
  if (args.output_factors != nullptr && team.rank == 0) {
    args.output_factors[row] = per_group ? 1.0F : quantized.scale();
  }
}

template <bool kWide>
__device__ __forceinline__ void quantize_choice(const QuantizeArgs& args, const Team& team,
                                                int choice, int row, const std::byte* block,
                                                int round) {
  const InputFormat& format = args.format;
  const float static_scale =
      format.scaling == ActivationScaling::Static
          ? __ldcg(reinterpret_cast<const float*>(block + format.scale_offset))
          : 0.0F;
  const int* order =
      format.order_offset < 0 ? nullptr : reinterpret_cast<const int*>(block + format.order_offset);
  wait_for_previous_kernel();

  const bool reads_x = args.hidden == nullptr;
  const int64_t start =
      reads_x ? int64_t{choice / args.batch.top_k} * format.columns : int64_t{row} * args.pitch;
  RawRow raw;
  const auto load = [&](const void* matrix) {
    raw.load(team, static_cast<const std::uint16_t*>(matrix) + start, format.columns, order);
  };
  float values[kValuesPerThread];
  if (reads_x && args.batch.dtype == DType::Float32) {
    load_floats(values, team, static_cast<const float*>(args.batch.x) + start, format.columns,
                order);
  } else {
    load(reads_x ? args.batch.x : args.hidden);
    widen_pairs(raw.pairs, values, reads_x ? args.batch.dtype : DType::BFloat16);
  }
  if (args.up != nullptr) {
    load(args.up);
#pragma unroll
    for (int i = 0; i < kValuesPerThread; ++i) {
      const float2 up = unpack_bf16(raw.pairs[i / 2]);
      values[i] = hidden_value(args.function, values[i], i % 2 == 0 ? up.x : up.y);
    }
  }
  if (args.up == nullptr &&
      format.rotates_on_tensor_cores(reads_x ? args.batch.dtype : DType::BFloat16)) {
    rotate(TensorRotation(), raw, values, format.hadamard_block);
  } else {
    rotate(values, format.hadamard_block);
  }
  if (args.weighs_rows) {
    const float weight = early_weight_of(args.batch, choice);
#pragma unroll
    for (float& value : values) value *= weight;
  }
  quantize_row<kWide>(args, team, RowTarget<kWide>(team, format, args.output), values, row,
                      static_scale, round);
}

// For every input that there is. Each lane looks one choice up, and the team takes those that
// count.
template <bool kWide>
__global__ void __launch_bounds__(kMaxRowThreads)
    quantize_any_rows(const __grid_constant__ QuantizeArgs args) {
  start_kernel(args.waits_first);
  const Team team(args.format.columns);
  const int first = ((static_cast<int>(blockIdx.x) * team.count) + team.index) * args.span;
  const int lane = team.rank % 32;
  int row = lane < args.span ? row_of(args, first + lane) : -1;
  int64_t offset = 0;
  if (row >= 0 && (args.kind >= 0 || args.format.needs_block())) {
    const int expert = early_expert_of(args.batch, first + lane, args.blocks.experts);
    const ExpertAddress address = early_address_of(args.blocks, expert);
    offset = address.offset;
    if (args.kind >= 0 && address.kind != args.kind) row = -1;
  }
  uint32_t left = __ballot_sync(kAllLanes, row >= 0);
  if (left == 0) return wait_for_previous_kernel();
#pragma unroll 1
  for (int round = 0; left != 0; left &= left - 1, ++round) {
    const int taken = __ffs(static_cast<int>(left)) - 1;
    quantize_choice<kWide>(args, team, first + taken, __shfl_sync(kAllLanes, row, taken),
                           args.blocks.base + __shfl_sync(kAllLanes, offset, taken), round);
  }
}

// Whether the rows are aligned 16-bit values that need nothing from their experts.
bool has_plain_rows(const QuantizeArgs& args) {
  const InputFormat& format = args.format;
  if (args.kind >= 0 || format.needs_block() || args.up != nullptr || args.weighs_rows ||
      format.columns % 8 != 0 || team_threads(format.columns) > kMaxPlainThreads) {
    return false;
  }
  if (args.hidden != nullptr) return format.has_usual_rotation(DType::BFloat16);
  return args.row_of_choice == nullptr && format.has_usual_rotation(args.batch.dtype) &&
         args.batch.dtype != DType::Float32 &&
         reinterpret_cast<std::uintptr_t>(args.batch.x) % 16 == 0;
}

// A team takes row after row, and loads the next while it quantizes one. That alone would leave
// too few bytes on their way to keep the memory busy, so it also prefetches the one after.
template <bool kWide>
__global__ void __launch_bounds__(kMaxPlainThreads, 1)
    quantize_plain_rows(const __grid_constant__ QuantizeArgs args) {
  const InputFormat& format = args.format;
  const Team team(format.columns);
  const RowTarget<kWide> target(team, format, args.output);
  const TensorRotation rotation;
  const bool reads_x = args.hidden == nullptr;
  const auto* matrix = static_cast<const std::uint16_t*>(reads_x ? args.batch.x : args.hidden);
  const int pitch = reads_x ? format.columns : args.pitch;
  const int stride = static_cast<int>(gridDim.x) * team.count;
  int choice = (static_cast<int>(blockIdx.x) * team.count) + team.index;
  start_kernel(args.waits_first);
  int row = row_of(args, choice);
  int next_row = row_of(args, choice + stride);
  int later_row = row_of(args, choice + (2 * stride));
  wait_for_previous_kernel();

  RawRow raw;
  const auto load = [&](int index) {
    raw.load_aligned(team, matrix + (int64_t{index} * pitch), index < 0 ? 0 : format.columns);
  };
  load(row);
  for (int round = 0; choice < args.batch.choices(); choice += stride, ++round) {
    float values[kValuesPerThread];
    if (format.hadamard_block > 1) {
      rotate(rotation, raw, values, format.hadamard_block);
    } else {
      widen_pairs(raw.pairs, values, reads_x ? args.batch.dtype : DType::BFloat16);
    }
    load(next_row);
    const int current = row;
    row = next_row;
    next_row = later_row;
    if (next_row >= 0 && 64 * team.rank < format.columns)
      prefetch_line(matrix + (int64_t{next_row} * pitch) + (64 * team.rank));
    later_row = row_of(args, choice + (3 * stride));
    quantize_row<kWide>(args, team, target, values, current, 0.0F, round);
  }
}

}  // namespace

void launch_quantize(const QuantizeArgs& args, int sm_count, cudaStream_t stream) {
  const int team = team_threads(args.format.columns);
  // Teams of several warps would need a barrier each, and an SM has too few for many such CTAs.
  const int teams = team == 32 ? 4 : 1;
  const bool is_wide = planes_per_tile(args.format.operand) == 2;
  int64_t ctas = ceil_div(args.batch.choices(), teams * args.span);
  auto* kernel = is_wide ? quantize_any_rows<true> : quantize_any_rows<false>;
  if (has_plain_rows(args)) {
    kernel = is_wide ? quantize_plain_rows<true> : quantize_plain_rows<false>;
    const int64_t resident = int64_t{sm_count} * (kMaxPlainThreads / (teams * team));
    ctas = ceil_div(ctas, ceil_div(ctas, resident));
  }
  launch_dependent(reinterpret_cast<const void*>(kernel), &args, ctas, teams * team, 0, stream);
}

}  // namespace moeq::cuda

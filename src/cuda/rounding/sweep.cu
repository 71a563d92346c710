// Calibrated rounding of one panel, with a thread for each candidate of each row. It adds in the
// order of quant/panel_sweep.cpp, and without fused multiply-adds.
#include "core/tensor.hpp"
#include "cuda/rounding/sweep.hpp"
#include "cuda/runtime/launch.hpp"

namespace moeq::cuda {
namespace {

constexpr int kRows = 8;
constexpr int kThreads = kRows * kCandidates;

// Listing the candidates takes nothing else of the search's lanes.
struct OneLane {
  using Floats = float;

  static __device__ Range range_of(std::span<const float> group) {
    Range range;
    for (const float weight : group) range = {fminf(range.low, weight), fmaxf(range.high, weight)};
    return range;
  }
};

struct SweepArgs {
  PanelSweep panel;  // Its steps and codes are on the device too.
  int* failed = nullptr;
};

__device__ Step step_to_try(const PanelSweep& panel, std::span<const float> weights, Step given,
                            int candidate) {
  const Range range = OneLane::range_of(weights);
  const float largest = fmaxf(-range.low, range.high);
  if (!panel.searches || largest == 0) return given;
  return ScaleSearch<OneLane>(weights, largest, panel.scheme, panel.rounding,
                              given.scale / kLeastMultiplier)
      .candidates()[candidate];
}

__global__ void __launch_bounds__(kThreads) sweep_rows(const __grid_constant__ SweepArgs args) {
  __shared__ float weights[kRows][kPanelColumns + 1];
  __shared__ float errors[kPanelColumns][kThreads];
  __shared__ std::uint8_t codes[kPanelColumns][kThreads];
  __shared__ float losses[kRows][kCandidates];
  __shared__ float scales[kRows][kCandidates];

  const PanelSweep& panel = args.panel;
  const auto thread = static_cast<int>(threadIdx.x);
  const int place = thread % kRows;
  const int candidate = thread / kRows;
  const int64_t row = (int64_t{blockIdx.x} * kRows) + place;
  const bool has_row = row < panel.rows;
  for (int j = candidate; j < panel.columns; j += kCandidates)
    weights[place][j] = has_row ? panel.weights[(j * panel.rows) + row] : 0;
  const Step given = has_row ? panel.steps[row] : Step{1};
  __syncthreads();

  const Step step = step_to_try(panel, std::span(weights[place], panel.columns), given, candidate);
  const float low = lowest_code(panel.scheme.weights, panel.rounding);
  const float high = traits_of(panel.scheme.weights).highest;
  float loss = 0;
  bool are_finite = true;
  for (int j = 0; j < panel.columns; ++j) {
    const float* factors = panel.feedback + (j * panel.columns);
    float carried = 0;
#pragma unroll 8
    for (int k = 0; k < j; ++k) carried += errors[k][thread] * factors[k];
    const float own = (weights[place][j] / step.scale) + step.zero_point;
    const std::uint8_t fp8 = float_to_fp8(own + carried);
    const float code =
        panel.is_fp8() ? fp8_to_float(fp8) : round_to_even(clamp_float(own + carried, low, high));
    errors[j][thread] = own - code;
    codes[j][thread] = panel.is_fp8() ? fp8 : static_cast<std::uint8_t>(static_cast<int>(code));
    const float left = (own - code) + carried;
    loss += panel.cost[j] * left * left;
    are_finite = are_finite && is_finite(weights[place][j]) && is_finite(carried) &&
                 is_finite(panel.cost[j]);
  }
  if (!are_finite) *args.failed = 1;
  losses[place][candidate] = loss;
  scales[place][candidate] = step.scale;
  __syncthreads();

  int best = 0;
  for (int other = 1; other < kCandidates; ++other) {
    const float ratio = scales[place][other] / scales[place][best];
    if (!(losses[place][other] * ratio * ratio >= losses[place][best])) best = other;
  }
  if (candidate != best || !has_row) return;
  panel.steps[row] = step;
  for (int j = 0; j < panel.columns; ++j) {
    const std::uint8_t code = codes[j][thread];
    const float value = panel.is_fp8() ? fp8_to_float(code) : static_cast<std::int8_t>(code);
    panel.codes[(row * panel.columns) + j] = code;
    panel.weights[(j * panel.rows) + row] = (value - step.zero_point) * step.scale;
  }
}

}  // namespace

//   scratch   | failed | steps | codes |
bool sweep_on_gpu(const PanelSweep& panel, std::byte* scratch, int device, void* stream) {
  const CurrentDevice current(device);
  auto* queue = static_cast<cudaStream_t>(stream);
  const auto copy = [&](void* target, const void* source, int64_t bytes) {
    check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, queue), "copying");
  };
  const int64_t steps_bytes = panel.rows * int64_t{sizeof(Step)};
  SweepArgs args{panel, at_byte<int>(scratch, 0)};
  args.panel.steps = at_byte<Step>(scratch, sizeof(int));
  args.panel.codes = at_byte<std::uint8_t>(args.panel.steps, steps_bytes);
  int failed = 0;
  copy(args.failed, &failed, sizeof(failed));
  copy(args.panel.steps, panel.steps, steps_bytes);
  launch_in_order(reinterpret_cast<const void*>(sweep_rows), &args, ceil_div(panel.rows, kRows),
                  kThreads, 0, queue);
  copy(panel.steps, args.panel.steps, steps_bytes);
  copy(panel.codes, args.panel.codes, panel.rows * panel.columns);
  copy(&failed, args.failed, sizeof(failed));
  check(cudaStreamSynchronize(queue), "rounding");
  return failed == 0;
}

}  // namespace moeq::cuda

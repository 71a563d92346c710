// The steps of routing/steps.hpp, with a warp for each row.
#include "cuda/common/exchange.hpp"
#include "cuda/common/ptx.cuh"
#include "cuda/common/warp.cuh"
#include "cuda/runtime/current_device.hpp"
#include "cuda/runtime/launch.hpp"

namespace moeq::cuda {
namespace {

constexpr int kWarps = 4;

// It runs in every layer while a model decodes, where a launch takes longer than its work.
template <class Step>
constexpr bool kIsDependent = std::is_same_v<Step, exchange::ChooseExperts>;

template <class Step>
__global__ void __launch_bounds__(kWarps* Warp::kLanes) run_rows(const Step step) {
  if constexpr (kIsDependent<Step>) {
    // A layer's first kernel waits before it reads a result, and can be placed meanwhile.
    allow_next_kernel();
    wait_for_previous_kernel();
  }
  const int64_t row = (int64_t{blockIdx.x} * kWarps) + (threadIdx.x / Warp::kLanes);
  if (row < step.rows()) step(row, Warp{static_cast<int>(threadIdx.x % Warp::kLanes)});
}

template <class Step>
void launch(const Step& step, cudaStream_t stream) {
  if (step.rows() == 0) return;
  (kIsDependent<Step> ? launch_dependent : launch_in_order)(
      reinterpret_cast<const void*>(run_rows<Step>), &step, ceil_div(step.rows(), kWarps),
      kWarps * Warp::kLanes, 0, stream);
}

}  // namespace

void run_step(const exchange::Step& step, int device, void* stream) {
  const CurrentDevice current(device);
  std::visit([&](const auto& chosen) { launch(chosen, static_cast<cudaStream_t>(stream)); }, step);
}

}  // namespace moeq::cuda

// The steps of routing/steps.hpp, with a warp for each row.
#include "cuda/common/exchange.hpp"
#include "cuda/common/ptx.cuh"
#include "cuda/common/router.hpp"
#include "cuda/common/warp.cuh"
#include "cuda/runtime/current_device.hpp"
#include "cuda/runtime/launch.hpp"

namespace moeq::cuda {
namespace {

constexpr int kWarps = 4;

template <class Step>
__global__ void __launch_bounds__(kWarps* Warp::kLanes) run_rows(const Step step) {
  // A layer's first kernel waits before it reads a result, and can be placed meanwhile.
  if constexpr (std::is_same_v<Step, exchange::ChooseExperts>) allow_next_kernel();
  const int64_t row = (int64_t{blockIdx.x} * kWarps) + (threadIdx.x / Warp::kLanes);
  if (row < step.rows()) step(row, Warp{static_cast<int>(threadIdx.x % Warp::kLanes)});
}

// Not as a dependent launch: it reads what the kernel before it wrote from its first instruction.
template <class Step>
void launch(Step step, cudaStream_t stream) {
  if (step.rows() == 0) return;
  if constexpr (std::is_same_v<Step, exchange::ChooseExperts>) {
    if (launch_short_top_k(step, stream)) return;
  }
  void* parameter = &step;
  check(cudaLaunchKernel(reinterpret_cast<const void*>(run_rows<Step>),
                         dim3(static_cast<unsigned>(ceil_div(step.rows(), kWarps))),
                         dim3(kWarps * Warp::kLanes), &parameter, 0, stream),
        "launching a kernel");
}

}  // namespace

void run_step(const exchange::Step& step, int device, void* stream) {
  const CurrentDevice current(device);
  std::visit([&](const auto& chosen) { launch(chosen, static_cast<cudaStream_t>(stream)); }, step);
}

}  // namespace moeq::cuda

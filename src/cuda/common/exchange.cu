// The steps of routing/steps.hpp, with a warp for each row.
#include "cuda/common/exchange.hpp"
#include "cuda/common/ptx.cuh"
#include "cuda/runtime/current_device.hpp"
#include "cuda/runtime/launch.hpp"

namespace moeq::cuda {
namespace {

constexpr int kWarps = 4;

struct Warp {
  static constexpr int kLanes = 32;

  [[nodiscard]] __device__ int64_t largest(int64_t value) const {
    const auto high = static_cast<int>(value >> 32);
    const int highest = __reduce_max_sync(0xFFFFFFFF, high);
    const auto low = high == highest ? static_cast<std::uint32_t>(value) : 0U;
    return (int64_t{highest} << 32) | __reduce_max_sync(0xFFFFFFFF, low);
  }
  [[nodiscard]] __device__ float sum(float value) const {
    for (int distance = kLanes / 2; distance > 0; distance /= 2)
      value += __shfl_xor_sync(0xFFFFFFFF, value, distance);
    return value;
  }
  __device__ void sync() const { __syncwarp(); }
  __device__ int64_t count(int64_t* counter) const {
    return static_cast<int64_t>(atomicAdd(reinterpret_cast<unsigned long long*>(counter), 1ULL));
  }

  int lane;
};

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

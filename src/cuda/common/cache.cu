// The steps of routing/cache_steps.hpp. None lets the next kernel start early, since a layer's
// kernels read ids, addresses and weights before they wait.
#undef NDEBUG  // The assertion here is a refusal, and no aid to debugging.

#include <cassert>
#include <vector>

#include "cuda/common/cache.hpp"
#include "cuda/common/warp.cuh"
#include "cuda/runtime/current_device.hpp"
#include "cuda/runtime/device.hpp"
#include "cuda/runtime/launch.hpp"

namespace moeq::cuda {
namespace {

__device__ std::uint64_t global_nanoseconds() {
  std::uint64_t time = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

struct Cta {
  static constexpr int kLanes = Warp::kLanes * Warp::kLanes;

  [[nodiscard]] __device__ int64_t largest(int64_t value) const {
    __shared__ int64_t of_warps[Warp::kLanes];
    const Warp warp{lane % Warp::kLanes};
    value = warp.largest(value);
    __syncthreads();
    if (warp.lane == 0) of_warps[lane / Warp::kLanes] = value;
    __syncthreads();
    return warp.largest(of_warps[warp.lane]);
  }
  __device__ void sync() const { __syncthreads(); }
  __device__ int add(int* counter) const { return atomicAdd(counter, 1); }
  __device__ void post(std::uint32_t* flag, std::uint32_t value) const {
    __syncthreads();
    if (lane == 0)
      asm volatile("st.release.sys.u32 [%0], %1;" : : "l"(flag), "r"(value) : "memory");
  }
  __device__ bool await(std::uint32_t* flag, std::uint32_t value) const {
    constexpr std::uint64_t kMostNanoseconds = caching::kMostSecondsToWait * 1'000'000'000ULL;
    const auto is_set = [&] {
      std::uint32_t found = 0;
      asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(found) : "l"(flag) : "memory");
      return found == value;
    };
    if (is_set()) return true;
    for (const auto start = global_nanoseconds();
         global_nanoseconds() - start < kMostNanoseconds;) {
      if (is_set()) return true;
    }
    return false;
  }
  __device__ void stop(const char* reason) const {
    __assert_fail(reason, "cache.cu", __LINE__, "run_team");
  }

  int lane;
};

template <class Step>
__global__ void __launch_bounds__(Cta::kLanes) run_team(const __grid_constant__ Step step) {
  __shared__ caching::Scratch scratch;
  step(Cta{static_cast<int>(threadIdx.x)}, scratch);
}

constexpr int kFetchThreads = 1024;
constexpr int kFetchCtas = 32;  // A few SMs fill the bus.

__global__ void __launch_bounds__(kFetchThreads)
    fetch(const __grid_constant__ caching::State state) {
  constexpr int kInFlight = 4;
  const int64_t threads = int64_t{gridDim.x} * kFetchThreads;
  const int copies = state.status->copies;
  for (int index = 0; index < copies; ++index) {
    const caching::Copy copy = state.copies[index];
    const auto* from = reinterpret_cast<const uint4*>(state.base + copy.from);
    auto* to = reinterpret_cast<uint4*>(state.base + copy.to);
    const int64_t count = copy.bytes / int64_t{sizeof(uint4)};
    for (int64_t first = (int64_t{blockIdx.x} * kFetchThreads) + threadIdx.x; first < count;
         first += kInFlight * threads) {
      uint4 loaded[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + (i * threads) < count) loaded[i] = __ldcg(from + first + (i * threads));
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + (i * threads) < count) to[first + (i * threads)] = loaded[i];
      }
    }
  }
}

// They carry a tenth more than the SMs do, and leave those to the layer that runs meanwhile. But
// only the host can give them addresses, so it has to wait for the plan.
void fetch_with_copy_engines(const caching::State& state, int device, cudaStream_t stream) {
  const auto read = [&](void* target, const void* source, int64_t bytes) {
    copy(device, target, source, bytes, stream);
    check(cudaStreamSynchronize(stream), "waiting for a cache's plan");
  };
  int count = 0;
  read(&count, &state.status->copies, sizeof(count));
  std::vector<caching::Copy> copies(count);
  read(copies.data(), state.copies, count * int64_t{sizeof(caching::Copy)});
  for (const auto& [from, to, bytes] : copies)
    copy(device, state.base + to, state.base + from, bytes, stream);
  clear(device, &state.status->is_fetching_ahead, sizeof(std::uint32_t), stream);
}

void launch(const caching::Fetch& step, int device, cudaStream_t stream) {
  if (step.is_ahead) return fetch_with_copy_engines(step.state, device, stream);
  launch_in_order(reinterpret_cast<const void*>(fetch), &step.state, kFetchCtas, kFetchThreads, 0,
                  stream);
}

template <class Step>
void launch(const Step& step, int /*device*/, cudaStream_t stream) {
  launch_in_order(reinterpret_cast<const void*>(run_team<Step>), &step, 1, Cta::kLanes, 0, stream);
}

}  // namespace

void run_step(const caching::Step& step, int device, void* stream) {
  const CurrentDevice current(device);
  std::visit([&](const auto& chosen) { launch(chosen, device, static_cast<cudaStream_t>(stream)); },
             step);
}

}  // namespace moeq::cuda

#undef NDEBUG  // The assertion here is a refusal, and no aid to debugging.

#include <algorithm>
#include <cassert>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "cuda/common/digest.hpp"
#include "cuda/runtime/current_device.hpp"
#include "cuda/runtime/launch.hpp"
#include "cuda/runtime/streams.hpp"

namespace moeq::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLanes = 32;
constexpr int64_t kMostCtas = 1024;

__global__ void __launch_bounds__(kThreads)
    add_terms(const exchange::Digest digest, unsigned long long* total) {
  unsigned long long sum = 0;
  for (int64_t index = (int64_t{blockIdx.x} * kThreads) + threadIdx.x; index < digest.words();
       index += int64_t{gridDim.x} * kThreads) {
    sum += digest.term(index);
  }
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    sum += __shfl_xor_sync(0xFFFFFFFF, sum, distance);
  }
  if (threadIdx.x % kLanes == 0) atomicAdd(total, sum);
}

__global__ void compare_digests(const int64_t* digests, int count, volatile int* alarm) {
  bool differs = false;
  for (auto rank = static_cast<int>(threadIdx.x); rank < count; rank += kLanes)
    differs = differs || digests[rank] != digests[0];
  if (__any_sync(0xFFFFFFFF, differs) == 0 || threadIdx.x != 0) return;
  if (alarm != nullptr) *alarm = 1;
  __threadfence_system();
  __assert_fail("moeq: an all_reduce needs the same tokens and routing on every rank", "digest.cu",
                __LINE__, "compare_digests");
}

// After an assertion in a graph that has NCCL's host calls, CUDA's next wait may never return,
// whoever asserts. So a thread ends the process, which can no longer use its GPU anyway.
volatile int* start_watching() {
  // Pinning is no part of the graph that is being captured.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "pinning memory");
  // Not CUDA's own memory, which it frees at exit while the thread still reads it.
  alignas(4096) static int memory[1024];
  const cudaError_t status =
      cudaHostRegister(memory, sizeof(memory), cudaHostRegisterPortable | cudaHostRegisterMapped);
  check(cudaThreadExchangeStreamCaptureMode(&mode), "pinning memory");
  check(status, "pinning memory");
  volatile int* alarm = memory;
  std::thread([alarm] {
    while (*alarm == 0) std::this_thread::sleep_for(std::chrono::milliseconds(500));
    std::this_thread::sleep_for(std::chrono::seconds(10));
    std::fputs("moeq: ending the process, since ranks had different tokens in a CUDA graph\n",
               stderr);
    std::_Exit(1);
  }).detach();
  int* on_device = nullptr;
  check(cudaHostGetDevicePointer(&on_device, memory, 0), "pinning memory");
  return on_device;
}

}  // namespace

void assert_equal_digests(const int64_t* digests, int count, int device, void* stream) {
  const CurrentDevice current(device);
  auto* queue = static_cast<cudaStream_t>(stream);
  volatile int* alarm = nullptr;
  if (is_being_captured(device, stream)) {
    static volatile int* const watched = start_watching();
    alarm = watched;
  }
  void* parameters[] = {static_cast<void*>(&digests), &count, static_cast<void*>(&alarm)};
  check(cudaLaunchKernel(reinterpret_cast<const void*>(compare_digests), dim3(1), dim3(kLanes),
                         parameters, 0, queue),
        "launching a kernel");
}

void add_digest(const exchange::Digest& digest, std::uint64_t* total, int device, void* stream) {
  const CurrentDevice current(device);
  const auto ctas = static_cast<unsigned>(std::min(ceil_div(digest.words(), kThreads), kMostCtas));
  void* parameters[] = {const_cast<exchange::Digest*>(&digest), static_cast<void*>(&total)};
  check(cudaLaunchKernel(reinterpret_cast<const void*>(add_terms), dim3(ctas), dim3(kThreads),
                         parameters, 0, static_cast<cudaStream_t>(stream)),
        "launching a kernel");
}

}  // namespace moeq::cuda

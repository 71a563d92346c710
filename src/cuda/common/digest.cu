#include <algorithm>

#include "cuda/common/digest.hpp"
#include "cuda/runtime/current_device.hpp"
#include "cuda/runtime/launch.hpp"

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

}  // namespace

void add_digest(const exchange::Digest& digest, std::uint64_t* total, int device, void* stream) {
  const CurrentDevice current(device);
  const auto ctas = static_cast<unsigned>(std::min(ceil_div(digest.words(), kThreads), kMostCtas));
  void* parameters[] = {const_cast<exchange::Digest*>(&digest), static_cast<void*>(&total)};
  check(cudaLaunchKernel(reinterpret_cast<const void*>(add_terms), dim3(ctas), dim3(kThreads),
                         parameters, 0, static_cast<cudaStream_t>(stream)),
        "launching a kernel");
}

}  // namespace moeq::cuda

// All that the rest of the library needs of CUDA, without its headers. In a build without CUDA,
// every function that needs a GPU refuses.
#pragma once

#include <cstddef>
#include <limits>

#include "core/batch.hpp"
#include "core/buffer.hpp"
#include "cuda/plan.hpp"
#include "exchange/steps.hpp"

namespace moeq::cuda {

// Zero if there is no driver.
int device_count();

// Refuses a GPU that is not a Hopper.
Gpu describe_gpu(int device);

Buffer allocate(int device, int64_t bytes);

// Between host and device memory, either way. Done when it returns.
void copy(int device, void* target, const void* source, int64_t bytes);

struct Call {
  const LayerLayout& layout;
  const std::byte* blocks = nullptr;
  Batch batch;
  void* workspace = nullptr;
  int device = 0;
  void* stream = nullptr;
  // Benchmarks time the stages by stopping after this many kernels.
  int kernel_limit = std::numeric_limits<int>::max();
};

// Queues the layer on the stream. It does not allocate, wait, or read device memory on the host.
void run_layer(const Call& call, const Plan& plan);

// Queues one kernel, likewise.
void run_step(const exchange::Step& step, int device, void* stream);

}  // namespace moeq::cuda

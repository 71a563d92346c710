// Calling CUDA, for the files that have its headers.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "core/error.hpp"
#include "core/integer.hpp"
#include "cuda/runtime/current_device.hpp"

namespace moeq::cuda {

void check(cudaError_t status, const char* action);

// For a destructor, which may run at exit.
template <class Release>
void release_on(int device, const Release& release) {
  try {
    const CurrentDevice current(device);
    release();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): CUDA is gone, and so is what it held
  }
}

// Looked up and not linked, so that the library loads without a driver.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
        "looking for the driver");
  if (function == nullptr) fail("found a driver without ", name, ", expected CUDA 12 or later");
  return reinterpret_cast<Function*>(function);
}

void launch_in_order(const void* kernel, const void* args, int64_t ctas, int threads,
                     int shared_bytes, cudaStream_t stream);

// Launches so that the kernel may start while its predecessor in the stream still runs, if its
// code was made for Hopper or later. Earlier code cannot wait for that kernel.
void launch_dependent(const void* kernel, const void* args, int64_t ctas, int threads,
                      int shared_bytes, cudaStream_t stream);

}  // namespace moeq::cuda

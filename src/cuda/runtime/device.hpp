// Devices and their memory, without CUDA's headers. In a build without CUDA,
// every function that needs a GPU refuses.
#pragma once

#include <cstddef>

#include "core/buffer.hpp"

namespace moeq::cuda {

inline constexpr int kReservedSharedBytes = 1024;  // What each CTA costs beside what it asks for.

// The defaults are an H200's.
struct Gpu {
  int sm_count = 132;
  double bytes_per_nanosecond = 4400;  // That the whole chip reads from memory.
  int64_t cache_bytes = 60 << 20;
  int major = 9;  // The compute capability.
  int minor = 0;
  int shared_bytes = 228 << 10;  // Of an SM.
  double cycles_per_nanosecond = 1.98;
};

// Zero if there is no driver.
int device_count();

// MOEQ_GPU_SHARED_KIB lowers its shared memory, to try the plans of smaller cards.
Gpu describe_gpu(int device);

Buffer allocate(int device, int64_t bytes);

// Between host and device memory, either way. Done when it returns.
void copy(int device, void* target, const void* source, int64_t bytes);

// These two are queued on the stream.
void copy(int device, void* target, const void* source, int64_t bytes, void* stream);
void clear(int device, void* target, int64_t bytes, void* stream);

}  // namespace moeq::cuda

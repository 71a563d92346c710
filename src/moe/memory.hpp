// Memory on the CPU or on a GPU.
#pragma once

#include <cstring>

#include "cuda/runtime/device.hpp"
#include "moeq/types.hpp"

namespace moeq {

inline Buffer allocate_on(Device device, int64_t bytes) {
  return device.is_cuda() ? cuda::allocate(device.cuda_index, bytes) : host_buffer(bytes);
}

// Between the host and the device, either way. Done when it returns.
inline void copy_with(Device device, void* target, const void* source, int64_t bytes) {
  if (bytes == 0) return;
  if (device.is_cuda()) {
    cuda::copy(device.cuda_index, target, source, bytes);
  } else {
    std::memcpy(target, source, bytes);
  }
}

}  // namespace moeq

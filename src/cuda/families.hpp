// The families of GPU kernels, and which of them a GPU gets.
#pragma once

#include <vector>

#include "cuda/common/kernel_family.hpp"

namespace moeq::cuda {

// The fastest first.
const std::vector<KernelFamily>& kernel_families();

// The first that supports the GPU. Refuses one that none does.
const KernelFamily& family_for(const Gpu& gpu, int device);
inline const KernelFamily& family_for(int device) {
  return family_for(describe_gpu(device), device);
}

}  // namespace moeq::cuda

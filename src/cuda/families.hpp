// The families of GPU kernels, and which of them a GPU gets.
#pragma once

#include <string_view>
#include <vector>

#include "cuda/common/kernel_family.hpp"

namespace moeq::cuda {

// Those that were built, the fastest first.
const std::vector<KernelFamily>& kernel_families();

// The first that supports the GPU, or the one of that name. Refuses a GPU that it does not support.
const KernelFamily& family_for(const Gpu& gpu, int device, std::string_view name = {});

// The name is that in MOEQ_GPU_KERNELS, if it is set.
const KernelFamily& family_for(int device);

}  // namespace moeq::cuda

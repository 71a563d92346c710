// Hopper's kernels: wgmma, the TMA, and dependent launches.
#pragma once

#include "cuda/common/kernel_family.hpp"

namespace moeq::cuda::sm90 {

KernelFamily family();

}  // namespace moeq::cuda::sm90

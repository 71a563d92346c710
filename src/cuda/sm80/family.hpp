// The kernels for every GPU since Ampere: mma.sync and cp.async.
#pragma once

#include "cuda/common/kernel_family.hpp"

namespace moeq::cuda::sm80 {

KernelFamily family();

}  // namespace moeq::cuda::sm80

// The layer on the CPU.
#pragma once

#include <cstddef>

#include "core/batch.hpp"
#include "cpu/kernels.hpp"
#include "layout/layout.hpp"

namespace moeq::cpu {

void run_layer(const LayerLayout& layout, const std::byte* blocks, const Batch& batch,
               Kernels kernels);

}  // namespace moeq::cpu

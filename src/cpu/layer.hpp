// The layer on the CPU.
#pragma once

#include <cstddef>

#include "core/batch.hpp"
#include "cpu/kernels.hpp"
#include "layout/layout.hpp"
#include "quant/calibration.hpp"

namespace moeq::cpu {

// If there are `ranges`, one per expert, the experts' inputs are added to them.
void run_layer(const LayerLayout& layout, const std::byte* blocks, const Batch& batch,
               Kernels kernels, std::span<InputRange> ranges = {});

}  // namespace moeq::cpu

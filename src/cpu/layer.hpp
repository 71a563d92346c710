// The layer on the CPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/batch.hpp"
#include "layout/layout.hpp"
#include "quant/calibration.hpp"

namespace moeq::cpu {

enum class Kernels : std::uint8_t { Reference, Portable, Avx2 };

// The fastest that this processor runs.
Kernels best_kernels();

// The scheme, with the activations that these kernels really use.
Scheme as_computed(Scheme scheme, Kernels kernels);

// If there are `ranges`, one per expert, the experts' inputs are added to them.
void run_layer(const LayerLayout& layout, const std::byte* blocks, const Batch& batch,
               Kernels kernels, std::span<InputRange> ranges = {});

}  // namespace moeq::cpu

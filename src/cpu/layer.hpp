// The layer on the CPU.
#pragma once

#include <cstddef>

#include "core/batch.hpp"
#include "cpu/kernels.hpp"
#include "routing/address_table.hpp"

namespace moeq::cpu {

// `without_terms` multiplies FP8 and 16-bit activations as floats, which is slower.
void run_layer(const LayerLayout& layout, const AddressTable& blocks, const Batch& batch,
               Kernels kernels, bool without_terms = false);

}  // namespace moeq::cpu

// The layer on the CPU.
#pragma once

#include <cstddef>

#include "core/batch.hpp"
#include "cpu/kernels.hpp"
#include "routing/address_table.hpp"

namespace moeq::cpu {

void run_layer(const LayerLayout& layout, const AddressTable& blocks, const Batch& batch,
               Kernels kernels);

}  // namespace moeq::cpu

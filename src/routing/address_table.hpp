// How every kernel finds an expert: by its id, in a table on the device that runs it.
//
// An offset counts from `base` and may have any sign, so blocks can differ in size and lie anywhere
// in that device's memory, at multiples of 16 bytes. Yet a copy of the blocks needs no other table.
#pragma once

#include <cstddef>

#include "layout/layer_layout.hpp"

namespace moeq {

struct AddressTable {
  // For blocks in host memory that lie as the layout has them. It must outlive the table.
  static AddressTable as_loaded(const LayerLayout& layout, const std::byte* blocks) {
    return {blocks, layout.addresses().data(), layout.experts()};
  }

  [[nodiscard]] constexpr ExpertAddress address_of(int expert) const {
    return addresses == nullptr ? ExpertAddress{} : addresses[expert];
  }

  const std::byte* base;
  const ExpertAddress* addresses;  // A dense layer needs none: its one block is at the base.
  int experts;
};

}  // namespace moeq

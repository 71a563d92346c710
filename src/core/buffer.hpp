#pragma once

#include <cstddef>
#include <memory>
#include <new>

#include "core/integer.hpp"

namespace moeq {

// Uninitialized memory, on the host or on a GPU.
using Buffer = std::shared_ptr<std::byte>;

inline Buffer host_buffer(int64_t bytes) {
  constexpr std::align_val_t kAlignment{512};
  return {static_cast<std::byte*>(::operator new(bytes, kAlignment)),
          [](std::byte* memory) { ::operator delete(memory, kAlignment); }};
}

}  // namespace moeq

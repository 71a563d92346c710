#pragma once

#include <optional>

#include "core/buffer.hpp"

namespace moeq::cuda {

// Host memory that kernels read and write across the bus.
struct Pinned {
  Buffer memory;
  std::byte* on_device = nullptr;
};

// Of whole pages. It is empty if the system refuses.
std::optional<Pinned> pin(int device, const Buffer& pages, int64_t bytes);

}  // namespace moeq::cuda

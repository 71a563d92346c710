// Dividing a cache's memory into rooms, and the experts that it starts with.
#pragma once

#include <span>
#include <vector>

#include "routing/cache_state.hpp"

namespace moeq {

// Blocks of each size get the same share of rooms, so a few wide experts make no room larger. The
// first residents are spread evenly over the layers.
struct CacheRooms {
  CacheRooms(std::span<const LayerLayout> layers, int64_t most_bytes);

  std::vector<caching::Rooms> rooms;
  std::vector<caching::Entry> entries;
  int64_t bytes = 0;  // At least those of the largest block.
};

}  // namespace moeq

#include "parallel/cache_rooms.hpp"

#include <algorithm>
#include <map>

#include "core/error.hpp"

namespace moeq {
namespace {

struct BlocksOfSize {
  int64_t blocks = 0;
  int64_t rooms = 0;
  std::uint16_t index = 0;
  int64_t seen = 0;
};

}  // namespace

CacheRooms::CacheRooms(std::span<const LayerLayout> layers, int64_t most_bytes) {
  std::map<int64_t, BlocksOfSize> sizes;
  int64_t total = 0;
  for (const LayerLayout& layer : layers) {
    for (int expert = 0; expert < layer.experts(); ++expert)
      ++sizes[layer.block(expert).bytes].blocks;
    total += layer.bytes();
  }
  const int64_t largest = sizes.rbegin()->first;
  if (most_bytes < largest)
    fail("found ", most_bytes, " bytes for a cache, expected at least ", largest);

  int64_t left = most_bytes;
  for (auto& [size, each] : sizes) {
    each.rooms =
        static_cast<int64_t>(__int128_t{each.blocks} * std::min(most_bytes, total) / total);
    left -= each.rooms * size;
  }
  for (auto& [size, each] : sizes) {
    const int64_t more = std::min(left / size, each.blocks - each.rooms);
    each.rooms += more;
    left -= more * size;
    each.index = static_cast<std::uint16_t>(rooms.size());
    rooms.push_back({bytes, size});
    bytes += each.rooms * size;
  }
  bytes = std::max(bytes, largest);

  for (const LayerLayout& layer : layers) {
    for (int expert = 0; expert < layer.experts(); ++expert) {
      BlocksOfSize& each = sizes[layer.block(expert).bytes];
      const int64_t room = each.seen * each.rooms / each.blocks;
      const bool is_resident = ++each.seen * each.rooms / each.blocks > room;
      entries.push_back({.room = is_resident ? static_cast<int>(room) : -1, .size = each.index});
    }
  }
}

}  // namespace moeq

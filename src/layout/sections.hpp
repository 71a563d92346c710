// An expert's block by runs of 128 hidden units, its "sections". Those are whole tiles of every
// matrix, so a tensor-parallel shard is a copy of some bytes:
//
//   gate, up:  | section 0 | section 1 | ... |         whole rows of tiles
//   down:      | 0 | 1 | ... |                         one tile of each row of tiles
//              | 0 | 1 | ... |
#pragma once

#include <cstddef>
#include <functional>

#include "layout/layout.hpp"

namespace moeq {

inline constexpr int64_t kSectionUnits = kTileColumns;

inline int64_t section_count(const BlockLayout& expert) { return expert.last().column_tiles; }

// The columns of an act-order down are not its hidden units in order, and biases lie in no tile.
inline bool has_sections(const BlockLayout& layout) {
  return !layout.is_dense() && !layout.last().scheme.reordered && !layout.function.has_biases;
}

// The same schemes, with so many hidden units.
BlockLayout narrowed(const BlockLayout& expert, int64_t units);

// Calls copy(offset in the whole, offset in the shard, bytes) for all that the shard has.
void for_each_run(const BlockLayout& whole, int64_t first_section, const BlockLayout& shard,
                  const std::function<void(int64_t, int64_t, int64_t)>& copy);

// The CRC-32C of a section's tiles, and of the static scales and input orders that all share. It is
// the same in a whole block and in a shard.
std::uint32_t section_checksum(const BlockLayout& layout, const std::byte* block, int64_t section);

}  // namespace moeq

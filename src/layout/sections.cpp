#include "layout/sections.hpp"

#include <algorithm>

#include "core/crc32c.hpp"

namespace moeq {

BlockLayout narrowed(const BlockLayout& expert, int64_t units) {
  const std::array schemes = {expert.matrix_of(kGate).scheme, expert.matrix_of(kUp).scheme,
                              expert.last().scheme};
  return BlockLayout::expert(schemes, expert.last().rows, units, expert.is_fused(),
                             expert.function);
}

void for_each_run(const BlockLayout& whole, int64_t first_section, const BlockLayout& shard,
                  const std::function<void(int64_t, int64_t, int64_t)>& copy) {
  for (std::size_t index = 0; index < whole.matrices.size(); ++index) {
    const MatrixLayout& from = whole.matrices[index];
    const MatrixLayout& to = shard.matrices[index];
    const bool is_down = &from == &whole.last();
    const int64_t first_row_tile =
        is_down ? 0 : first_section * kSectionUnits / from.outputs_per_tile();
    if (is_down) {
      for (int64_t row = 0; row < to.row_tiles; ++row) {
        copy(from.tile_offset(row, first_section), to.tile_offset(row, 0),
             to.column_tiles * to.tile_bytes);
      }
    } else {
      copy(from.tile_offset(first_row_tile, 0), to.offset,
           to.tile_offset(to.row_tiles, 0) - to.offset);
    }
    if (from.scheme.has_two_levels())
      copy(from.row_scales_offset(first_row_tile), to.row_scales_offset(0),
           to.row_tiles * kRowScaleBytes);
    copy(from.input_scale_offset, to.input_scale_offset, to.end - to.input_scale_offset);
  }
}

std::uint32_t section_checksum(const BlockLayout& layout, const std::byte* block, int64_t section) {
  const int64_t units = std::min(kSectionUnits, layout.last().columns - (section * kSectionUnits));
  // A section may be less than a Hadamard block, which decides no byte's place.
  BlockLayout unrotated = layout;
  unrotated.matrices.back().scheme.hadamard_block = 1;
  std::uint32_t checksum = 0;
  for_each_run(layout, section, narrowed(unrotated, units),
               [&](int64_t first, int64_t, int64_t bytes) {
                 checksum = crc32c({block + first, block + first + bytes}, checksum);
               });
  return checksum;
}

}  // namespace moeq

#include "formats/common/reader.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace moeq {

void StoredBlock::read_packed(std::byte* block) const {
  if (copy_packed) return copy_packed(block);
  if (packed == nullptr) {
    pack_block(matrices, layout(), block, read_biases ? read_biases() : std::vector<float>());
    return;
  }
  packed->read(0, {block, block + packed->bytes});
  in_context(packed->where(), [&] { check_block(packed_layout, block); });
}

BlockStream::BlockStream(const StoredBlock& block) {
  const BlockLayout layout = block.layout();
  const auto has_order = [](const MatrixLayout& matrix) { return matrix.scheme.reordered; };
  if (block.packed == nullptr || std::ranges::any_of(layout.matrices, has_order)) {
    whole_ = host_buffer(layout.bytes);
    block.read_packed(whole_.get());
  } else {
    stored_.emplace(*block.packed);
  }
}

void BlockStream::read(std::span<std::byte> piece) {
  if (stored_) {
    stored_->read(piece);
  } else {
    std::copy_n(whole_.get() + position_, piece.size(), piece.begin());
  }
  position_ += std::ssize(piece);
}

}  // namespace moeq

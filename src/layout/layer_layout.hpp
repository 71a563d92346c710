// The blocks of a layer, as they are loaded: back to back.
#pragma once

#include <optional>
#include <vector>

#include "layout/layout.hpp"

namespace moeq {

// Where a block lies, and which of its layer's layouts it has.
struct alignas(16) ExpertAddress {
  bool operator==(const ExpertAddress&) const = default;

  int64_t offset;
  int64_t kind;
};

// Experts with the same layout are of one kind.
class LayerLayout {
 public:
  explicit LayerLayout(const std::vector<BlockLayout>& blocks);
  // With `ranks` it is what one of them holds, and its "experts" are slots.
  LayerLayout(std::vector<BlockLayout> kinds, const std::vector<int64_t>& kind_of_each,
              std::optional<int> ranks);

  // The memory of one of several ranks. No rank holds an expert twice, so it has room for the
  // layer's largest experts, largest first. Any other set of as many fits into those rooms.
  [[nodiscard]] LayerLayout in_slots(int slots, int ranks) const;
  // Each room is as large as the largest expert, for an engine that moves them as rows of a matrix.
  [[nodiscard]] LayerLayout in_equal_slots(int slots, int ranks) const;
  // These experts, in this order. One may come several times. Shared experts count as such only if
  // the whole layer is chosen.
  [[nodiscard]] LayerLayout subset(const std::vector<int>& chosen) const;
  // The last so many are in every token's last choices. Only the GPU's planner needs to know.
  [[nodiscard]] LayerLayout with_shared(int count) &&;
  [[nodiscard]] int shared_experts() const { return shared_experts_; }
  [[nodiscard]] int slots() const { return ranks_ ? experts() : 0; }  // Zero for a whole layer.
  [[nodiscard]] int ranks() const { return ranks_.value_or(1); }

  [[nodiscard]] int experts() const { return static_cast<int>(addresses_.size()); }
  [[nodiscard]] const std::vector<BlockLayout>& kinds() const { return kinds_; }
  [[nodiscard]] const std::vector<ExpertAddress>& addresses() const { return addresses_; }
  [[nodiscard]] const BlockLayout& block(int expert) const {
    return kinds_[addresses_[expert].kind];
  }
  [[nodiscard]] int64_t offset(int expert) const { return addresses_[expert].offset; }
  // Where an expert of another layer goes, in place of this one's. It must be of the same kind.
  [[nodiscard]] int64_t offset_for(int place, const LayerLayout& other, int expert) const;
  [[nodiscard]] std::vector<std::string> schemes() const;  // Of each kind's last matrix.
  [[nodiscard]] int64_t largest_block_bytes() const;
  [[nodiscard]] int64_t parameters() const;  // The weights and biases that the blocks stand for.
  [[nodiscard]] bool is_mixed() const { return kinds_.size() > 1; }
  [[nodiscard]] int commonest_kind() const { return commonest_kind_; }
  [[nodiscard]] bool is_dense() const { return kinds_.front().is_dense(); }
  [[nodiscard]] const ExpertFunction& function() const { return kinds_.front().function; }
  [[nodiscard]] int64_t inputs() const { return kinds_.front().matrices.front().columns; }
  [[nodiscard]] int64_t outputs() const { return kinds_.front().last().rows; }
  [[nodiscard]] int64_t intermediate() const { return kinds_.front().last().columns; }
  [[nodiscard]] int64_t bytes() const { return bytes_; }

 private:
  void append(int64_t kind);
  void check() const;
  void find_commonest_kind();

  std::vector<BlockLayout> kinds_;
  std::vector<ExpertAddress> addresses_;
  int64_t bytes_ = 0;
  std::optional<int> ranks_;
  int shared_experts_ = 0;
  int commonest_kind_ = 0;
};

}  // namespace moeq

#include "layout/layer_layout.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "core/tensor.hpp"

namespace moeq {

LayerLayout::LayerLayout(const std::vector<BlockLayout>& blocks) {
  for (const BlockLayout& block : blocks) {
    const int64_t kind = std::ranges::find(kinds_, block) - kinds_.begin();
    if (kind == std::ssize(kinds_)) kinds_.push_back(block);
    append(kind);
  }
  check();
}

LayerLayout::LayerLayout(std::vector<BlockLayout> kinds, const std::vector<int64_t>& kind_of_each,
                         std::optional<int> ranks)
    : kinds_(std::move(kinds)), ranks_(ranks) {
  for (const int64_t kind : kind_of_each) append(kind);
  check();
}

void LayerLayout::append(int64_t kind) {
  addresses_.push_back({bytes_, kind});
  bytes_ += kinds_.at(kind).bytes;
}

void LayerLayout::check() const {
  if (const auto count = std::max(addresses_.size(), kinds_.size());
      addresses_.empty() || count > kMaxExperts) {
    fail("found ", count, " experts, expected 1 to ", kMaxExperts);
  }
  const auto sizes = [](const BlockLayout& block) {
    return shape_text({block.last().rows, block.last().columns}) +
           (block.is_dense() ? " dense" : "");
  };
  for (const BlockLayout& kind : kinds_) {
    if (sizes(kind) != sizes(kinds_.front())) {
      fail("found experts of ", sizes(kind), " and of ", sizes(kinds_.front()),
           ", expected one size");
    }
  }
}

LayerLayout LayerLayout::in_slots(int slots, int ranks) const {
  if (slots < 1 || slots > kMaxExperts) {
    fail("found ", slots, " slots on a rank, expected 1 to ", kMaxExperts);
  }
  std::vector<int64_t> rooms(addresses_.size());
  std::ranges::transform(addresses_, rooms.begin(), &ExpertAddress::kind);
  std::ranges::stable_sort(rooms, std::greater{}, [&](int64_t kind) { return kinds_[kind].bytes; });
  const int64_t smallest = rooms.back();
  rooms.resize(slots, smallest);
  return {kinds_, rooms, ranks};
}

int64_t LayerLayout::largest_block_bytes() const {
  return std::ranges::max_element(kinds_, {}, &BlockLayout::bytes)->bytes;
}

}  // namespace moeq

#include "layout/layer_layout.hpp"

#include <algorithm>
#include <ranges>

#include "core/error.hpp"
#include "core/tensor.hpp"

namespace moeq {
namespace {

void require_slots(int slots) {
  if (slots < 1 || slots > kMaxExperts) {
    fail("found ", slots, " slots on a rank, expected 1 to ", kMaxExperts);
  }
}

std::string describe(const BlockLayout& block) {
  std::string text;
  for (const MatrixLayout& matrix : block.matrices) {
    text += concat(text.empty() ? "" : " and ", shape_text({matrix.rows, matrix.columns}), " in ",
                   matrix.scheme.describe());
  }
  return block.function.is_plain() ? text : concat(text, " for ", block.function.describe());
}

}  // namespace

LayerLayout::LayerLayout(const std::vector<BlockLayout>& blocks) {
  for (const BlockLayout& block : blocks) {
    const int64_t kind = std::ranges::find(kinds_, block) - kinds_.begin();
    if (kind == std::ssize(kinds_)) kinds_.push_back(block);
    append(kind);
  }
  check();
  find_commonest_kind();
}

LayerLayout::LayerLayout(std::vector<BlockLayout> kinds, const std::vector<int64_t>& kind_of_each,
                         std::optional<int> ranks)
    : kinds_(std::move(kinds)), ranks_(ranks) {
  for (const int64_t kind : kind_of_each) append(kind);
  check();
  find_commonest_kind();
}

void LayerLayout::append(int64_t kind) {
  addresses_.push_back({bytes_, kind});
  bytes_ += kinds_.at(kind).bytes;
}

void LayerLayout::find_commonest_kind() {
  std::vector<int> counts(kinds_.size());
  for (const ExpertAddress& address : addresses_) ++counts[address.kind];
  commonest_kind_ = static_cast<int>(std::ranges::max_element(counts) - counts.begin());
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
    if (kind.function != kinds_.front().function) {
      fail("found experts with ", kind.function.describe(), " and with ",
           kinds_.front().function.describe(), ", expected one function");
    }
  }
}

LayerLayout LayerLayout::in_slots(int slots, int ranks) const {
  require_slots(slots);
  std::vector<int64_t> rooms(addresses_.size());
  std::ranges::transform(addresses_, rooms.begin(), &ExpertAddress::kind);
  std::ranges::stable_sort(rooms, std::greater{}, [&](int64_t kind) { return kinds_[kind].bytes; });
  const int64_t smallest = rooms.back();
  rooms.resize(slots, smallest);
  return {kinds_, rooms, ranks};
}

LayerLayout LayerLayout::in_equal_slots(int slots, int ranks) const {
  require_slots(slots);
  const int64_t largest =
      std::ranges::max_element(kinds_, {}, &BlockLayout::bytes) - kinds_.begin();
  return {kinds_, std::vector<int64_t>(slots, largest), ranks};
}

LayerLayout LayerLayout::subset(const std::vector<int>& chosen) const {
  if (std::ranges::equal(chosen, std::views::iota(0, experts()))) return *this;
  std::vector<BlockLayout> blocks;
  for (const int expert : chosen) {
    if (expert < 0 || expert >= experts()) {
      fail("subset: found ", expert, ", expected 0 to ", experts() - 1);
    }
    blocks.push_back(block(expert));
  }
  LayerLayout result(blocks);
  // The GPU's planner then expects only this share of a token's choices.
  if (const int ranks = experts() / result.experts(); ranks > 1) result.ranks_ = ranks;
  return result;
}

LayerLayout LayerLayout::with_shared(int count) && {
  if (count < 0 || count >= experts())
    fail("found ", count, " shared experts, expected 0 to ", experts() - 1);
  shared_experts_ = count;
  return std::move(*this);
}

int64_t LayerLayout::offset_for(int place, const LayerLayout& other, int expert) const {
  if (place < 0 || place >= experts()) {
    fail("place: found ", place, ", expected 0 to ", experts() - 1);
  }
  if (expert < 0 || expert >= other.experts()) {
    fail("expert: found ", expert, ", expected 0 to ", other.experts() - 1);
  }
  if (other.block(expert) != block(place)) {
    fail("expert ", expert, ": found ", describe(other.block(expert)), ", expected ",
         describe(block(place)), " as in place ", place);
  }
  return offset(place);
}

std::vector<std::string> LayerLayout::schemes() const {
  std::vector<std::string> names;
  names.reserve(kinds_.size());
  for (const BlockLayout& kind : kinds_) names.push_back(kind.last().scheme.describe());
  return names;
}

int64_t LayerLayout::parameters() const {
  int64_t of_one = block(0).biases();
  for (const MatrixLayout& matrix : block(0).matrices) {
    of_one += (matrix.gated ? 2 : 1) * matrix.rows * matrix.columns;
  }
  // Without a gate, the place of its biases is unused.
  if (function().has_biases && !function().has_gate) of_one -= intermediate();
  return of_one * experts();
}

int64_t LayerLayout::largest_block_bytes() const {
  return std::ranges::max_element(kinds_, {}, &BlockLayout::bytes)->bytes;
}

}  // namespace moeq

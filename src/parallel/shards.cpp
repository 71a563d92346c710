#include "parallel/shards.hpp"

#include <algorithm>
#include <numeric>

#include "layout/sections.hpp"

namespace moeq {

void require_valid(Shard shard) {
  if (shard.ranks < 1 || shard.rank < 0 || shard.rank >= shard.ranks) {
    fail("shard: found rank ", shard.rank, " of ", shard.ranks,
         ", expected a rank from 0 to one below their number");
  }
}

IndexRange hidden_units_of(const LayerLayout& layout, int rank, int ranks) {
  require_valid({rank, ranks});
  const int64_t size = layout.intermediate();
  int64_t step = kSectionUnits;
  for (const BlockLayout& kind : layout.kinds()) {
    const Scheme& down = kind.last().scheme;
    step = std::lcm(std::lcm(step, down.hadamard_block), std::max(down.group_size, 1));
    if (step >= size) break;
  }
  // The first ranks get the larger shares, so that rank 0 is never empty.
  const auto start_of = [&](int64_t each) {
    return std::min(ceil_div(ceil_div(size, step) * each, ranks) * step, size);
  };
  return {start_of(rank), start_of(rank + 1) - start_of(rank)};
}

StoredBlock shard_of(StoredBlock expert, IndexRange units) {
  const MatrixSource& down = expert.matrices[kDown];
  if (units.count == down.columns) return expert;
  std::vector<int64_t> own = units.indices();
  if (down.scheme.reordered) {
    // Taking gate's and up's rows in the order of down's groups leaves down nothing to reorder.
    std::vector<int64_t> order = IndexRange{0, down.columns}.indices();
    std::ranges::stable_sort(order, {}, [&](int64_t unit) { return down.group_of_input[unit]; });
    for (int64_t& unit : own) unit = order[unit];
  }
  StoredBlock shard{
      .matrices = {select_rows(expert.matrices[kGate], own), select_rows(expert.matrices[kUp], own),
                   select_columns(down, own, down.scheme.group_size)},
      .tensors = expert.tensors,
      .function = expert.function};
  if (expert.read_biases) {
    shard.read_biases = [read = expert.read_biases, own, size = down.columns, units] {
      const std::vector<float> all = read();
      std::vector<float> biases;
      for (const int64_t start : {int64_t{0}, size}) {
        for (const int64_t unit : own) biases.push_back(all[start + unit]);
      }
      // The shards' outputs are summed, so only the first has down's.
      for (const float bias : std::span(all).subspan(2 * size))
        biases.push_back(units.first == 0 ? bias : 0);
      return biases;
    };
  }
  if (expert.read_sections) {
    shard.packed_layout = narrowed(expert.packed_layout, units.count);
    shard.copy_packed = [read = expert.read_sections, layout = shard.packed_layout, units](
                            std::byte* block) { read(units.first / kSectionUnits, layout, block); };
  }
  return shard;
}

}  // namespace moeq

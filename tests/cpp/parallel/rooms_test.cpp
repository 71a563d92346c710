// Where a rank keeps experts of different sizes.
#include <algorithm>
#include <numeric>

#include "parallel/slots.hpp"
#include "support/support.hpp"

namespace moeq::testing {
namespace {

LayerLayout layer_of(const std::vector<const char*>& schemes) {
  std::vector<BlockLayout> blocks;
  for (const char* name : schemes) {
    const Scheme scheme = scheme_named(name);
    blocks.push_back(BlockLayout::expert({scheme, scheme, scheme}, 256, 128, true));
  }
  return LayerLayout(blocks);
}

TEST(Rooms, OneLargeExpertTakesOneLargeRoom) {
  std::vector<const char*> schemes(8, "w4afp8");
  schemes[5] = "bf16";
  const LayerLayout layer = layer_of(schemes);
  EXPECT_EQ(layer.in_slots(4, 2).bytes(), layer.block(5).bytes + (3 * layer.block(0).bytes));
}

TEST(Rooms, ARankHasAsManySlotsWithManyKindsAsWithOne) {
  EXPECT_EQ(layer_of({"w4afp8", "bf16", "w8a8"}).in_slots(kMaxExperts, 1).slots(), kMaxExperts);
}

TEST(Rooms, AnyPlacementFitsAfterAnyOther) {
  Random random(1);
  for (int round = 0; round < 200; ++round) {
    const int kinds = 1 + (round % 3);
    std::vector<const char*> schemes(2 + (random() % 9));
    for (auto& name : schemes) name = std::array{"w4afp8", "bf16", "w8a8"}.at(random() % kinds);
    const LayerLayout layer = layer_of(schemes);
    const int slots = 1 + static_cast<int>(random() % (schemes.size() + 1));
    const int64_t bytes = layer.in_slots(slots, 2).bytes();
    Slots order(schemes.size() + 1);
    std::iota(order.begin(), order.end(), -1);
    Holding held;
    for (int change = 0; change < 12; ++change) {
      std::swap(order[random() % slots], order[random() % order.size()]);
      const Slots wanted(order.begin(), order.begin() + slots);
      const std::vector<ExpertAddress> addresses = assign_rooms(layer, held, wanted);
      std::vector<std::pair<int64_t, int64_t>> ranges = {{bytes, bytes}};
      for (int slot = 0; slot < slots; ++slot) {
        if (wanted[slot] < 0) continue;
        const auto [offset, kind] = addresses[slot];
        ASSERT_EQ(kind, layer.addresses()[wanted[slot]].kind);
        if (kinds == 1) {
          ASSERT_EQ(offset, slot * layer.block(0).bytes);
        }
        ranges.emplace_back(offset, offset + layer.block(wanted[slot]).bytes);
      }
      std::ranges::sort(ranges);
      ASSERT_GE(ranges.front().first, 0);
      for (std::size_t i = 1; i < ranges.size(); ++i)
        ASSERT_LE(ranges[i - 1].second, ranges[i].first);
      held = {wanted, addresses};
      ASSERT_EQ(assign_rooms(layer, held, wanted), addresses);
    }
  }
}

}  // namespace
}  // namespace moeq::testing

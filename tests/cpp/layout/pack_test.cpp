#include <cstring>
#include <set>

#include "core/tensor.hpp"
#include "support/support.hpp"

namespace moeq::testing {
namespace {

TEST(Tile, EveryCodeHasAPlaceOfItsOwn) {
  for (const int bits : {4, 8, 16}) {
    std::set<int> first_bits;
    for (int row = 0; row < kTileRows; ++row) {
      for (int column = 0; column < kTileColumns; ++column) {
        first_bits.insert((8 * code_offset(bits, row, column)) +
                          (bits == 4 ? row / kTilePairs * 4 : 0));
      }
    }
    int expected = 0;
    for (const int bit : first_bits) ASSERT_EQ(bit, std::exchange(expected, expected + bits));
    EXPECT_EQ(expected, 8 * tile_code_bytes(bits));
  }
}

class PackTest : public ::testing::TestWithParam<NamedScheme> {};

TEST_P(PackTest, UnpackingGivesBackEveryNumberAndPackingTheSameBytes) {
  Random random(9);
  for (int round = 0; round < 6; ++round) {
    const auto size = [&] { return 1 + static_cast<int64_t>(random() % 400); };
    const int64_t hidden = size();
    const Layer layer = Layer::uniform(GetParam().scheme, 1, hidden, size(), random);
    const BlockLayout& layout = layer.layout.block(0);
    const BlockSource unpacked = unpack_block(layout, layer.bytes.get(), "block");
    for (const Projection projection : kProjections) {
      const MatrixSource& source = layer.sources[0][projection];
      EXPECT_EQ(unpacked[projection].input_scale, source.input_scale);
      EXPECT_EQ(unpacked[projection].group_of_input, source.group_of_input);
      const QuantizedRows found = unpacked[projection].read(0, source.rows);
      const QuantizedRows expected = source.read(0, source.rows);
      ASSERT_TRUE(found.codes == expected.codes && found.scales == expected.scales &&
                  found.zero_points == expected.zero_points);
    }
    // The first block began as 0xFF and this one as zeros, so padding that is not written shows.
    std::vector<std::byte> again(layout.bytes);
    pack_block(unpacked, layout, again.data());
    ASSERT_EQ(std::memcmp(again.data(), layer.bytes.get(), layout.bytes), 0);
  }
}

INSTANTIATE_TEST_SUITE_P(, PackTest, ::testing::ValuesIn(all_schemes()), test_name);

TEST(Block, AnInputOrderThatLeavesTheRowIsRefused) {
  Random random(1);
  const Layer layer = Layer::uniform(scheme_named("w4a16_g32_reordered"), 1, 64, 64, random);
  const BlockLayout& layout = layer.layout.block(0);
  check_block(layout, layer.bytes.get());
  *at_byte<std::int32_t>(layer.bytes.get(), layout.last().input_order_offset) = 64;
  EXPECT_THROW(check_block(layout, layer.bytes.get()), Error);
}

}  // namespace
}  // namespace moeq::testing

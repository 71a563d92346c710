// Hopper's cost model and the workspace, which need no GPU.
#include "cuda/sm90/plan.hpp"

#include "cuda/common/workspace.hpp"
#include "cuda/sm80/shapes.hpp"
#include "support/support.hpp"

namespace moeq::testing {
namespace {

TEST(Plan, EverySchemeAndSizeGetsKernelsThatExist) {
  Random random(2);
  for (const NamedScheme& named : all_schemes()) {
    for (int round = 0; round < 40; ++round) {
      const auto up_to = [&](int bits) {
        return 1 + static_cast<int>(random() % (2U << (random() % bits)));
      };
      const int hidden = up_to(15);
      const int intermediate = up_to(15);
      const LayerLayout layout = layout_for(named.scheme, hidden, intermediate, up_to(9));
      const int tokens = up_to(17);
      const cuda::Problem problem{layout, tokens, up_to(4), {}};
      const cuda::sm90::Plan plan = cuda::sm90::choose_plan(problem);
      ASSERT_EQ(plan.shapes.size(), 2) << named.name;
      for (int i = 0; i < 2; ++i) {
        const MatrixLayout& matrix = layout.block(0).matrices[i];
        ASSERT_TRUE(cuda::sm90::fits(matrix, plan.shapes[i], plan.tile_tokens));
        ASSERT_GE(cuda::sm90::grid_ctas(problem, matrix, plan.shapes[i], plan.tile_tokens), 1);
      }
    }
  }
}

TEST(Plan, TilesGrowWithTheRowsOfAnExpert) {
  const LayerLayout layout = layout_for(scheme_named("w4afp8"), 4096, 1536, 128);
  EXPECT_LE(cuda::sm90::choose_plan({layout, 1, 8, {}}).tile_tokens, 32);
  EXPECT_GE(cuda::sm90::choose_plan({layout, 1024, 8, {}}).tile_tokens, 64);
  EXPECT_GE(cuda::sm90::choose_plan({layout, 8192, 8, {}}).tile_tokens, 128);
}

// Each expected plan was within 1% of the fastest that moeq_tune timed on an H200.
TEST(Plan, ChoosesWhatWasMeasuredToBeFastest) {
  const auto experts = [](const char* scheme, int64_t hidden, int64_t size, int64_t tokens) {
    return cuda::sm90::choose_plan(
               {layout_for(scheme_named(scheme), hidden, size, 128), tokens, 8, {}})
        .describe();
  };
  EXPECT_EQ(experts("w4afp8", 2048, 768, 3), "direct");
  EXPECT_NE(experts("w4afp8", 4096, 1536, 3), "direct");
  EXPECT_EQ(experts("w4afp8", 4096, 1536, 1024), "4x64x80a, 4x64x80a");
  EXPECT_EQ(experts("w4afp8", 4096, 1536, 8192), "3x64x192a, 3x64x192a");
  EXPECT_EQ(experts("w8a8", 4096, 1536, 2048), "3x64x160, 3x64x160");
  EXPECT_EQ(experts("w8a8", 4096, 1536, 8192), "3x64x192, 3x64x192");
  EXPECT_EQ(experts("fp8_block", 2048, 768, 8192), "2x128x144, 2x128x144");
  EXPECT_EQ(experts("w4a16", 2048, 768, 128), "1x64x16/4, 1x64x16/4");

  const auto dense = [](int64_t outputs, int64_t inputs, int64_t tokens) {
    const LayerLayout layout({BlockLayout::dense(scheme_named("fp8_block"), outputs, inputs)});
    return cuda::sm90::choose_plan({layout, tokens, 1, {}}).describe();
  };
  EXPECT_EQ(dense(4096, 8192, 1), "direct");
  EXPECT_EQ(dense(2048, 4096, 1), "direct");
  EXPECT_EQ(dense(4096, 8192, 128), "1x64x64a/2");
  EXPECT_EQ(dense(4096, 8192, 1024), "2x128x128");
  EXPECT_EQ(dense(7168, 2048, 384), "3x64x128");
  EXPECT_EQ(dense(7168, 2048, 512), "2x128x128");
  EXPECT_EQ(dense(7168, 2048, 1024), "3x64x112");
}

TEST(Plan, OnlyLayersThatTheDirectKernelComputesGetIt) {
  const auto is_direct = [](const Scheme& scheme, int64_t hidden) {
    return cuda::sm90::choose_plan({layout_for(scheme, hidden, 256, 16), 1, 4, {}}).is_direct;
  };
  EXPECT_TRUE(is_direct(scheme_named("w4afp8"), 512));
  EXPECT_FALSE(is_direct(scheme_named("w4afp8"), 516));
  EXPECT_TRUE(is_direct(scheme_named("w4afp8_static"), 512));
  EXPECT_TRUE(is_direct(scheme_named("w4afp8_g32"), 512));
  EXPECT_TRUE(is_direct(scheme_named("w4a8_fine"), 512));
  EXPECT_FALSE(is_direct(scheme_named("w4a16_g16"), 512));
  EXPECT_FALSE(is_direct(scheme_named("wfp8a16_g32"), 512));
  Scheme rotates_x = scheme_named("w4afp8");
  rotates_x.hadamard_block = 128;
  EXPECT_TRUE(is_direct(rotates_x, 512));
  rotates_x.hadamard_block = 32;
  EXPECT_FALSE(is_direct(rotates_x, 512));
}

TEST(Plan, AMixedLayerIsDirectIfItsOtherKindsAreWide) {
  const auto is_direct = [](const std::vector<const char*>& names) {
    std::vector<BlockLayout> blocks;
    blocks.reserve(names.size());
    for (const char* name : names)
      blocks.push_back(layout_for(scheme_named(name), 512, 256, 1).block(0));
    return cuda::sm90::can_run_direct({LayerLayout(blocks), 1, 2, {}});
  };
  EXPECT_TRUE(is_direct({"bf16", "w4afp8", "w8a8", "fp16"}));
  EXPECT_TRUE(is_direct({"w8a8", "bf16"}));
  EXPECT_FALSE(is_direct({"w4afp8", "w4a16"}));
  EXPECT_FALSE(is_direct({"w4afp8", "w8a8", "w8a8_static"}));
  EXPECT_FALSE(is_direct({"mxfp4", "bf16"}));
}

TEST(Plan, NoRoutingMakesMoreTilesThanTheListHolds) {
  Random random(4);
  for (int round = 0; round < 500; ++round) {
    const int experts = 1 + static_cast<int>(random() % 12);
    const int tile_tokens = cuda::sm90::kTileTokens[random() % cuda::sm90::kTileTokens.size()];
    int64_t choices = 0;
    int64_t tiles = 0;
    for (int expert = 0; expert < experts; ++expert) {
      // One row past a whole number of tiles is the worst case.
      const auto rows = static_cast<int64_t>((random() % 3 * tile_tokens) + (random() % 2));
      choices += rows;
      tiles += ceil_div(rows, tile_tokens);
    }
    ASSERT_LE(tiles, cuda::max_token_tiles(choices, experts, tile_tokens));
  }
}

TEST(Workspace, StaysWithinItsDocumentedSize) {
  const LayerLayout layout = layout_for(scheme_named("w4afp8"), 7168, 2048, 256);
  for (const int64_t choices : {8, 1000, 304'000}) {
    const int64_t rows = choices + (8 * std::min<int64_t>(choices, 256));
    EXPECT_LE(cuda::Workspace(layout, choices, DType::BFloat16, cuda::sm90::operand_for).bytes,
              (rows * ((3 * 7168) + 20)) + (std::min<int64_t>(choices, 128) * 2 * 2048) + 4096);
    EXPECT_LE(cuda::Workspace(layout, choices, DType::BFloat16, cuda::sm80::operand_for).bytes,
              (rows * ((4 * 7168) + 20)) + (std::min<int64_t>(choices, 128) * 2 * 2048) + 4096);
  }
}

}  // namespace
}  // namespace moeq::testing

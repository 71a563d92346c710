// Which kernels and plans each card gets. None of it needs a GPU.
#include "cuda/families.hpp"
#include "cuda/rounding/rounder.hpp"
#include "cuda/runtime/advice.hpp"
#include "cuda/sm80/plan.hpp"
#include "quant/recipe.hpp"
#include "support/support.hpp"

namespace moeq::testing {
namespace {

namespace sm80 = cuda::sm80;

struct Card {
  const char* name;
  cuda::Gpu gpu;
  int most_bytes_of_cta;  // From the CUDA programming guide.

  friend std::ostream& operator<<(std::ostream& out, const Card& card) { return out << card.name; }
};

// SMs, bytes per nanosecond, L2 cache, compute capability, shared memory and clock.
constexpr Card kA100{"a100", {108, 1800, 40 << 20, 8, 0, 164 << 10, 1.41}, 163 << 10};
constexpr Card kRtx3090{"rtx_3090", {82, 870, 6 << 20, 8, 6, 100 << 10, 1.7}, 99 << 10};
constexpr Card kL40s{"l40s", {142, 800, 96 << 20, 8, 9, 100 << 10, 2.52}, 99 << 10};
constexpr Card kRtx4090{"rtx_4090", {128, 940, 72 << 20, 8, 9, 100 << 10, 2.52}, 99 << 10};
constexpr Card kB200{"b200", {148, 7100, 126 << 20, 10, 0, 228 << 10, 1.97}, 227 << 10};
constexpr Card kRtx5090{"rtx_5090", {170, 1670, 96 << 20, 12, 0, 100 << 10, 2.41}, 99 << 10};

class CardTest : public ::testing::TestWithParam<Card> {
 protected:
  static sm80::Plan plan_for(const LayerLayout& layout, int64_t tokens, int top_k = 8) {
    return sm80::choose_plan({layout, tokens, top_k, GetParam().gpu});
  }
};

TEST_P(CardTest, GetsTheSm80Kernels) {
  EXPECT_STREQ(cuda::family_for(GetParam().gpu, 0).name, "sm80");
}

TEST_P(CardTest, EverySchemeAndSizeGetsAPlanThatItHolds) {
  const auto& [name, gpu, most_bytes] = GetParam();
  Random random(2);
  const auto up_to = [&](int bits) {
    return 1 + static_cast<int>(random() % (2U << (random() % bits)));
  };
  for (const NamedScheme& named : all_schemes()) {
    for (int round = 0; round < 20; ++round) {
      const int hidden = round == 0 ? kMaxColumns : 8 * up_to(12);
      const int intermediate = 8 * up_to(12);
      const LayerLayout layout = layout_for(named.scheme, hidden, intermediate, up_to(9));
      const cuda::Problem problem{layout, round == 0 ? 1 : up_to(17), 4, gpu};
      const sm80::Plan plan = sm80::choose_plan(problem);
      ASSERT_EQ(plan.shapes.size(), 2) << named.name;
      for (int i = 0; i < 2; ++i) {
        const MatrixLayout& matrix = layout.block(0).matrices[i];
        const sm80::StageLayout ring =
            sm80::stages_of(gpu, matrix, plan.shapes[i], plan.tile_tokens);
        ASSERT_GE(ring.stages, 2) << named.name;
        ASSERT_LE(ring.total_bytes, sm80::room_of_cta(gpu, plan.shapes[i].ctas_per_sm));
        ASSERT_LE(sm80::room_of_cta(gpu, plan.shapes[i].ctas_per_sm), most_bytes);
        ASSERT_LE(plan.shapes[i].ctas_per_sm * (ring.total_bytes + 1024), gpu.shared_bytes);
        if (!plan.is_direct) continue;
        const sm80::DirectLayout direct = sm80::direct_layout(problem, matrix);
        ASSERT_GE(direct.stages, 2) << named.name;
        ASSERT_LE(direct.room.end + (direct.teams * direct.stages * direct.stage_bytes),
                  direct.total_bytes);
        ASSERT_LE(direct.total_bytes, most_bytes);
        ASSERT_LE(direct.ctas_per_choice, matrix.row_tiles);
      }
    }
  }
}

TEST_P(CardTest, TilesGrowWithTheRowsOfAnExpert) {
  for (const char* scheme : {"w4afp8", "w4a16", "w8a8", "fp8_block", "mxfp4"}) {
    SCOPED_TRACE(scheme);
    const LayerLayout layout = layout_for(scheme_named(scheme), 4096, 1536, 128);
    EXPECT_TRUE(plan_for(layout_for(scheme_named(scheme), 2048, 768, 128), 1).is_direct);
    EXPECT_FALSE(plan_for(layout, 16).is_direct);
    EXPECT_LE(plan_for(layout, 16).tile_tokens, 32);
    EXPECT_GE(plan_for(layout, 8192).tile_tokens, 48);
  }
}

TEST_P(CardTest, ADenseLayerWithFewTokensSpreadsItsRowsOverTheSms) {
  const LayerLayout layout({BlockLayout::dense(scheme_named("fp8_block"), 4096, 8192)});
  EXPECT_EQ(plan_for(layout, 16, 1).shapes.at(0).row_tiles, 1);
}

TEST_P(CardTest, OneTokenReachesMostSmsAndARareKindSpreadsFurther) {
  const cuda::Gpu& gpu = GetParam().gpu;
  std::vector<BlockLayout> blocks(16, layout_for(scheme_named("w4afp8"), 4096, 1536, 1).block(0));
  blocks.back() = layout_for(scheme_named("w8a8"), 4096, 1536, 1).block(0);
  const LayerLayout layout(blocks);
  const auto ctas = [&](int expert) {
    return sm80::direct_layout({layout, 1, 8, gpu}, layout.block(expert).last()).ctas;
  };
  EXPECT_LE(ctas(0), gpu.sm_count);
  EXPECT_GT(ctas(0), 2 * gpu.sm_count / 3);
  EXPECT_EQ(ctas(15) > gpu.sm_count, gpu.shared_bytes > 128 * 1024);
}

TEST_P(CardTest, RoundsOnlyTheRowsThatItHasRoomFor) {
  const auto can_round = [](int64_t columns) {
    const MatrixSource floats =
        float_matrix("weights", 1, columns, {DType::BFloat16, [](auto...) {}});
    return cuda::can_round({Recipe::named("w4afp8").apply(floats, false)}, GetParam().gpu);
  };
  EXPECT_TRUE(can_round(24576));
  EXPECT_EQ(can_round(kMaxColumns), GetParam().most_bytes_of_cta > 4 * kMaxColumns);
}

INSTANTIATE_TEST_SUITE_P(, CardTest,
                         ::testing::Values(kA100, kRtx3090, kL40s, kRtx4090, kB200, kRtx5090),
                         ::testing::PrintToStringParamName());

std::string refusal(const cuda::Gpu& gpu, const char* name) {
  try {
    return cuda::family_for(gpu, 1, name).name;
  } catch (const Error& error) {
    return error.what();
  }
}

TEST(Families, AGpuWithoutOneIsToldWhatItNeeds) {
  for (const char* name : {"", "sm80"}) {
    EXPECT_TRUE(refusal({.major = 7, .minor = 5}, name)
                    .starts_with("cuda:1: found compute capability 7.5, expected 8.0 or later "
                                 "(Ampere, Ada, Hopper or Blackwell)"));
  }
}

TEST(Families, AHopperGetsItsOwnUnlessAnotherIsNamed) {
  if (cuda::kernel_families().size() == 1) GTEST_SKIP() << "this build has no kernels for Hopper";
  EXPECT_STREQ(cuda::family_for({}, 0).name, "sm90");
  EXPECT_STREQ(cuda::family_for({}, 0, "sm80").name, "sm80");
  EXPECT_EQ(
      refusal(kRtx5090.gpu, "sm90"),
      "cuda:1: found compute capability 12.0, expected 9.0 (Hopper) for MOEQ_GPU_KERNELS=sm90");
  EXPECT_EQ(refusal({}, "ampere"), "MOEQ_GPU_KERNELS: found 'ampere', expected sm90 or sm80");
}

TEST(Families, Fp8ActivationsTakeFp16TensorCoresBeforeHopperAndInt8KeepsItsOwn) {
  const auto operand = [](const char* scheme) {
    return sm80::operand_for(layout_for(scheme_named(scheme), 256, 256, 1).block(0).last());
  };
  for (const char* scheme : {"w4afp8", "fp8_channel", "fp8_block", "w4a16"})
    EXPECT_EQ(operand(scheme), cuda::Operand::Half) << scheme;
  for (const char* scheme : {"w4a8", "w8a8"})
    EXPECT_EQ(operand(scheme), cuda::Operand::Int8) << scheme;
}

TEST(Driver, OneThatIsTooOldIsToldTheVersionThatItNeeds) {
  EXPECT_EQ(cuda::advice_on_driver(12040, 13010, false),
            "found an NVIDIA driver for CUDA 12.4, expected one for 13.0 or later; update it, or "
            "build moeq with an earlier CUDA");
  EXPECT_TRUE(cuda::advice_on_driver(13000, 13010, true)
                  .starts_with("found an NVIDIA driver for CUDA 13.0, expected one for 13.1"));
  EXPECT_EQ(cuda::advice_on_driver(0, 12080, false),
            "found no NVIDIA driver, expected one for CUDA 12.0 or later");
}

}  // namespace
}  // namespace moeq::testing

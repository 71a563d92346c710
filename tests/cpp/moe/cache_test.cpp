// A cache of experts gives what resident layers do, whatever its size and its history.
#include <cstring>
#include <numeric>

#include "core/error.hpp"
#include "core/tensor.hpp"
#include "moe/expert_cache.hpp"
#include "moe/memory.hpp"
#include "support/runners.hpp"

namespace moeq::testing {
namespace {

class CacheTest : public ::testing::TestWithParam<Device> {
 protected:
  static constexpr int kLayers = 4;
  static constexpr int kExperts = 8;

  void SetUp() override {
    if (GetParam().is_cuda() && cuda::device_count() == 0)
      GTEST_SKIP() << "this machine has no GPU";
    for (int index = 0; index < kLayers; ++index) {
      std::vector<BlockSource> blocks;
      for (int expert = 0; expert < kExperts; ++expert) {
        const bool is_wide = index == kLayers - 1 && expert % 4 == 1;
        blocks.push_back(
            Layer::expert(scheme_named(is_wide ? "w8a8" : "w4afp8"), 256, 128, random_));
      }
      layouts_.push_back(layers_.emplace_back(std::move(blocks)).layout);
    }
    host_ = HostExperts::pinned(layouts_, GetParam());
    for (int index = 0; index < kLayers; ++index)
      std::memcpy(host_->blocks(index).data(), layers_[index].bytes.get(), layouts_[index].bytes());
  }

  [[nodiscard]] int64_t bytes_of(int experts) const { return experts * layouts_[0].block(0).bytes; }

  [[nodiscard]] Output resident(int index, const Inputs& inputs) const {
    return GetParam().is_cuda() ? run_on_gpu(layers_[index], inputs)
                                : run_on_cpu(layers_[index], inputs, cpu::best_kernels());
  }

  static Output cached(ExpertCache& cache, int index, const Inputs& inputs) {
    const Device device = GetParam();
    std::vector<Buffer> memory;
    const auto place = [&](const auto& values) {
      const int64_t bytes = values.size() * sizeof(values[0]);
      copy_with(device, memory.emplace_back(allocate_on(device, bytes)).get(), values.data(),
                bytes);
      return memory.back().get();
    };
    Output output = poisoned_output(cache.layer(index).layout(), inputs);
    Batch batch = inputs.batch(place(output.bits));
    batch.x = place(inputs.x);
    batch.ids = place(inputs.ids);
    batch.weights = place(inputs.weights);
    CallArguments call;
    cache.lend_weights(index, call);
    if (device.is_cuda()) {
      call.workspace_bytes =
          cache.layer(index).workspace_bytes(batch.tokens, batch.top_k, batch.dtype, 0);
      call.workspace = place(std::vector<std::uint8_t>(call.workspace_bytes, 0xFF));
    }
    cache.run(index, batch, call);
    copy_with(device, output.bits.data(), batch.y, 2 * std::ssize(output.bits));
    return output;
  }

  Inputs taking(std::vector<std::int32_t> ids) {
    Inputs inputs(layouts_[0], 1, static_cast<int>(ids.size()), random_);
    inputs.ids = std::move(ids);
    return inputs;
  }

  Random random_{3};
  std::vector<Layer> layers_;
  std::vector<LayerLayout> layouts_;
  std::shared_ptr<HostExperts> host_;
};

TEST_P(CacheTest, AnySizeGivesTheBitsOfResidentLayers) {
  for (const int rooms : {2, 7, 19}) {
    ExpertCache cache(host_, bytes_of(rooms), Misses::Fetched);
    // The longest fetches each layer's experts while the one before it runs.
    for (const int tokens : {1, 130, 1, 9}) {
      for (int index = 0; index < kLayers; ++index) {
        Inputs inputs(layouts_[index], tokens, 4, random_);
        inputs.ids[0] = -1;
        inputs.ids[1] = index % 2 == 0 ? kExperts : inputs.ids[2];
        ASSERT_TRUE(cached(cache, index, inputs) == resident(index, inputs))
            << rooms << " rooms, " << tokens << " tokens, layer " << index;
      }
    }
    EXPECT_GT(cache.counts().fetched, 0);
    EXPECT_GT(cache.counts().read_in_place, 0);  // With 19, only a wide expert is.
  }
}

TEST_P(CacheTest, TheCpusShareIsWithinItsBound) {
  for (const Misses policy : {Misses::Shared, Misses::OnCpu}) {
    ExpertCache cache(host_, bytes_of(6), policy);
    for (const int tokens : {1, 3, 1, 40}) {
      for (int index = 0; index < kLayers; ++index) {
        const Inputs inputs(layouts_[index], tokens, 4, random_);
        // Either side may round an FP8 activation the other way.
        ASSERT_TRUE(rows_match(cached(cache, index, inputs),
                               run_on_cpu(layers_[index], inputs, cpu::Kernels::Reference), 0.1));
      }
    }
    EXPECT_GT(cache.counts().left_to_cpu, 0);
    EXPECT_EQ(cache.counts().fetched > 0, policy == Misses::Shared);
    EXPECT_EQ(cache.counts().read_in_place, 0);
  }
}

TEST_P(CacheTest, ExpertsInUseOutlastStrayOnesAndALongPrompt) {
  ExpertCache cache(host_, bytes_of(26), Misses::Fetched);
  const auto step = [&](int stray) {
    for (int index = 0; index < kLayers; ++index) cached(cache, index, taking({0, 2, stray}));
  };
  for (int stray = 3; stray < kExperts; ++stray) step(stray);
  for (int index = 0; index < kLayers; ++index)
    cached(cache, index, Inputs(layouts_[index], 130, 4, random_));
  const int64_t before = cache.counts().missed();
  step(-1);
  EXPECT_EQ(cache.counts().missed(), before);
}

// Evicting the least recently used would fetch all 32.
TEST_P(CacheTest, ALongPromptFetchesLittleMoreThanIsMissing) {
  ExpertCache cache(host_, bytes_of(26), Misses::Fetched);
  for (int prompt = 0; prompt < 3; ++prompt) {
    const int64_t before = cache.counts().missed();
    for (int index = 0; index < kLayers; ++index)
      cached(cache, index, Inputs(layouts_[index], 130, 4, random_));
    EXPECT_LE(cache.counts().missed() - before, 16);
  }
}

// Else the last layers would end up with all rooms, and leave the bus idle while they compute.
TEST_P(CacheTest, LongPromptsLeaveEveryLayerItsShare) {
  constexpr int kMany = 12;
  const auto host = HostExperts::pinned(std::vector(kMany, layouts_[0]), GetParam());
  for (int index = 0; index < kMany; ++index)
    std::memcpy(host->blocks(index).data(), layers_[0].bytes.get(), layouts_[0].bytes());
  ExpertCache cache(host, bytes_of(kMany * kExperts / 2), Misses::Fetched);
  const Inputs inputs(layouts_[0], 130, 4, random_);
  int idle = 0;
  for (int call = 0; call < 2 * kMany; ++call) {
    const int64_t before = cache.counts().missed();
    cached(cache, call % kMany, inputs);
    if (call >= kMany && cache.counts().missed() == before) ++idle;
  }
  EXPECT_LE(idle, 2);
}

INSTANTIATE_TEST_SUITE_P(, CacheTest, ::testing::Values(Device::cpu(), Device::cuda()),
                         [](const auto& info) { return info.param.is_cuda() ? "gpu" : "cpu"; });

TEST(CacheRooms, WideExpertsGetTheirShareAndEveryRoomHasOneResident) {
  const BlockLayout narrow = layout_for(scheme_named("w4afp8"), 256, 128, 1).block(0);
  const BlockLayout wide = layout_for(scheme_named("bf16"), 256, 128, 1).block(0);
  std::vector<BlockLayout> blocks(16, narrow);
  blocks[3] = blocks[9] = wide;
  const std::vector layers(5, LayerLayout(blocks));
  const int64_t total = 5 * layers[0].bytes();
  for (int64_t bytes = wide.bytes; bytes < total + wide.bytes; bytes += 77777) {
    const CacheRooms cache(layers, bytes);
    std::map<int64_t, int64_t> taken;
    for (std::size_t i = 0; i < cache.entries.size(); ++i) {
      const caching::Entry& entry = cache.entries[i];
      ASSERT_EQ(cache.rooms[entry.size].bytes, blocks[i % 16].bytes);
      if (entry.room < 0) continue;
      ASSERT_TRUE(taken.emplace(cache.rooms[entry.size].offset_of(entry.room), blocks[i % 16].bytes)
                      .second);
    }
    int64_t end = 0;
    for (const auto& [offset, size] : taken) ASSERT_EQ(offset, std::exchange(end, offset + size));
    ASSERT_LE(end, cache.bytes);
    ASSERT_LE(cache.bytes, bytes);
    ASSERT_GT(end, std::min(bytes, total) - wide.bytes);
  }
  EXPECT_THROW(CacheRooms(layers, wide.bytes - 1), Error);
}

}  // namespace
}  // namespace moeq::testing

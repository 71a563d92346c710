// The public API, on the released checkpoints: 2 experts of 160 x 64, and quantized attention.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/tensor.hpp"
#include "cuda/runtime/device.hpp"
#include "moeq/moeq.hpp"

namespace moeq::testing {
namespace {

using Floats = std::vector<float>;

constexpr int64_t kTokens = 3;
constexpr int64_t kHidden = 160;
constexpr const char* kQuery = "model.layers.0.self_attn.q_proj";
constexpr const char* kKey = "model.layers.0.self_attn.k_proj";

std::filesystem::path released(const char* name) {
  return std::filesystem::path(MOEQ_TEST_DATA) / "released" / "v1" / name;
}

Floats waves(int64_t count) {
  Floats values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = std::sin(static_cast<float>(i));
  return values;
}

template <class Call>
std::string refusal_of(const Call& call) {
  try {
    static_cast<void>(call());
  } catch (const Error& error) {
    return error.what();
  }
  return "no refusal";
}

class ApiTest : public ::testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    if (device().is_cuda() && cuda::device_count() == 0) GTEST_SKIP() << "this machine has no GPU";
  }

  static Device device() { return {GetParam()}; }

  static void copy(void* target, const void* source, int64_t bytes) {
    if (device().is_cuda()) {
      cuda::copy(0, target, source, bytes);
    } else {
      std::memcpy(target, source, bytes);
    }
  }

  void* allocate(int64_t bytes) {
    memory_.push_back(device().is_cuda() ? cuda::allocate(0, bytes + 16) : host_buffer(bytes + 16));
    return memory_.back().get();
  }

  template <class T>
  TensorView put(const std::vector<T>& values, Shape shape) {
    void* data = allocate(std::ssize(values) * 4);
    copy(data, values.data(), std::ssize(values) * 4);
    return {data, std::is_integral_v<T> ? DType::Int32 : DType::Float32, std::move(shape),
            device()};
  }

  template <class T = float>
  static std::vector<T> get(const TensorView& view) {
    std::vector<T> values(view.shape[0] * view.shape[1]);
    copy(values.data(), view.data, std::ssize(values) * 4);
    return values;
  }

  GpuContext context(int64_t bytes) { return {nullptr, allocate(bytes), bytes}; }

  Floats run(const Experts& experts, const std::vector<int>& ids = {0, 1, 1, 0, 1, -1}) {
    const TensorView y = put(Floats(kTokens * kHidden, NAN), {kTokens, kHidden});
    experts.run(put(waves(kTokens * kHidden), y.shape), put(ids, {kTokens, 2}),
                put(Floats{1, 2, 3, 4, 5, 6}, {kTokens, 2}), y,
                context(experts.workspace_bytes(kTokens, 2, DType::Float32)));
    return get(y);
  }

  // Of one token.
  Floats run(const Linear& linear, const Floats& x) {
    const TensorView y = put(Floats(linear.out_features(), NAN), {1, linear.out_features()});
    linear.run(put(x, {1, linear.in_features()}), y,
               context(linear.workspace_bytes(1, DType::Float32)));
    return get(y);
  }

  template <class Module = Experts>
  static Module load(const StoredLayer& layer) {
    return Module::load(layer, {.device = device()});
  }

 private:
  std::vector<Buffer> memory_;
};

TEST(Checkpoint, ListsAllThatTheModelNeeds) {
  const Checkpoint checkpoint(released("w4a16-asym"));
  EXPECT_EQ(checkpoint.expert_layers(), std::vector{0});
  EXPECT_EQ(checkpoint.num_experts(), 2);
  EXPECT_EQ(checkpoint.quantized_linears().size(), 4);
  EXPECT_NE(checkpoint.config().find("qwen3_moe"), std::string::npos);
  EXPECT_EQ(checkpoint.experts(0).schemes(), std::vector<std::string>{"w4a16 g128 zero-points"});
  EXPECT_EQ(checkpoint.experts(0).bytes(), 60 * 1024);

  const Checkpoint source(released("source"));
  EXPECT_EQ(checkpoint.float_tensors().size() + 4, source.float_tensors().size());
  for (const std::string& name : checkpoint.float_tensors())
    EXPECT_EQ(checkpoint.read_tensor(name).bytes, source.read_tensor(name).bytes) << name;
  EXPECT_EQ(checkpoint.read_tensor("model.norm.weight").shape, Shape{kHidden});
}

TEST_P(ApiTest, BlocksLieInTheCallersMemoryAndOutliveTheCheckpoint) {
  const StoredLayer stored = Checkpoint(released("mixed")).experts(0);
  void* memory = allocate(stored.bytes());
  const Experts experts =
      Experts::load(stored, {.device = device(), .memory = memory, .memory_bytes = stored.bytes()});
  EXPECT_EQ(experts.block(0).data, memory);
  EXPECT_EQ(experts.block(0).shape[0] + experts.block(1).shape[0], stored.bytes());
  EXPECT_EQ(run(experts), run(Experts::load(released("mixed"), 0, {.device = device()})));

  const LoadOptions small{.device = device(), .memory = memory, .memory_bytes = stored.bytes() - 1};
  EXPECT_TRUE(
      refusal_of([&] { return Experts::load(stored, small); }).starts_with("memory: found"));
}

TEST_P(ApiTest, TheFirstShardHasTheOnlySectionAndTheOtherGivesZeros) {
  const Checkpoint checkpoint(released("w4afp8"));
  EXPECT_EQ(run(load(checkpoint.experts(0, {0, 2}))), run(load(checkpoint.experts(0))));
  EXPECT_EQ(checkpoint.experts(0, {1, 2}).bytes(), 0);
  EXPECT_EQ(run(load(checkpoint.experts(0, {1, 2}))), Floats(kTokens * kHidden, 0));
}

TEST_P(ApiTest, MappedIdsFindTheCopiesInASubset) {
  const Checkpoint checkpoint(released("w4afp8"));
  const TensorView local = put(std::vector<int>(6), {kTokens, 2});
  map_ids(put(std::vector{-1, 2}, {2}), put(std::vector{0, 1, 1, 2, -1, 1}, {kTokens, 2}), local);
  ASSERT_EQ(get<int>(local), (std::vector{-1, 2, 2, -1, -1, 2}));
  EXPECT_EQ(run(load(checkpoint.experts(0, {}, {{1, 0, 1}})), get<int>(local)),
            run(load(checkpoint.experts(0)), {-1, 1, 1, -1, -1, 1}));
}

TEST_P(ApiTest, AnUpdateChangesOneExpertAndRefusesAnotherScheme) {
  const Checkpoint checkpoint(released("w4afp8"));
  Experts experts = load(checkpoint.experts(0));
  const Floats before = run(experts);
  experts.update(0, Experts::load(checkpoint.experts(0)), 1);
  EXPECT_NE(run(experts), before);
  EXPECT_EQ(run(experts), run(load(checkpoint.experts(0, {}, {{1, 1}}))));

  const Experts other = Experts::load(released("w4a16"), 0);
  EXPECT_TRUE(refusal_of([&] { experts.update(0, other, 1); }).starts_with("expert 1: found"));
  EXPECT_TRUE(refusal_of([&] { experts.update(2, experts, 1); }).starts_with("place: found 2"));
}

TEST_P(ApiTest, DenseLayersAreFusedAndShardedByRows) {
  const Checkpoint checkpoint(released("w4a16"));
  const Floats x = waves(kHidden);
  Floats expected;
  for (const char* module : {kQuery, kKey}) {
    const Floats whole = run(load<Linear>(checkpoint.linear({module})), x);
    expected.insert(expected.end(), whole.begin() + (std::ssize(whole) / 2), whole.end());
  }
  EXPECT_EQ(run(load<Linear>(checkpoint.linear({kQuery, kKey}, {1, 2})), x), expected);
}

TEST_P(ApiTest, AShardOfColumnsIsTheLayerWithTheOtherInputsAtZero) {
  const Checkpoint checkpoint(released("w4a16"));
  const LoadOptions exact{.backend = Backend::Reference};
  Floats x = waves(kHidden);
  std::fill_n(x.begin(), kHidden / 2, 0.0F);
  const Linear whole = Linear::load(checkpoint.linear({kQuery}), exact);
  Floats expected(whole.out_features());
  whole.run({x.data(), DType::Float32, {1, kHidden}},
            {expected.data(), DType::Float32, {1, whole.out_features()}});

  const Floats found = run(load<Linear>(checkpoint.linear({kQuery}, {1, 2}, Split::Columns)),
                           {x.begin() + (kHidden / 2), x.end()});
  const float largest = std::ranges::max(expected);
  for (std::size_t i = 0; i < found.size(); ++i) EXPECT_NEAR(found[i], expected[i], largest / 100);
}

TEST(Checkpoint, ALayerLoadsOnlyAsWhatItIs) {
  const Checkpoint checkpoint(released("w4a16"));
  EXPECT_EQ(refusal_of([&] { return Linear::load(checkpoint.experts(0)); }),
            "found experts, expected a dense layer");
  EXPECT_EQ(refusal_of([&] { return Experts::load(checkpoint.linear({kQuery})); }),
            "found a dense layer, expected experts");
  const LoadOptions late{.quantization = Quantization{}};
  EXPECT_TRUE(refusal_of([&] {
                return Experts::load(checkpoint.experts(0), late);
              }).starts_with("found a quantization"));
}

TEST(Planner, CopiesTheHotExpert) {
  const auto plans = plan_placement({{90, 1, 1}}, {.ranks = 2, .slots_per_rank = 2});
  EXPECT_EQ(std::ranges::count(plans.at(0), 0), 2);
}

INSTANTIATE_TEST_SUITE_P(Devices, ApiTest, ::testing::Values(-1, 0),
                         [](const auto& info) { return info.param < 0 ? "cpu" : "gpu"; });

}  // namespace
}  // namespace moeq::testing

// Slots, the moves between them, the steps of the exchange, and uploads.
#include <atomic>
#include <barrier>
#include <cstring>
#include <numeric>
#include <thread>

#include "core/crc32c.hpp"
#include "core/error.hpp"
#include "core/tensor.hpp"
#include "cpu/exchange.hpp"
#include "cuda/common/exchange.hpp"
#include "cuda/runtime/upload.hpp"
#include "cuda/sm90/plan.hpp"
#include "parallel/slots.hpp"
#include "quant/activations.hpp"
#include "support/runners.hpp"

namespace moeq::testing {
namespace {

using exchange::MessageFormat;

// A warp as threads, which runs the GPU's division of the work where there is no GPU.
struct Lanes {
  static constexpr int kLanes = 4;

  [[nodiscard]] int64_t largest(int64_t value) const {
    shared[lane] = value;
    sync();
    const int64_t result = std::ranges::max(shared);
    sync();
    return result;
  }
  [[nodiscard]] float sum(float value) const {
    shared[lane] = std::bit_cast<int>(value);
    sync();
    float result = 0;
    for (const int64_t bits : shared) result += std::bit_cast<float>(static_cast<int>(bits));
    sync();
    return result;
  }
  void sync() const { barrier->arrive_and_wait(); }
  int64_t count(int64_t* counter) const { return std::atomic_ref(*counter)++; }

  int lane;
  std::barrier<>* barrier;
  std::span<int64_t> shared;
};

void run_in_lanes(const exchange::Step& step) {
  std::barrier barrier(Lanes::kLanes);
  std::array<int64_t, Lanes::kLanes> shared{};
  std::array<std::jthread, Lanes::kLanes> threads;
  for (int lane = 0; lane < Lanes::kLanes; ++lane) {
    threads[lane] = std::jthread([&, lane] {
      std::visit(
          [&](const auto& chosen) {
            for (int64_t row = 0; row < chosen.rows(); ++row) {
              chosen(row, Lanes{lane, &barrier, shared});
            }
          },
          step);
    });
  }
}

class ExchangeTest : public ::testing::TestWithParam<std::string> {
 protected:
  static constexpr int kRanks = 3;
  static constexpr int kExperts = 5;

  void SetUp() override {
    if (is_gpu() && cuda::device_count() == 0) GTEST_SKIP() << "this machine has no GPU";
  }
  static bool is_gpu() { return GetParam() == "gpu"; }

  static void run(const exchange::Step& step) {
    if (is_gpu()) {
      cuda::run_step(step, 0, nullptr);
    } else {
      (GetParam() == "lanes" ? run_in_lanes : cpu::run_step)(step);
    }
  }

  static void copy(void* target, const void* source, int64_t bytes) {
    if (is_gpu()) {
      cuda::copy(0, target, source, bytes);
    } else {
      std::memcpy(target, source, bytes);
    }
  }

  template <class T>
  T* put(const std::vector<T>& values) {
    const int64_t bytes = values.size() * sizeof(T);
    void* memory =
        buffers_.emplace_back(is_gpu() ? cuda::allocate(0, bytes) : host_buffer(bytes)).get();
    copy(memory, values.data(), bytes);
    return static_cast<T*>(memory);
  }

  template <class T>
  static std::vector<T> get(const T* memory, int64_t count) {
    std::vector<T> values(count);
    copy(values.data(), memory, count * sizeof(T));
    return values;
  }

  void check_round_trip(const Scheme& scheme, DType dtype, int columns, int top_k);

 private:
  Random random_{4};
  std::vector<Buffer> buffers_;
};

// The values that a matrix would multiply.
std::vector<float> as_multiplied(const std::uint16_t* row, const MessageFormat& format,
                                 const Scheme& scheme) {
  std::vector<float> values(format.columns);
  widen(row, format.dtype, values);
  simulate_input(values, scheme, 0);
  return values;
}

void ExchangeTest::check_round_trip(const Scheme& scheme, DType dtype, int columns, int top_k) {
  const Scheme plain;
  const LayerLayout layer(
      std::vector(kExperts, BlockLayout::expert({plain, plain, plain}, columns, 8, true)));
  const Slots slots = {0, 1, 2, -1, 0, 3, 4, 3, 0};
  Inputs inputs(layer, 21, top_k, random_, dtype);
  inputs.ids[0] = -1;
  inputs.ids.back() = kExperts;
  const int64_t choices = std::ssize(inputs.ids);
  Batch batch = inputs.batch(nullptr);
  batch.x = put(inputs.x);
  batch.ids = put(inputs.ids);
  batch.weights = put(inputs.weights);

  int64_t* loads = put(std::vector<int64_t>(kExperts));
  int64_t* counts = put(std::vector<int64_t>(kRanks));
  std::int32_t* destinations = put(std::vector<std::int32_t>(choices));
  exchange::Routes routes{inputs.tokens, top_k, destinations, put(inputs.ids)};
  run(exchange::FindSlots{batch, kExperts, kRanks, put(make_slot_map(layer, slots, kRanks)), loads,
                          0, -1, destinations});
  run(exchange::ClaimMessages{routes, counts});
  for (int expert = 0; expert < kExperts; ++expert) {
    ASSERT_EQ(get(loads, kExperts)[expert], std::ranges::count(inputs.ids, expert));
  }
  std::vector<int64_t> ends = get(counts, kRanks);
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  routes.ends = put(ends);

  const int64_t total = ends.back();
  const MessageFormat format{top_k, columns, dtype, scheme.activations,
                             scheme.scaling == ActivationScaling::PerGroup ? 128 : columns};
  std::byte* messages = put(std::vector<std::byte>(total * format.bytes()));
  std::uint16_t* x = put(std::vector<std::uint16_t>(total * columns));
  std::int32_t* ids = put(std::vector<std::int32_t>(total * top_k));
  float* weights = put(std::vector<float>(total * top_k));
  run(exchange::WriteMessages{batch, routes, format, messages});
  run(exchange::ReadMessages{total, format, messages, x, ids, weights});

  // Each message is told by its weights. Its reply is its rank's bit, plus the column's parity.
  const auto rows = get(x, total * columns);
  const auto row_ids = get(ids, total * top_k);
  const auto row_weights = get(weights, total * top_k);
  std::vector<std::int32_t> served(choices, -1);
  std::vector<float> replies(total * columns);
  std::vector<float> expected(inputs.tokens * columns);
  for (int64_t row = 0; row < total; ++row) {
    const int64_t rank = std::ranges::upper_bound(ends, row) - ends.begin();
    const int64_t first =
        std::ranges::find(inputs.weights, row_weights[row * top_k]) - inputs.weights.begin();
    ASSERT_LT(first, choices);
    const int64_t token = first / top_k;
    ASSERT_EQ(as_multiplied(&rows[row * columns], format, scheme),
              as_multiplied(&inputs.x[token * columns], format, scheme));
    for (int i = 0; i < top_k; ++i) {
      ASSERT_EQ(row_weights[(row * top_k) + i], inputs.weights[first + i]);
      if (row_ids[(row * top_k) + i] < 0) continue;
      ASSERT_EQ(served[first + i], -1);
      served[first + i] = slots[(3 * rank) + row_ids[(row * top_k) + i]];
    }
    for (int column = 0; column < columns; ++column) {
      replies[(row * columns) + column] = static_cast<float>((4 << rank) + (column % 2));
      expected[(token * columns) + column] += replies[(row * columns) + column];
    }
  }
  inputs.ids.back() = -1;
  EXPECT_EQ(served, inputs.ids);

  float* y = put(std::vector<float>(expected.size(), -1));
  run(exchange::SumReplies{routes, columns, DType::Float32, put(replies), y});
  EXPECT_EQ(get(y, std::ssize(expected)), expected);
}

TEST_P(ExchangeTest, EachChoiceReachesOneCopyWithTheSameCodes) {
  const std::vector<Scheme> schemes = {
      {},
      {.activations = ActivationType::Int8},
      {.activations = ActivationType::Fp8},
      {.activations = ActivationType::Int8, .scaling = ActivationScaling::PerGroup},
      {.activations = ActivationType::Fp8, .scaling = ActivationScaling::PerGroup}};
  for (const Scheme& scheme : schemes) {
    for (const DType dtype : {DType::BFloat16, DType::Float16}) {
      ASSERT_NO_FATAL_FAILURE(check_round_trip(scheme, dtype, 3, 1));
      ASSERT_NO_FATAL_FAILURE(check_round_trip(scheme, dtype, 643, 5));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, ExchangeTest, ::testing::Values("cpu", "lanes", "gpu"),
                         [](const auto& info) { return info.param; });

std::vector<std::pair<int, int>> moves_between(const Slots& current, const Slots& wanted, int ranks,
                                               int nodes) {
  std::vector<std::pair<int, int>> pairs;
  for (const Move& move : plan_moves(current, wanted, ranks, nodes)) {
    pairs.emplace_back(move.from, move.to);
  }
  return pairs;
}

TEST(ChooseExperts, LanesChooseWhatOneThreadDoes) {
  constexpr int kTokens = 20, kExperts = 42, kTopK = 5;
  Random random(2);
  std::vector<float> logits(kTokens * kExperts);
  for (float& logit : logits) logit = std::normal_distribution<float>()(random);
  for (const RoutingRule& rule : {RoutingRule{.normalizes = true}, {true, 6, 2, true, 0, 2.5F}}) {
    const auto choose = [&](const auto& run) {
      std::pair chosen{std::vector<int64_t>(kTokens * kTopK), std::vector<float>(kTokens * kTopK)};
      run(exchange::ChooseExperts{.rule = rule,
                                  .tokens = kTokens,
                                  .experts = kExperts,
                                  .top_k = kTopK,
                                  .logits = logits.data(),
                                  .ids = chosen.first.data(),
                                  .weights = chosen.second.data()});
      return chosen;
    };
    const auto [ids, weights] = choose(run_in_lanes);
    const auto [expected_ids, expected_weights] = choose(cpu::run_step);
    EXPECT_EQ(ids, expected_ids);
    for (std::size_t i = 0; i < weights.size(); ++i)
      EXPECT_NEAR(weights[i], expected_weights[i], 1e-6);
  }
}

TEST(Moves, ComeFromTheNearestCopyAndShareTheSending) {
  using Pairs = std::vector<std::pair<int, int>>;
  EXPECT_EQ(moves_between({0, 1, 0, 1}, {0, 1, 1, 0}, 2, 1), (Pairs{{3, 2}, {2, 3}}));
  EXPECT_EQ(moves_between({0, 1, 0, 1}, {0, 1, 0, 0}, 4, 2), (Pairs{{2, 3}}));
  EXPECT_EQ(moves_between({0, 0, 1, 1, 1}, {0, 0, 0, 0, 1}, 5, 1), (Pairs{{0, 2}, {1, 3}}));
  EXPECT_EQ(moves_between({0, 1, 0}, {0, 1, -1}, 3, 1), Pairs{});
}

TEST(Slots, ARankPlansTilesForItsOwnShareOfTheChoices) {
  const Scheme scheme = scheme_named("w4afp8");
  const LayerLayout layer(
      std::vector(128, BlockLayout::expert({scheme, scheme, scheme}, 4096, 1536, true)));
  EXPECT_LE(cuda::sm90::choose_plan({layer.in_slots(16, 8), 128, 8, {}}).tile_tokens, 32);
  EXPECT_GE(cuda::sm90::choose_plan({layer.in_slots(16, 1), 128, 8, {}}).tile_tokens, 64);
}

TEST(Crc32c, OfALongRunIsThatOfItsBytesOneByOne) {
  Random random(5);
  std::vector<std::byte> bytes(100'003);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  std::uint32_t expected = 7;
  for (const std::byte& byte : bytes) expected = crc32c({&byte, 1}, expected);
  for (const std::size_t cut : {0, 1, 255, 256, 257, 511, 512, 30'001}) {
    const std::span all(bytes);
    EXPECT_EQ(crc32c(all.subspan(cut), crc32c(all.first(cut), 7)), expected) << cut;
  }
}

TEST(GpuUpload, DeliversEveryPieceAndSurvivesAFailure) {
  if (cuda::device_count() == 0) GTEST_SKIP() << "this machine has no GPU";
  Random random(6);
  std::vector<std::uint64_t> words(3'000'001);
  for (std::uint64_t& word : words) word = random();
  const auto bytes = std::as_bytes(std::span(words));
  const Buffer target = cuda::allocate(0, std::ssize(bytes));
  for (int round = 0; round < 200; ++round) {
    EXPECT_THROW(cuda::Upload(0, 1).send(target.get(), 1, [](auto) { fail("unreadable"); }), Error);
  }

  cuda::Upload upload(0, 1);
  auto rest = bytes;
  upload.send(target.get(), std::ssize(bytes), [&](std::span<std::byte> piece) {
    std::ranges::copy(rest.first(piece.size()), piece.begin());
    rest = rest.subspan(piece.size());
  });
  upload.finish();
  std::vector<std::uint64_t> found(words.size());
  cuda::copy(0, found.data(), target.get(), std::ssize(bytes));
  EXPECT_TRUE(found == words);
}

}  // namespace
}  // namespace moeq::testing

// What the fast CPU kernels promise beyond the bounds of layer_test.cpp.
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>

#include "core/error.hpp"
#include "core/float_formats.hpp"
#include "core/parallel.hpp"
#include "cpu/activation.hpp"
#include "cpu/strip.hpp"
#include "cpu/tasks.hpp"
#include "quant/activations.hpp"
#include "support/support.hpp"

namespace moeq::testing {
namespace {

using cpu::Kernels;

std::vector<Kernels> fast_kernels() {
  std::vector kernels = {Kernels::Portable, Kernels::Avx2, Kernels::Avx512, Kernels::Amx};
  std::erase_if(kernels, [](Kernels each) { return !cpu::can_run(each); });
  return kernels;
}

// One dense matrix, with fp32 in and out so that no rounding hides a difference.
std::vector<float> multiply(const Layer& layer, std::span<const float> x, Kernels kernels) {
  const int64_t tokens = std::ssize(x) / layer.layout.inputs();
  std::vector<float> y(tokens * layer.layout.outputs(), NAN);
  cpu::run_layer(layer.layout, layer.table(),
                 {.tokens = tokens, .dtype = DType::Float32, .x = x.data(), .y = y.data()},
                 kernels);
  return y;
}

class CpuTest : public ::testing::TestWithParam<NamedScheme> {
 protected:
  static constexpr int64_t kRows = 100;
  static constexpr int64_t kColumns = 352;
  static constexpr int64_t kTokens = (2 * cpu::kMaxStripInputs) + 1;

  CpuTest() {
    for (float& value : x_) value = std::normal_distribution<float>()(random_);
  }

  Random random_{5};
  Layer layer_{{{random_matrix(GetParam().scheme, kRows, kColumns, random_)}}};
  std::vector<float> x_ = std::vector<float>(kTokens * kColumns);
};

TEST_P(CpuTest, EveryNumberOfTokensGivesTheSameBits) {
  for (const Kernels kernels : fast_kernels()) {
    const std::vector<float> all = multiply(layer_, x_, kernels);
    for (int64_t count = 1; count <= 17; ++count) {
      const int64_t first = kTokens - count;
      ASSERT_EQ(multiply(layer_, std::span(x_).subspan(first * kColumns), kernels),
                std::vector(all.begin() + (first * kRows), all.end()))
          << name_of(kernels) << ", " << count << " tokens";
    }
  }
}

TEST_P(CpuTest, OneTokenGivesTheSameBitsWhereStripsAreReadSideBySide) {
  const int64_t rows = int64_t{kTileRows} * 2 * thread_count() * (cpu::kStreams + 1) + 5;
  const Layer tall({{random_matrix(GetParam().scheme, rows, kColumns, random_)}});
  // Its int8 codes are then -128, whose products with weights of -128 are the largest.
  std::fill_n(x_.begin(), 8, -9.0F);
  for (const Kernels kernels : fast_kernels()) {
    std::vector<float> of_five = multiply(tall, std::span(x_).first(5 * kColumns), kernels);
    of_five.resize(rows);
    EXPECT_EQ(multiply(tall, std::span(x_).first(kColumns), kernels), of_five) << name_of(kernels);
  }
}

TEST_P(CpuTest, Avx2AndAvx512GiveTheSameBits) {
  if (!cpu::can_run(Kernels::Avx512)) GTEST_SKIP() << "this machine has no AVX-512 VNNI";
  EXPECT_EQ(multiply(layer_, x_, Kernels::Avx2), multiply(layer_, x_, Kernels::Avx512));
}

TEST_P(CpuTest, AmxAndAvx512GiveTheSameBits) {
  if (!cpu::can_run(Kernels::Amx)) GTEST_SKIP() << "this machine has no AMX";
  // Outliers, so that later terms are multiplied too.
  for (int64_t token = 0; token < kTokens; token += 2) x_[(token * kColumns) + 200] = 300;
  for (const int64_t tokens : {5L, 16L, 17L, 33L, 48L, kTokens}) {
    const auto x = std::span(x_).first(tokens * kColumns);
    EXPECT_EQ(multiply(layer_, x, Kernels::Amx), multiply(layer_, x, Kernels::Avx512)) << tokens;
  }
}

// Makes inputs that their first int8 term holds exactly: whole steps of each tile's largest. FP8
// has no 127 equal steps, so there a tile has only that and zero.
void round_to_one_term(const MatrixSource& matrix, std::span<float> xs) {
  std::vector<int64_t> order(matrix.columns);
  std::iota(order.begin(), order.end(), 0);
  if (matrix.scheme.reordered) {
    std::ranges::stable_sort(order, {}, [&](int64_t k) { return matrix.group_of_input[k]; });
  }
  const float steps = matrix.scheme.activations == ActivationType::Fp8 ? 1 : 127;
  for (int64_t i = 0; i < std::ssize(xs); ++i) {
    const int64_t k = i % matrix.columns;
    float& x = xs[i - k + order[k]];
    x = k % kTileColumns == 0 ? -1 : std::round(std::clamp(x / 2, -1.0F, 1.0F) * steps) / steps;
    x *= static_cast<float>(1 + ((i / matrix.columns + k / kTileColumns) % 6));
  }
}

// Against sums in double.
void expect_exact_products(const MatrixSource& matrix, std::vector<float> xs, Kernels kernels) {
  if (multiplies_integers(matrix.scheme, kernels) &&
      matrix.scheme.activations != ActivationType::Int8) {
    round_to_one_term(matrix, xs);
  }
  const std::vector<float> y = multiply(Layer({{matrix}}), xs, kernels);
  const QuantizedRows plain = matrix.read(0, matrix.rows);
  std::vector<float> weights(matrix.columns);
  for (int64_t token = 0; token < std::ssize(xs) / matrix.columns; ++token) {
    const auto x = std::span(xs).subspan(token * matrix.columns, matrix.columns);
    simulate_input(x, matrix.scheme, matrix.input_scale);
    for (int64_t row = 0; row < matrix.rows; ++row) {
      plain.dequantize(row, matrix.group_of_input, weights);
      double sum = 0;
      double size = 0;
      for (int64_t k = 0; k < matrix.columns; ++k) {
        sum += double{weights[k]} * x[k];
        size += std::abs(weights[k] * x[k]);
      }
      ASSERT_NEAR(y[(token * matrix.rows) + row], sum, 1e-6 * size)
          << name_of(kernels) << ", " << matrix.rows << " x " << matrix.columns;
    }
  }
}

TEST_P(CpuTest, RandomShapesAreMultipliedExactly) {
  const auto up_to = [&](int most) { return std::uniform_int_distribution(1, most)(random_); };
  for (int round = 0; round < 8; ++round) {
    const int rows = up_to(140);
    const MatrixSource matrix = random_matrix(GetParam().scheme, rows, up_to(420), random_);
    const std::vector xs(x_.begin(), x_.begin() + (up_to(7) * matrix.columns));
    for (const Kernels kernels : fast_kernels()) expect_exact_products(matrix, xs, kernels);
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuTest, ::testing::ValuesIn(all_schemes()), test_name);

TEST(Cpu, EveryFiniteFp8AndFp16WeightIsDecoded) {
  for (const Scheme& scheme : {scheme_named("wfp8a16"), scheme_named("fp16")}) {
    const bool fp8 = scheme.weights == WeightType::Fp8;
    std::vector<std::uint16_t> codes;
    std::vector<float> expected;
    for (int bits = 0; bits < (fp8 ? 256 : 65536); ++bits) {
      const float value = fp8 ? fp8_to_float(bits) : fp16_to_float(bits);
      if (!std::isfinite(value)) continue;
      codes.push_back(bits);
      expected.push_back(value);
    }
    MatrixSource matrix{.scheme = scheme, .rows = std::ssize(codes), .columns = 1};
    matrix.read = [&](int64_t first, int64_t count) {
      QuantizedRows rows(scheme, count, 1);
      for (int64_t i = 0; i < count; ++i) std::memcpy(rows.row(i), &codes[first + i], fp8 ? 1 : 2);
      std::ranges::fill(rows.scales, 1);
      return rows;
    };
    const Layer layer({{matrix}});
    for (const Kernels kernels : fast_kernels()) {
      EXPECT_TRUE(multiply(layer, std::vector{1.0F}, kernels) == expected) << name_of(kernels);
    }
  }
}

// The test above has padding beside every code, and zeros take another way than normal codes alone.
TEST(Cpu, EveryFp8WeightIsDecodedAmongNormalOnes) {
  for (const Scheme& scheme : {scheme_named("wfp8a16"), scheme_named("wfp8a16_g32")}) {
    const auto code_of = [](int64_t row) { return row % 128 == 127 ? 0x38 : row; };
    for (const int column : {0, 1, 2, 3, 77}) {
      MatrixSource matrix{.scheme = scheme, .rows = 256, .columns = 128};
      matrix.read = [&](int64_t first, int64_t count) {
        QuantizedRows rows(scheme, count, 128);
        std::memset(rows.row(0), 0xC1, count * 128);
        for (int64_t i = 0; i < count; ++i) rows.row(i)[column] = code_of(first + i);
        std::ranges::fill(rows.scales, 1);
        return rows;
      };
      std::vector<float> x(128);
      x[column] = 1;
      for (const Kernels kernels : fast_kernels()) {
        const std::vector<float> y = multiply(Layer({{matrix}}), x, kernels);
        for (int row = 0; row < 256; ++row) ASSERT_EQ(y[row], fp8_to_float(code_of(row))) << row;
      }
    }
  }
}

TEST(Cpu, TheLargestFp4SumsDoNotOverflow) {
  for (const char* name : {"mxfp4", "nvfp4"}) {
    MatrixSource matrix{.scheme = scheme_named(name), .rows = 1, .columns = 128};
    matrix.read = [&](int64_t /*first*/, int64_t /*count*/) {
      QuantizedRows rows(matrix.scheme, 1, 128);
      std::memset(rows.row(0), float_to_fp4(6), 128);
      std::ranges::fill(rows.scales, 1);
      std::ranges::fill(rows.tensor_scales, 1);
      return rows;
    };
    for (const Kernels kernels : fast_kernels()) {
      for (const std::size_t tokens : {1, 7}) {
        EXPECT_EQ(multiply(Layer({{matrix}}), std::vector<float>(tokens * 128, -127), kernels),
                  std::vector<float>(tokens, -127 * 6 * 128));
      }
    }
  }
}

TEST(Cpu, SwigluIsRightToTheLastFewBits) {
  std::vector<float> gate = {0, 3e38F, -3e38F, 1e-30F};
  for (int i = -12000; i <= 12000; ++i) gate.push_back(static_cast<float>(i) / 101);
  const std::vector<float> up(gate.size(), -0.75F);
  std::vector<float> found(gate.size());
  cpu::activate({}, gate.data(), up.data(), found, Kernels::Portable);
  for (std::size_t i = 0; i < gate.size(); ++i) {
    const double expected = gate[i] / (1 + std::exp(-double{gate[i]})) * up[i];
    // Float's e^x overflows a little before the result underflows.
    ASSERT_NEAR(found[i], expected, (4e-7 * std::abs(expected)) + 1e-36) << gate[i];
  }
  gate = {NAN, INFINITY, -INFINITY};
  cpu::activate({}, gate.data(), up.data(), gate, Kernels::Portable);
  for (const float value : gate) EXPECT_FALSE(std::isfinite(value));
}

TEST(Cpu, TasksCoverEverythingOnce) {
  Random random(1);
  for (int round = 0; round < 50; ++round) {
    std::vector<cpu::MatrixWork> matrices(random() % 5);
    std::map<std::array<int64_t, 3>, int> expected;
    for (int64_t m = 0; m < std::ssize(matrices); ++m) {
      matrices[m] = {static_cast<int64_t>(1 + (random() % 9)),
                     static_cast<int64_t>(random() % 110)};
      for (int64_t i = 0; i < matrices[m].row_tiles * matrices[m].inputs; ++i) {
        expected[{m, i / matrices[m].inputs, i % matrices[m].inputs}] = 1;
      }
    }
    std::map<std::array<int64_t, 3>, int> found;
    for (const cpu::Task& task : cut_into_tasks(matrices, 1 + round)) {
      ASSERT_LE(task.inputs, cpu::kMaxStripInputs);
      for (int64_t i = 0; i < task.row_tiles * task.inputs; ++i) {
        ++found[{task.matrix, task.first_row_tile + (i / task.inputs),
                 task.first_input + (i % task.inputs)}];
      }
    }
    ASSERT_TRUE(found == expected) << round;
  }
}

TEST(Cpu, OneTokenKeepsEveryThreadBusyToTheEnd) {
  const std::vector<cpu::MatrixWork> experts(8, {.row_tiles = 24, .inputs = 1});
  for (const int threads : {2, 5, 16, 64}) {
    std::vector<int64_t> strips(threads);
    for (const cpu::Task& task : cut_into_tasks(experts, threads)) {
      *std::ranges::min_element(strips) += task.row_tiles;
    }
    EXPECT_EQ(std::ranges::max(strips), ceil_div(8 * 24, threads)) << threads;
  }
}

TEST(Cpu, KernelsAreForcedByNameOrRefused) {
  for (const Kernels kernels : fast_kernels()) {
    EXPECT_EQ(cpu::kernels_named(name_of(kernels)), kernels);
  }
  EXPECT_EQ(cpu::kernels_named("Portable"), Kernels::Portable);
  EXPECT_THROW(cpu::kernels_named("avx"), Error);
  if (!cpu::can_run(Kernels::Avx512)) {
    EXPECT_THROW(cpu::kernels_named("avx512"), Error);
  }
}

}  // namespace
}  // namespace moeq::testing

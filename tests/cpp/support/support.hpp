// Random layers of any scheme, and a way to run them anywhere.
#pragma once

#include <gtest/gtest.h>

#include <random>
#include <string>
#include <vector>

#include "core/batch.hpp"
#include "core/buffer.hpp"
#include "cpu/layer.hpp"
#include "layout/pack.hpp"

namespace moeq::testing {

using Random = std::mt19937_64;

struct NamedScheme {
  std::string name;
  Scheme scheme;

  friend std::ostream& operator<<(std::ostream& out, const NamedScheme& named) {
    return out << named.name;
  }
};

// At least one for each decoder, and for each way of treating the input.
const std::vector<NamedScheme>& all_schemes();
Scheme scheme_named(const std::string& name);

LayerLayout layout_for(const Scheme& scheme, int64_t hidden, int64_t intermediate, int experts);

inline std::string test_name(const ::testing::TestParamInfo<NamedScheme>& info) {
  return info.param.name;
}

// Uses every code, and scales of either sign and of zero. Outputs have about unit size.
MatrixSource random_matrix(const Scheme& scheme, int64_t rows, int64_t columns, Random& random);

// Limits that a good part of the values pass.
inline constexpr ExpertFunction kLikeGptOss = {
    .alpha = 1.702F, .gate_limit = 1, .up_limit = 1, .up_offset = 1, .has_biases = true};

struct Layer {
  explicit Layer(std::vector<BlockSource> blocks, const ExpertFunction& function = {});

  // Gate and up are fused. Down is rotated if the scheme and its size allow.
  static BlockSource expert(const Scheme& scheme, int64_t hidden, int64_t intermediate,
                            Random& random);
  static Layer uniform(const Scheme& scheme, int experts, int64_t hidden, int64_t intermediate,
                       Random& random);
  // One expert of each scheme, and two whose gate and up differ. Their down takes 16 bits, so that
  // no rounding boundary blurs a comparison.
  static Layer mixed(int64_t hidden, int64_t intermediate, Random& random);
  // A dense matrix with a row of 256 of each code. Its scales, and that of its input, are 1.
  static Layer of_two_codes(Scheme scheme, int first, int second);

  // The same experts in another order, with gaps between them, and on both sides of the base.
  [[nodiscard]] Layer scattered(Random& random) const;

  [[nodiscard]] AddressTable table() const {
    return {bytes.get() + base, addresses.data(), layout.experts()};
  }

  std::vector<BlockSource> sources;
  std::vector<std::vector<float>> biases;  // Random ones, if the function has any.
  LayerLayout layout;
  Buffer bytes;
  int64_t size = layout.bytes();
  int64_t base = 0;
  std::vector<ExpertAddress> addresses = layout.addresses();
};

struct Inputs {
  Inputs(const LayerLayout& layout, int64_t tokens, int top_k, Random& random,
         DType dtype = DType::BFloat16);

  void set(int64_t token, int64_t column, float value);
  [[nodiscard]] Batch batch(void* y) const;

  int64_t tokens;
  int top_k;
  int64_t columns;
  DType dtype;
  std::vector<std::uint16_t> x;
  std::vector<std::int32_t> ids;  // Empty for a dense layer.
  std::vector<float> weights;
};

struct Output {
  [[nodiscard]] std::vector<float> row(int64_t token) const;
  bool operator==(const Output&) const = default;

  int64_t columns;
  DType dtype;
  std::vector<std::uint16_t> bits;
};

// Every value is NaN, so that one left unwritten shows.
Output poisoned_output(const LayerLayout& layout, const Inputs& inputs);

// The workspace starts as 0xFF bytes.
Output run_on_cpu(const Layer& layer, const Inputs& inputs, cpu::Kernels kernels);

// Every row's relative L2 distance is within the bound. A row of zeros must be matched exactly.
::testing::AssertionResult rows_match(const Output& found, const Output& expected, double bound);

}  // namespace moeq::testing

// Decodes a tile to floats, in its own order, and multiplies it with rows put in the same order.
// Written with vector types, it is built for the target's baseline and for AVX2.
#include <array>
#include <cstring>
#include <vector>

#include "core/float_formats.hpp"
#include "core/tensor.hpp"
#include "cpu/product.hpp"
#include "layout/pack.hpp"
#include "quant/activations.hpp"

namespace moeq::cpu {
namespace {

constexpr int kLanes = 8;
constexpr int kRowsAtOnce = 16;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using TileRow = std::array<float, kTileColumns>;

// The columns of a tile's row, in the order of their addresses.
constexpr std::array<std::uint8_t, kTileColumns> columns_by_address(int bits) {
  std::array<std::uint8_t, kTileColumns> columns{};
  for (int i = 0; i < kTileColumns; ++i) columns[i] = static_cast<std::uint8_t>(i);
  std::ranges::sort(columns, {}, [=](int column) { return code_offset(bits, 0, column); });
  return columns;
}

// Splits units of kUnit elements, which alternate between the pair's rows.
template <class Element, int kUnit, class Convert>
void decode_alternating(const std::byte* pair, TileRow& upper, TileRow& lower,
                        const Convert& convert) {
  constexpr int kPerSlab = kPairBytes / sizeof(Element) / 2;
  std::array<std::array<Element, kTileColumns>, 2> rows{};
  for (int i = 0; i < kTileColumns; i += kUnit) {
    const std::byte* units = pair + (i / kPerSlab * kSlabBytes) + (i % kPerSlab / kUnit * 8);
    std::memcpy(&rows[0][i], units, 4);
    std::memcpy(&rows[1][i], units + 4, 4);
  }
  for (int i = 0; i < kTileColumns; ++i) upper[i] = convert(rows[0][i]);
  for (int i = 0; i < kTileColumns; ++i) lower[i] = convert(rows[1][i]);
}

void decode_pair(const MatrixLayout& matrix, const std::byte* pair, TileRow& upper,
                 TileRow& lower) {
  switch (matrix.scheme.weights) {
    case WeightType::Int4:
      for (int slab = 0; slab < 2; ++slab) {
        const auto* bytes = at_byte<std::uint8_t>(pair, int64_t{slab} * kSlabBytes);
        const bool zigzag = matrix.zigzag();
        for (int i = 0; i < kPairBytes; ++i) {
          upper[(slab * kPairBytes) + i] = static_cast<float>(decode_nibble(bytes[i] & 15, zigzag));
          lower[(slab * kPairBytes) + i] = static_cast<float>(decode_nibble(bytes[i] >> 4, zigzag));
        }
      }
      break;
    case WeightType::Int8:
      decode_alternating<std::int8_t, 4>(pair, upper, lower,
                                         [](std::int8_t code) { return static_cast<float>(code); });
      break;
    case WeightType::Fp8:
      decode_alternating<std::uint8_t, 4>(pair, upper, lower,
                                          [](std::uint8_t bits) { return fp8_to_float(bits); });
      break;
    case WeightType::Float16:
      decode_alternating<std::uint16_t, 2>(pair, upper, lower,
                                           [](std::uint16_t bits) { return fp16_to_float(bits); });
      break;
    default:
      decode_alternating<std::uint16_t, 2>(pair, upper, lower,
                                           [](std::uint16_t bits) { return bf16_to_float(bits); });
  }
}

class FloatProduct final : public Product {
 public:
  FloatProduct(const ProductArgs& args, bool avx2)
      : matrix_(args.matrix),
        block_(args.block),
        rows_(args.rows),
        avx2_(avx2),
        inputs_(args.rows * matrix_.padded_columns()) {
    static constexpr std::array kOrders = {columns_by_address(4), columns_by_address(8),
                                           columns_by_address(16)};
    column_at_ = kOrders[matrix_.scheme.weight_bits() / 8];
    for (int i = 0; i < kTileColumns; ++i) {
      group_at_[i] =
          static_cast<std::uint8_t>(column_at_[i] * matrix_.groups_per_tile / kTileColumns);
    }
  }

  void set_input(int64_t row, std::span<float> values) override {
    simulate_input(values, matrix_.scheme, input_scale_of(matrix_, block_));
    const auto order = input_order_of(matrix_, block_);
    for (int64_t tile = 0; tile < matrix_.column_tiles; ++tile) {
      float* target = &inputs_[((tile * rows_) + row) * kTileColumns];
      for (int i = 0; i < kTileColumns; ++i) {
        const int64_t column = (tile * kTileColumns) + column_at_[i];
        if (column < matrix_.columns) target[i] = values[order.empty() ? column : order[column]];
      }
    }
  }

  void multiply(int64_t row_tile, float* sums) const override {
    if (avx2_) {
      multiply_avx2(row_tile, sums);
    } else {
      multiply_portable(row_tile, sums);
    }
  }

 private:
#ifdef __x86_64__
  __attribute__((target("avx2,fma"), flatten))
#endif
  void multiply_avx2(int64_t row_tile, float* sums) const {
    multiply_portable(row_tile, sums);
  }

  void multiply_portable(int64_t row_tile, float* sums) const {
    for (int64_t first = 0; first < rows_; first += kRowsAtOnce) {
      const int rows = static_cast<int>(std::min<int64_t>(kRowsAtOnce, rows_ - first));
      Floats totals[kRowsAtOnce][kTileRows];
      std::memset(static_cast<void*>(totals), 0, rows * sizeof(totals[0]));
      for (int64_t tile = 0; tile < matrix_.column_tiles; ++tile) {
        add_tile(block_ + matrix_.tile_offset(row_tile, tile),
                 &inputs_[((tile * rows_) + first) * kTileColumns], rows, totals);
      }
      for (int i = 0; i < rows * kTileRows; ++i) {
        const Floats& lanes = totals[i / kTileRows][i % kTileRows];
        sums[(first * kTileRows) + i] = ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) +
                                        ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7]));
      }
    }
  }

  void apply_scales(const std::byte* tile, const float* scales, int row, TileRow& weights) const {
    const auto* zero_points = at_byte<std::int8_t>(tile, matrix_.zero_points_offset);
    const auto zero_point = [&](int index) {
      return matrix_.scheme.zero_points ? static_cast<float>(zero_points[index]) : 0.0F;
    };
    if (matrix_.groups_per_tile == 1) {
      const float zero = zero_point(scale_index(row, 0));
      const float scale = scales[scale_index(row, 0)];
      for (float& weight : weights) weight = (weight - zero) * scale;
    } else if (matrix_.groups_per_tile > 1) {
      // Four neighbours are always of one group.
      for (int first = 0; first < kTileColumns; first += 4) {
        const int index = scale_index(row, group_at_[first]);
        const float zero = zero_point(index);
        const float scale = scales[index];
        for (int i = first; i < first + 4; ++i) weights[i] = (weights[i] - zero) * scale;
      }
    }
  }

  void add_tile(const std::byte* tile, const float* inputs, int rows,
                Floats (*totals)[kTileRows]) const {
    std::array<float, std::size_t{8} * kTileRows> scales;  // NOLINT(*-member-init): filled next.
    read_tile_scales(matrix_, tile, scales);
    // Four weight rows at a time, so that each input that is loaded serves four.
    for (int pair = 0; pair < kTilePairs; pair += 2) {
      const std::array outputs = {pair, pair + kTilePairs, pair + 1, pair + 1 + kTilePairs};
      alignas(Floats) std::array<TileRow, 4> weights;  // NOLINT(*-member-init): filled next.
      decode_pair(matrix_, tile + (pair * kPairBytes), weights[0], weights[1]);
      decode_pair(matrix_, tile + ((pair + 1) * kPairBytes), weights[2], weights[3]);
      for (int j = 0; j < 4; ++j) apply_scales(tile, scales.data(), outputs[j], weights[j]);
      for (int row = 0; row < rows; ++row) {
        Floats sums[4] = {};
        for (int i = 0; i < kTileColumns; i += kLanes) {
          Floats input;
          std::memcpy(&input, inputs + (row * kTileColumns) + i, sizeof(input));
          for (int j = 0; j < 4; ++j) {
            Floats weight;
            std::memcpy(&weight, &weights[j][i], sizeof(weight));
            sums[j] += weight * input;
          }
        }
        for (int j = 0; j < 4; ++j) totals[row][outputs[j]] += sums[j];
      }
    }
  }

  const MatrixLayout& matrix_;
  const std::byte* block_;
  int64_t rows_;
  bool avx2_;
  std::array<std::uint8_t, kTileColumns> column_at_{};
  std::array<std::uint8_t, kTileColumns> group_at_{};
  std::vector<float> inputs_;  // [column tile][row][kTileColumns]
};

}  // namespace

std::unique_ptr<Product> float_product(const ProductArgs& args, bool avx2) {
  return std::make_unique<FloatProduct>(args, avx2);
}

}  // namespace moeq::cpu

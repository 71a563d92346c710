// One matrix times a few rows, which is all that differs between the CPU back ends.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "layout/layout.hpp"

namespace moeq::cpu {

class Product {
 public:
  Product() = default;
  Product(const Product&) = delete;
  Product& operator=(const Product&) = delete;
  virtual ~Product() = default;

  // Takes one input row, which it may overwrite. Threads may set different rows at once.
  virtual void set_input(int64_t row, std::span<float> values) = 0;

  // Writes sums[row][kTileRows] for one row tile. Threads may compute different tiles at once.
  virtual void multiply(int64_t row_tile, float* sums) const = 0;
};

struct ProductArgs {
  const MatrixLayout& matrix;
  const std::byte* block;
  int64_t rows;
};

// Unpacks to the plain form, dequantizes, and sums in double.
std::unique_ptr<Product> reference_product(const ProductArgs& args);

// Any scheme, exactly as declared, with float sums.
std::unique_ptr<Product> float_product(const ProductArgs& args, bool avx2);

// Integer weights with one scale per tile, times int8 activations.
inline bool has_integer_product(const Scheme& scheme) {
  if (scheme.group_size % kTileColumns != 0) return false;
  if (scheme.weights == WeightType::Int8) return !scheme.zero_points;
  return scheme.weights == WeightType::Int4;
}
std::unique_ptr<Product> integer_product_avx2(const ProductArgs& args);

}  // namespace moeq::cpu

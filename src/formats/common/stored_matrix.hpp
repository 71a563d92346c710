// Reading a matrix whose tensors hold row-major codes and a grid of scales, as most formats do.
#pragma once

#include <string>
#include <vector>

#include "io/tensor_store.hpp"
#include "quant/quantized_matrix.hpp"

namespace moeq {

// Where a matrix is: a module of its own, or some rows of one slice of a fused 3-D module.
struct Module {
  [[nodiscard]] std::string tensor(const std::string& suffix) const { return name + "." + suffix; }
  // transformers' fused parameters have no ".weight".
  [[nodiscard]] std::string weight(const TensorStore& store) const {
    return slices > 0 && store.contains(name) ? name : tensor("weight");
  }

  // Takes the size that the tensor has, if it is not known yet.
  void settle_size(const StoredTensor& tensor, const Shape& size);
  // Of a tensor that has these axes for each row.
  [[nodiscard]] Shape shape_with(const Shape& of_row) const;
  // Only floats are read transposed.
  void require_rows_of_inputs(const StoredTensor& codes) const;

  std::string name;
  int64_t rows = 0;  // Both are 0 if only the tensors can tell.
  int64_t columns = 0;

  int64_t slices = 0;  // 0 unless fused.
  int64_t slice = 0;
  int64_t slice_rows = 0;
  int64_t first_row = 0;
  // Gate and up may have been quantized apart and then joined, each with scales of its own.
  bool may_be_joined = false;
  bool is_transposed = false;  // Each slice.
};

enum class Packing : std::uint8_t {
  None,         // One element per weight.
  Int32Offset,  // Codes plus 2^(bits - 1), lowest first, in int32 words; zero points along the
                // rows.
  Int8Pairs,    // Two's-complement nibbles, the even column in the low one.
  Unrounded,    // Floats, which are divided by the scales and rounded in their own precision.
  Dequantized,  // Floats, each of which is a code times its scale.
};

// The scheme's scale type is taken from the tensor. Names that the scheme does not need are unused.
struct Storage {
  Scheme scheme;
  Packing packing = Packing::None;
  std::string codes;
  std::string scales;
  std::string zero_points;
  std::string groups;
  std::string input_scale;
  std::string shape;  // Optional.
};

struct StoredMatrix {
  MatrixSource source;
  std::vector<std::string> tensors;
};

// Both check every tensor's dtype and shape. The store must outlive the result.
StoredMatrix open_quantized(const TensorStore& store, Module module, const Storage& storage);
StoredMatrix open_unquantized(const TensorStore& store, Module module);

// Each input's group. Empty if the table is not set, or keeps the inputs in order.
std::vector<std::int32_t> read_groups(const StoredTensor& tensor, const Module& module,
                                      const Scheme& scheme);

}  // namespace moeq

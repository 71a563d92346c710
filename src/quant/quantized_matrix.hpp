// The one plain form of a matrix. Every reader yields it, and every writer takes it.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/scheme.hpp"

namespace moeq {

// Consecutive rows of a matrix, in its own column order.
struct QuantizedRows {
  QuantizedRows(const Scheme& scheme, int64_t rows, int64_t columns);

  [[nodiscard]] int64_t row_bytes() const;
  [[nodiscard]] std::uint8_t* row(int64_t index) { return codes.data() + (index * row_bytes()); }
  [[nodiscard]] const std::uint8_t* row(int64_t index) const {
    return codes.data() + (index * row_bytes());
  }

  // The weights of one row. `group_of_input` is empty unless the scheme is reordered.
  void dequantize(int64_t index, std::span<const std::int32_t> group_of_input,
                  std::span<float> weights) const;

  Scheme scheme;
  int64_t rows;
  int64_t columns;
  int64_t groups;
  // One signed byte per integer code, even at 4 bits; otherwise the bits of the float.
  std::vector<std::uint8_t> codes;
  // [rows][groups], also where rows share a scale. Formats store scales times constants of their
  // own, and only in double does such a number come back to the last bit.
  std::vector<double> scales;
  std::vector<std::int8_t> zero_points;  // Likewise, or empty.
  // [rows], or empty. They multiply the scales: NVFP4's tensor scale, which stacked matrices do not
  // share, or the upper level of two.
  std::vector<double> tensor_scales;
};

// Matrices are read in bands of this many rows, so that no step holds a whole one and all cores can
// share one.
inline constexpr int64_t kBandRows = 128;

// (first byte, target)
using ByteReader = std::function<void(int64_t, std::span<std::byte>)>;

// Row-major bf16, fp16 or fp32 values.
struct StoredFloats {
  DType dtype{};
  ByteReader read;
  // If they are in memory, a GPU that holds them reads them in place.
  Device device{};
  const std::byte* data = nullptr;
};

enum class Rounding : std::uint8_t;

// A matrix that can be read, wherever it is.
struct MatrixSource {
  std::string name;  // For messages.
  Scheme scheme;
  int64_t rows = 0;
  int64_t columns = 0;
  double input_scale = 0;                    // If the activations are static.
  std::vector<std::int32_t> group_of_input;  // If the scheme is reordered.

  // (first row, count). The first row is a multiple of kBandRows. Safe to call from many threads.
  std::function<QuantizedRows(int64_t, int64_t)> read;

  std::optional<StoredFloats> floats;  // If it is unquantized, and stored plainly.
  // If `read` quantizes such floats, which a GPU can then do in its place.
  std::optional<std::pair<StoredFloats, Rounding>> origin;

  [[nodiscard]] int64_t bands() const { return ceil_div(rows, kBandRows); }

  // Refuses NaN and infinite weights and scales.
  [[nodiscard]] QuantizedRows read_band(int64_t band) const;

  // All weights, as [rows][columns], on all cores.
  void dequantize(std::span<float> weights) const;
};

MatrixSource float_matrix(std::string name, int64_t rows, int64_t columns, StoredFloats floats);

}  // namespace moeq

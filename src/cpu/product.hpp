// Multiplying a matrix: the kernel for its scheme, and the form in which that takes an input.
#pragma once

#include <cstddef>
#include <span>

#include "cpu/kernels.hpp"
#include "cpu/strip.hpp"
#include "cpu/terms.hpp"

namespace moeq::cpu {

class Product {
 public:
  // `without_terms` takes the float kernel where the integer one would need terms.
  Product(const MatrixLayout& matrix, Kernels kernels, bool without_terms = false);

  [[nodiscard]] const MatrixLayout& matrix() const { return matrix_; }

  [[nodiscard]] int64_t padded_columns() const { return matrix_.column_tiles * kTileColumns; }

  // Whether a prepared input is only the first of its terms, so that its sums need a Refiner.
  [[nodiscard]] bool has_terms() const {
    return takes_integers() && matrix_.scheme.activations != ActivationType::Int8;
  }
  [[nodiscard]] TermFormat term_format() const;

  // A multiple of the cache line.
  [[nodiscard]] int64_t input_bytes() const;

  // Rotates and quantizes one row, in `values` of padded_columns(). With terms, it leaves the rest
  // there. Unless the scheme has_own_input(), the result serves every block of this layout.
  void prepare(const std::byte* block, std::span<float> values, std::byte* input) const;

  // Some prepared inputs in the form that AMX takes, or null if it is not to multiply them.
  [[nodiscard]] Buffer interleave(std::span<const std::byte* const> inputs) const;

  // Sets one StripSums for each of up to kMaxStripInputs prepared inputs. With terms, it also
  // sets each row's largest scale.
  void multiply(const std::byte* block, int64_t row_tile, std::span<const std::byte* const> inputs,
                const Buffer& interleaved, StripSums* sums, StripSums* largest_scales) const;

  // The same for one tile, with what the inputs have for that tile.
  void multiply_tile(const std::byte* block, int64_t row_tile, int64_t column_tile,
                     std::span<const std::byte* const> inputs, StripSums* sums) const;

  [[nodiscard]] bool has_streams() const { return stream_ != nullptr; }

  // With one input: sets both for each of the kStreams row tiles first, first + step, ...
  void multiply_streams(const std::byte* block, int64_t first, int64_t step,
                        std::span<const std::byte* const> inputs, StripSums* sums,
                        StripSums* largest_scales) const;

 private:
  enum class Form : std::uint8_t { PlainFloats, PackedFloats, Int8, Int16 };

  [[nodiscard]] bool takes_integers() const { return form_ == Form::Int8 || form_ == Form::Int16; }
  void run(const Strip& strip) const;

  const MatrixLayout& matrix_;
  int groups_;  // Of a tile, as the kernel takes it.
  Form form_ = Form::PackedFloats;
  bool has_amx_ = false;
  void (*kernel_)(const Strip&) = multiply_floats_portable;
  void (*stream_)(std::span<const Strip>) = nullptr;
};

}  // namespace moeq::cpu

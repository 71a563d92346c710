// What every family's kernels are told of one matrix product.
#pragma once

#include "cuda/common/codec.hpp"
#include "cuda/common/passes.hpp"
#include "cuda/common/row_room.hpp"

namespace moeq::cuda {

// Where a GEMM writes: [rows][pitch], of which `columns` are wanted.
struct GemmOutput {
  void* data = nullptr;
  DType dtype = DType::BFloat16;
  int pitch = 0;
  int columns = 0;
  bool stays_in_cache = false;  // See store_policy.
};

// How two words of a tile become the fp32 scales of a pair of rows.
struct ScaleFormat {
  static constexpr ScaleFormat of(DType dtype) {
    if (dtype == DType::Float32) return {8, 1, 4, 0xFFFFFFFF};
    if (dtype == DType::BFloat16) return {4, 0x10000, 0, 0xFFFF0000};
    if (dtype == DType::Int8) return {4};
    if (dtype == DType::Float16) return {.pair_bytes = 4, .is_fp16 = true};
    return {2};
  }

  std::uint32_t pair_bytes = 0;
  std::uint32_t first_factor = 0;
  std::uint32_t second_offset = 0;
  std::uint32_t second_mask = 0;
  bool is_fp16 = false;
};

// What the kernels need of a MatrixLayout.
struct MatrixTiles {
  int64_t offset = 0;
  int row_tiles = 0;
  int column_tiles = 0;
  int tile_bytes = 0;
  int scales_offset = 0;
  int zero_points_offset = 0;  // 0 if there are none.
  int group_shift = 0;         // log2 of the inputs that share a scale within a tile.
  ScaleFormat scale_format;
  float scale_limit = 0;  // See RowUnits.
  bool gated = false;
  int tensor_scales_offset = 0;   // 0 if there are none.
  int64_t row_scales_offset = 0;  // In the block, if the scales have two levels.
  Fp4Factors fp4_factors;
};

// What becomes of a matrix's scaled sums.
struct Epilogue {
  int first_bias = -1;   // Among the floats that start the block; -1 if there are none.
  int rows = 0;          // The biases of a gated matrix's up rows lie so many after the gate's.
  bool is_plain = true;  // No biases, and no function but a gated matrix's SwiGLU.
  bool squares_relu = false;  // For a matrix that is its own gate.
  ExpertFunction function{};
};

// Of the sorted rows, with one matrix of the experts of one kind.
struct SortedProduct {
  AddressTable blocks{};
  int kind = 0;
  Routing routing{};
  int* claimed_items = nullptr;  // A counter that starts at zero. A dense layer has none.
  bool waits_first = false;      // See start_kernel.
  // The kernel before is the same product for another kind, and waited first. So the input is
  // there, and the two may run side by side.
  bool follows_sibling = false;
  Activations input{};
  MatrixTiles matrix;
  // Down without biases leaves that to the combine, where it costs nothing, and has no epilogue.
  bool scales_tokens = false;
  Epilogue epilogue;
  GemmOutput output;
};

// Quantizes each choice's input and multiplies it, with no sort: row i is choice i.
struct DirectProduct {
  [[nodiscard]] constexpr bool reads_x() const { return hidden == nullptr; }
  // No own input, no Hadamard block past a warp's, no biases and no other function.
  [[nodiscard]] constexpr bool is_plain() const {
    return !format.needs_block() && format.hadamard_block <= kWarpColumns && epilogue.is_plain &&
           !weighs_rows;
  }

  Batch batch;
  AddressTable blocks{};
  // bf16 [choices][pitch]. If null, x is read, and the kernel waits first.
  const void* hidden = nullptr;
  int pitch = 0;
  Codec codec{};
  InputFormat format{};
  MatrixTiles matrix;
  bool weighs_rows = false;  // By their choices' routing weights, before they are quantized.
  Epilogue epilogue;
  GemmOutput output;
  float* output_factors = nullptr;  // If set, the choice's scale goes here and is not applied.
};

}  // namespace moeq::cuda

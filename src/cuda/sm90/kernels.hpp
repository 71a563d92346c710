// The arguments and launchers of Hopper's kernels. They check nothing and choose nothing.
#pragma once

#include "cuda/common/passes.hpp"
#include "cuda/sm90/direct_layout.hpp"

namespace moeq::cuda::sm90 {

// Where a GEMM writes: [rows][pitch], of which `columns` are wanted.
struct GemmOutput {
  void* data = nullptr;
  DType dtype = DType::BFloat16;
  int pitch = 0;
  int columns = 0;
  bool stays_in_cache = false;  // See store_policy.
  bool has_map = false;         // Whether wide tiles can leave through GemmArgs::output_map.
};

// How two words of a tile become the fp32 scales of a pair of rows.
struct ScaleFormat {
  static constexpr ScaleFormat of(DType dtype) {
    if (dtype == DType::Float32) return {8, 1, 4, 0xFFFFFFFF};
    if (dtype == DType::BFloat16) return {4, 0x10000, 0, 0xFFFF0000};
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
  int tensor_scales_offset = 0;  // 0 if there are none.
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

struct GemmArgs {
  AddressTable blocks{};
  int kind = 0;
  Routing routing{};
  int* claimed_items = nullptr;  // If null, CTAs take the items in turn.
  bool waits_first = false;
  int prefetch_bytes = 0;  // Of each row tile: see prefetch_likely_item.
  Activations input{};
  StageLayout stage;

  MatrixTiles matrix;
  // Down without biases leaves that to the combine, where it costs nothing, and has no epilogue.
  bool scales_tokens = false;
  Epilogue epilogue;
  GemmOutput output;
  CUtensorMap output_map{};
};

// Quantizes each choice's input and multiplies it, with no sort: row i is choice i.
struct DirectArgs {
  [[nodiscard]] constexpr bool reads_x() const { return hidden == nullptr; }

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
  DirectLayout layout;
  GemmOutput output;
  float* output_factors = nullptr;  // If set, the choice's scale goes here and is not applied.
  // Down would take the memory from gate and up if it fetched its weights at once, and leave it
  // idle if it waited for their end. So it waits until about then.
  std::uint32_t delay_nanoseconds = 0;
};

struct MixedArgs {
  MixedKinds kinds;
  DirectArgs usual;
  std::array<DirectArgs, kWideCodecs.size()> wide;
};

// A plain one has no own input, no Hadamard block past a warp's, no biases and no other function.
void launch_direct(const DirectArgs& args, bool is_plain, cudaStream_t stream);
void launch_mixed_direct(const MixedArgs& args, cudaStream_t stream);

struct GemmLaunch {
  GemmArgs args;
  Codec codec{};
  int shape = 0;
  int ctas = 0;
  cudaStream_t stream = nullptr;
};

// The GEMMs are spread over files by their codecs, so that they compile side by side.
void launch_int4_fp8_gemm(const GemmLaunch& launch);
void launch_fp8_gemm(const GemmLaunch& launch);
void launch_int8_gemm(const GemmLaunch& launch);
void launch_int4_half_gemm(const GemmLaunch& launch);
void launch_fp4_gemm(const GemmLaunch& launch);
void launch_16_bit_gemm(const GemmLaunch& launch);

// Boxes of 8 rows by one tile's outputs, swizzled in shared memory. The output has 16-bit values.
CUtensorMap map_output(const GemmOutput& output, int rows, int outputs_per_tile);

}  // namespace moeq::cuda::sm90

// The arguments and launchers of the kernels. They check nothing and choose nothing.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "core/batch.hpp"
#include "cuda/direct_layout.hpp"
#include "cuda/routing.hpp"

namespace moeq::cuda {

// How a row becomes the input of one matrix.
struct InputFormat {
  Operand operand{};
  ActivationType type{};
  ActivationScaling scaling{};
  std::uint32_t dropped_scale_bits = 0;
  float gain = 0;          // Of the rotation, which is not normalized.
  float scale_factor = 0;  // Undoes that, and the gain of the weights' decoder.
  int columns = 0;
  int hadamard_block = 0;
  int64_t scale_offset = 0;  // In the expert's block.
  int64_t order_offset = 0;  // Likewise; -1 if the inputs keep their order.
};

// The threads of a longer row would leave the sort too few registers.
inline constexpr int kMaxSortColumns = 20480;

// Sorts the slots. If `output.planes` is set, it also quantizes each token once for all its slots.
struct SortArgs {
  Batch batch;
  DeviceBlocks blocks{};
  Routing routing{};
  int* claimed_items = nullptr;  // One counter for each GEMM, to be cleared.
  int gemms = 0;
  InputFormat format{};
  Activations output{};
};

// Quantizes one row for every slot whose expert is of the given kind.
struct QuantizeArgs {
  Batch batch;
  DeviceBlocks blocks{};
  int kind = 0;
  const int* row_of_slot = nullptr;  // Null for a dense layer.
  bool is_gate = false;              // See start_kernel.
  const void* hidden = nullptr;      // bf16 [rows][pitch]; if null, the slot's token is read.
  const void* up = nullptr;  // If set, `hidden` is the gate, and SwiGLU is still to be done.
  int pitch = 0;
  InputFormat format{};
  Activations output{};
  float* output_factors = nullptr;  // If set, gets each row's scale, or 1 if it has several.
};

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
    return {4, 0x10000, 0, 0xFFFF0000};
  }

  std::uint32_t pair_bytes = 0;
  std::uint32_t first_factor = 0;
  std::uint32_t second_offset = 0;
  std::uint32_t second_mask = 0;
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
};

struct GemmArgs {
  DeviceBlocks blocks{};
  int kind = 0;
  Routing routing{};
  int* claimed_items = nullptr;  // If null, blocks take the items in turn.
  bool is_gate = false;
  int prefetch_bytes = 0;  // Of each row tile: see prefetch_likely_item.
  Activations input{};
  StageLayout stage;

  MatrixTiles matrix;
  bool scales_tokens = false;  // Down leaves that to the combine, where it costs nothing.
  GemmOutput output;
  CUtensorMap output_map{};
};

// Quantizes each slot's input and multiplies it, with no sort: row i is slot i.
struct DirectArgs {
  Batch batch;
  DeviceBlocks blocks{};
  // bf16 [slots][pitch]. If null, x is read, and the kernel is a gate.
  const void* hidden = nullptr;
  int pitch = 0;
  InputFormat format{};
  MatrixTiles matrix;
  DirectLayout layout;
  GemmOutput output;
  float* output_factors = nullptr;  // If set, the slot's scale goes here and is not applied.
  // Down would take the memory from gate and up if it fetched its weights at once, and leave it
  // idle if it waited for their end. So it waits until about then.
  std::uint32_t delay_nanoseconds = 0;
};

// Sums each token's rows, weighted.
struct CombineArgs {
  Batch batch;
  int experts = 0;
  const int* row_of_slot = nullptr;  // If null, row i is slot i.
  const float* factors = nullptr;    // Of the rows.
  const void* rows = nullptr;  // [rows][pitch], in fp32 if the batch is, and otherwise in bf16
  int pitch = 0;
  int columns = 0;
  bool discards = false;  // Whether the rows are still in the cache, and made of whole lines.
};

void launch_sort(const SortArgs& args, int sm_count, cudaStream_t stream);
void launch_quantize(const QuantizeArgs& args, int sm_count, cudaStream_t stream);
void launch_direct(const DirectArgs& args, Codec codec, cudaStream_t stream);
void launch_combine(const CombineArgs& args, cudaStream_t stream);

struct GemmLaunch {
  GemmArgs args;
  Codec codec{};
  int shape = 0;
  int blocks = 0;
  cudaStream_t stream = nullptr;
};

// The GEMMs are spread over files by their operand, so that they compile side by side.
void launch_int4_fp8_gemm(const GemmLaunch& launch);
void launch_fp8_gemm(const GemmLaunch& launch);
void launch_int8_gemm(const GemmLaunch& launch);
void launch_16_bit_gemm(const GemmLaunch& launch);

// Boxes of 8 rows by one tile's outputs, swizzled in shared memory. The output has 16-bit values.
CUtensorMap map_output(const GemmOutput& output, int rows, int outputs_per_tile);

void check(cudaError_t status, const char* action);

void launch_in_order(const void* kernel, const void* args, int64_t blocks, int threads,
                     int shared_bytes, cudaStream_t stream);

// Launches so that the kernel may start while its predecessor in the stream still runs.
void launch_dependent(const void* kernel, const void* args, int64_t blocks, int threads,
                      int shared_bytes, cudaStream_t stream);

}  // namespace moeq::cuda

// The arguments and launchers of the kernels. They check nothing and choose nothing.
#pragma once

#include <cuda_runtime_api.h>

#include "core/batch.hpp"
#include "cuda/kernel_shapes.hpp"
#include "cuda/routing.hpp"

namespace moeq::cuda {

// How a row becomes the input of one matrix.
struct InputFormat {
  Operand operand{};
  ActivationType type{};
  ActivationScaling scaling{};
  float correction = 0;
  int columns = 0;
  int hadamard_block = 0;
  int64_t scale_offset = 0;  // In the expert's block.
  int64_t order_offset = 0;  // Likewise; -1 if the inputs keep their order.
};

// Sorts the slots. If `output.planes` is set, it also quantizes each token once for all its slots.
struct SortArgs {
  Batch batch;
  DeviceBlocks blocks{};
  Routing routing{};
  InputFormat format{};
  Activations output{};
};

// Quantizes one row for every slot whose expert is of the given kind.
struct QuantizeArgs {
  Batch batch;
  DeviceBlocks blocks{};
  int kind = 0;
  const int* row_of_slot = nullptr;
  bool follows_sort = false;
  const void* hidden =
      nullptr;  // bf16 [rows][pitch]; if null, the slot's token is read from the batch.
  const void* up = nullptr;  // If set, `hidden` is the gate, and SwiGLU is still to be done.
  int pitch = 0;
  InputFormat format{};
  Activations output{};
};

struct GemmArgs {
  DeviceBlocks blocks{};
  int kind = 0;
  Routing routing{};
  bool follows_sort = false;
  Activations input{};
  StageLayout stage;

  int64_t matrix_offset = 0;
  int row_tiles = 0;
  int column_tiles = 0;
  int tile_bytes = 0;
  int scales_offset = 0;
  int zero_points_offset = 0;  // 0 if there are none.
  int group_shift = 0;         // log2 of the inputs that share a scale within a tile.
  bool fp32_scales = false;
  bool gated = false;

  bool fp32_output = false;
  void* output = nullptr;  // bf16 or fp32 [rows][pitch]
  int pitch = 0;
};

// Sums each token's rows, weighted.
struct CombineArgs {
  Batch batch;
  const int* row_of_slot = nullptr;
  const void* rows = nullptr;  // [rows][pitch], in fp32 if the batch is, and otherwise in bf16
  int pitch = 0;
  int columns = 0;
};

void launch_sort(const SortArgs& args, int sm_count, cudaStream_t stream);
void launch_quantize(const QuantizeArgs& args, cudaStream_t stream);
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

void check(cudaError_t status, const char* action);

// Launches so that the kernel may start while its predecessor in the stream still runs.
void launch_dependent(const void* kernel, const void* args, int64_t blocks, int threads,
                      int shared_bytes, cudaStream_t stream);

}  // namespace moeq::cuda

// The kernels around the GEMMs, which every family shares. They check nothing and choose nothing.
#pragma once

#include "core/batch.hpp"
#include "core/expert_function.hpp"
#include "cuda/common/operand.hpp"
#include "cuda/common/token_tiles.hpp"
#include "cuda/runtime/launch.hpp"
#include "routing/address_table.hpp"

namespace moeq::cuda {

// How a row becomes the input of one matrix.
struct InputFormat {
  bool operator==(const InputFormat&) const = default;

  [[nodiscard]] constexpr bool needs_block() const {
    return scaling == ActivationScaling::Static || order_offset >= 0;
  }
  // Every kernel does so where it can, so that a row has the same bits in each.
  [[nodiscard]] constexpr bool rotates_on_tensor_cores(DType of_row) const {
    return of_row == DType::BFloat16 && hadamard_block >= kSmallestTensorBlock;
  }
  // The kernels for usual rows have no other rotation.
  [[nodiscard]] constexpr bool has_usual_rotation(DType of_row) const {
    return hadamard_block == 1 || rotates_on_tensor_cores(of_row);
  }

  Operand operand{};
  ActivationType type{};
  ActivationScaling scaling{};
  std::uint32_t dropped_scale_bits = 0;
  float gain = 0;          // Of the rotation, which is not normalized.
  float scale_factor = 0;  // Undoes that, and the gain of the weights' decoder.
  int columns = 0;
  int hadamard_block = 0;
  int64_t scale_offset = 0;  // In the expert's block, if the scale is static.
  int64_t order_offset = 0;  // Likewise; -1 if the inputs keep their order.
};

// The threads of a longer row would leave the sort too few registers.
inline constexpr int kMaxSortColumns = 20480;

// Sorts the choices. If `output.planes` is set, it also quantizes each token once for all its
// choices.
struct SortArgs {
  Batch batch;
  AddressTable blocks{};
  Routing routing{};
  // In a mixed layer, the tiles of other kinds than this go into a list of their own, whose count
  // follows the first's.
  int commonest_kind = 0;
  TokenTile* rare_tiles = nullptr;
  int* claimed_items = nullptr;  // One counter for each GEMM, to be cleared.
  int gemms = 0;
  InputFormat format{};
  Activations output{};
};

// Quantizes one row for every choice, or for those whose experts are of one kind.
struct QuantizeArgs {
  Batch batch;
  AddressTable blocks{};
  int kind = -1;
  int span = 1;  // The choices that each team looks through: up to 32, if few are of the kind.
  const int* row_of_choice = nullptr;  // Null for a dense layer.
  bool waits_first = false;            // See start_kernel.
  const void* hidden = nullptr;        // bf16 [rows][pitch]; if null, the choice's token is read.
  const void* up = nullptr;  // If set, `hidden` is the gate, and `function` is still to be applied.
  ExpertFunction function{};
  int pitch = 0;
  bool weighs_rows = false;  // By their choices' routing weights.
  InputFormat format{};
  Activations output{};
  float* output_factors = nullptr;  // If set, gets each row's scale, or 1 if it has several.
};

// Sums each token's rows.
struct CombineArgs {
  Batch batch;
  int experts = 0;
  const int* row_of_choice = nullptr;  // If null, row i is choice i.
  const float* factors = nullptr;      // Of the rows, if they are not scaled yet.
  const void* rows = nullptr;  // [rows][pitch], in fp32 if the batch is, and otherwise in bf16
  int pitch = 0;
  int columns = 0;
  bool discards = false;    // Whether the rows are still in the cache, and made of whole lines.
  bool weighs_rows = true;  // By their choices' routing weights.
};

void launch_sort(const SortArgs& args, int sm_count, cudaStream_t stream);
void launch_quantize(const QuantizeArgs& args, int sm_count, cudaStream_t stream);
void launch_combine(const CombineArgs& args, cudaStream_t stream);

}  // namespace moeq::cuda

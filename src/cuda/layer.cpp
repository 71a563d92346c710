// The order of a call's kernels:
//
//   sort (and quantize x) -> gate/up GEMM with SwiGLU -> rotate and quantize -> down GEMM ->
//   combine
//
// A mixed layer repeats the middle for each kind of expert.
#include <bit>

#include "core/tensor.hpp"
#include "cuda/current_device.hpp"
#include "cuda/device.hpp"
#include "cuda/kernels.hpp"
#include "cuda/workspace.hpp"

namespace moeq::cuda {
namespace {

InputFormat input_format(const MatrixLayout& matrix) {
  return {.operand = operand_of(matrix.codec),
          .type = matrix.scheme.activations,
          .scaling = matrix.scheme.scaling,
          .correction = decoder_correction(matrix.codec),
          .columns = static_cast<int>(matrix.columns),
          .hadamard_block = matrix.scheme.hadamard_block,
          .scale_offset = matrix.input_scale_offset,
          .order_offset = matrix.scheme.reordered ? matrix.input_order_offset : -1};
}

// Whether every expert takes x in the same form, which the sort can then make once per token.
bool shares_input(const LayerLayout& layout) {
  const Scheme& scheme = layout.kinds().front().matrices.front().scheme;
  return !layout.is_mixed() && scheme.scaling != ActivationScaling::Static && !scheme.reordered &&
         scheme.hadamard_block == 1;
}

class Launcher {
 public:
  Launcher(const Call& call, const Plan& plan)
      : call_(call),
        plan_(plan),
        problem_{call.layout, call.batch.tokens, call.batch.top_k, describe_gpu(call.device)},
        stream_(static_cast<cudaStream_t>(call.stream)),
        workspace_(call.layout, call.batch.slots(), call.batch.dtype),
        blocks_{.base = call.blocks,
                .table = call.layout.is_mixed()
                             ? at_byte<ExpertEntry>(call.blocks, call.layout.table_offset())
                             : nullptr,
                .stride = call.layout.kinds().front().bytes,
                .experts = call.layout.experts()},
        routing_{.row_of_slot = scratch<int>(workspace_.row_of_slot),
                 .tile_count = scratch<int>(workspace_.tile_count),
                 .tiles = scratch<TokenTile>(workspace_.tiles),
                 .tile_tokens = plan.tile_tokens},
        activations_{.planes = scratch(workspace_.planes),
                     .scales = scratch<float>(workspace_.scales),
                     .rows = workspace_.rows} {}

  void run() {
    const std::vector<BlockLayout>& kinds = call_.layout.kinds();
    const bool sort_quantizes = shares_input(call_.layout) && !is_fp32();
    sort(kinds.front().matrices.front(), sort_quantizes);
    for (int kind = 0; kind < std::ssize(kinds); ++kind) {
      const std::vector<MatrixLayout>& matrices = kinds[kind].matrices;
      for (std::size_t i = 0; i < matrices.size(); ++i) {
        const bool is_last = i + 1 == matrices.size();
        if (is_last && i > 0) {
          quantize(kind, matrices[i], scratch(workspace_.hidden[0]),
                   kinds[kind].is_fused() ? nullptr : scratch(workspace_.hidden[1]));
        } else if (i > 0 || !sort_quantizes) {
          quantize(kind, matrices[i], nullptr, nullptr);
        }
        multiply(kind, matrices[i], is_last, is_last ? workspace_.output : workspace_.hidden[i]);
      }
    }
    combine();
  }

 private:
  template <class T = std::byte>
  [[nodiscard]] T* scratch(int64_t offset) const {
    return at_byte<T>(call_.workspace, offset);
  }

  [[nodiscard]] bool is_fp32() const { return call_.batch.dtype == DType::Float32; }
  bool may_launch() { return ++kernels_ <= call_.kernel_limit; }
  [[nodiscard]] bool follows_sort() const { return kernels_ == 2; }

  void sort(const MatrixLayout& first, bool quantizes) {
    if (!may_launch()) return;
    launch_sort({.batch = call_.batch,
                 .blocks = blocks_,
                 .routing = routing_,
                 .format = input_format(first),
                 .output = quantizes ? activations_ : Activations{}},
                problem_.gpu.sm_count, stream_);
  }

  void quantize(int kind, const MatrixLayout& matrix, const void* hidden, const void* up) {
    if (!may_launch()) return;
    launch_quantize({.batch = call_.batch,
                     .blocks = blocks_,
                     .kind = kind,
                     .row_of_slot = routing_.row_of_slot,
                     .follows_sort = follows_sort(),
                     .hidden = hidden,
                     .up = up,
                     .pitch = workspace_.hidden_pitch,
                     .format = input_format(matrix),
                     .output = activations_},
                    stream_);
  }

  void multiply(int kind, const MatrixLayout& matrix, bool is_last, int64_t output) {
    const int shape = plan_.shapes.at(gemms_++);
    if (!may_launch()) return;
    const auto group = static_cast<unsigned>(kTileColumns / std::max(matrix.groups_per_tile, 1));
    const GemmLaunch launch{
        .args = {.blocks = blocks_,
                 .kind = kind,
                 .routing = routing_,
                 .follows_sort = follows_sort(),
                 .input = activations_,
                 .stage = StageLayout::of(kShapes[shape], matrix, plan_.tile_tokens),
                 .matrix_offset = matrix.offset,
                 .row_tiles = static_cast<int>(matrix.row_tiles),
                 .column_tiles = static_cast<int>(matrix.column_tiles),
                 .tile_bytes = matrix.tile_bytes,
                 .scales_offset = matrix.scales_offset,
                 .zero_points_offset = matrix.scheme.zero_points ? matrix.zero_points_offset : 0,
                 .group_shift = std::countr_zero(group),
                 .fp32_scales = matrix.stored_scale_type == DType::Float32,
                 .gated = matrix.gated,
                 .fp32_output = is_last && is_fp32(),
                 .output = scratch(output),
                 .pitch = is_last ? workspace_.output_pitch : workspace_.hidden_pitch},
        .codec = matrix.codec,
        .shape = shape,
        .blocks = grid_blocks(problem_, matrix, shape, plan_.tile_tokens),
        .stream = stream_};
    switch (operand_of(matrix.codec)) {
      case Operand::Fp8:
        (matrix.codec == Codec::Int4Fp8 ? launch_int4_fp8_gemm : launch_fp8_gemm)(launch);
        break;
      case Operand::Int8: launch_int8_gemm(launch); break;
      default: launch_16_bit_gemm(launch);
    }
  }

  void combine() {
    if (!may_launch()) return;
    launch_combine({.batch = call_.batch,
                    .row_of_slot = routing_.row_of_slot,
                    .rows = scratch(workspace_.output),
                    .pitch = workspace_.output_pitch,
                    .columns = static_cast<int>(call_.layout.outputs())},
                   stream_);
  }

  const Call& call_;
  const Plan& plan_;
  Problem problem_;
  cudaStream_t stream_;
  Workspace workspace_;
  DeviceBlocks blocks_;
  Routing routing_;
  Activations activations_;
  int kernels_ = 0;
  std::size_t gemms_ = 0;
};

}  // namespace

void run_layer(const Call& call, const Plan& plan) {
  if (call.batch.tokens == 0) return;
  const CurrentDevice current(call.device);
  Launcher(call, plan).run();
}

}  // namespace moeq::cuda

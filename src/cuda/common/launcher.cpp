// The order of a call's kernels:
//
//   sort (and quantize x) -> gate/up GEMM with the expert function -> rotate and quantize ->
//   down GEMM -> combine
//
// A mixed layer repeats the middle for each kind of expert. A dense one is quantize x -> GEMM.
// For a few tokens it is direct gate/up -> direct down -> combine, or if dense one direct kernel.
#include "cuda/common/launcher.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "core/tensor.hpp"
#include "cuda/common/workspace.hpp"
#include "cuda/runtime/current_device.hpp"
#include "quant/activations.hpp"

namespace moeq::cuda {
namespace {

InputFormat input_format(const MatrixLayout& matrix, Operand operand) {
  const float gain = std::sqrt(static_cast<float>(matrix.scheme.hadamard_block));
  return {.operand = operand,
          .type = matrix.scheme.activations,
          .scaling = matrix.scheme.scaling,
          .dropped_scale_bits = dropped_scale_bits(matrix.scheme),
          .gain = gain,
          .scale_factor = decoder_correction(codec_of(matrix), operand) / gain,
          .columns = static_cast<int>(matrix.columns),
          .hadamard_block = matrix.scheme.hadamard_block,
          .scale_offset = matrix.input_scale_offset,
          .order_offset = matrix.scheme.reordered ? matrix.input_order_offset : -1};
}

MatrixTiles tiles_of(const MatrixLayout& matrix) {
  const auto group = static_cast<unsigned>(kTileColumns / std::max(matrix.groups_per_tile, 1));
  return {
      .offset = matrix.offset,
      .row_tiles = static_cast<int>(matrix.row_tiles),
      .column_tiles = static_cast<int>(matrix.column_tiles),
      .tile_bytes = matrix.tile_bytes,
      .scales_offset = matrix.scales_offset,
      .zero_points_offset = matrix.scheme.zero_points ? matrix.zero_points_offset : 0,
      .group_shift = std::countr_zero(group),
      .scale_format = ScaleFormat::of(matrix.stored_scale_type),
      // No total then passes 32 * 1792, which leaves fp16 room for its roundings.
      .scale_limit = 32.0F / static_cast<float>(std::bit_ceil<std::uint64_t>(matrix.column_tiles)),
      .gated = matrix.gated,
      .tensor_scales_offset = matrix.tensor_scales_offset};
}

Epilogue epilogue_of(const BlockLayout& block, const MatrixLayout& matrix) {
  const auto projection =
      &matrix == &block.last() ? kDown : static_cast<Projection>(&matrix - block.matrices.data());
  return {
      .first_bias = block.function.has_biases ? static_cast<int>(block.first_bias(projection)) : -1,
      .rows = static_cast<int>(matrix.rows),
      .is_plain = matrix.ends_in_function ? matrix.ends_in_swiglu : !block.function.has_biases,
      .squares_relu = matrix.ends_in_function && !matrix.gated,
      .function = block.function};
}

bool has_usual_rotation(const MatrixLayout& matrix, DType dtype) {
  return InputFormat{.hadamard_block = matrix.scheme.hadamard_block}.has_usual_rotation(dtype);
}

// Whether every expert takes x in the same form, which the sort can then make once per token.
bool shares_input(const LayerLayout& layout, DType dtype) {
  const MatrixLayout& first = layout.kinds().front().matrices.front();
  return !layout.is_mixed() && !layout.function().weighs_input && !first.scheme.has_own_input() &&
         dtype != DType::Float32 && has_usual_rotation(first, dtype) &&
         layout.inputs() <= kMaxSortColumns;
}

bool direct_kernel_reads(const LayerLayout& layout, const Batch& batch) {
  return batch.dtype != DType::Float32 && is_aligned(batch.x) &&
         std::ranges::all_of(layout.kinds(), [&](const BlockLayout& kind) {
           return has_usual_rotation(kind.matrices.front(), batch.dtype);
         });
}

class Launcher {
 public:
  Launcher(const Call& call, const ProductLauncher& products, OperandOf operand_of, int tile_tokens)
      : call_(call),
        products_(products),
        operand_of_(operand_of),
        tile_tokens_(tile_tokens),
        problem_(products.problem),
        stream_(products.stream),
        workspace_(call.layout, call.batch.choices(), call.batch.dtype, operand_of),
        routing_(make_routing()),
        activations_{.planes = scratch(workspace_.planes),
                     .scales = scratch<float>(workspace_.scales),
                     .rows = workspace_.rows,
                     .stays_in_cache = !call.layout.is_dense() &&
                                       4 * workspace_.planes_bytes <= problem_.gpu.cache_bytes} {}

  void run(bool is_direct) {
    if (call_.layout.is_dense()) {
      run_dense(is_direct);
    } else if (is_direct) {
      run_experts_directly();
    } else {
      run_experts();
    }
  }

 private:
  [[nodiscard]] InputFormat format_of(const MatrixLayout& matrix) const {
    return input_format(matrix, operand_of_(matrix));
  }

  template <class T = std::byte>
  [[nodiscard]] T* scratch(int64_t offset) const {
    return at_byte<T>(call_.workspace, offset);
  }

  [[nodiscard]] Routing make_routing() const {
    if (call_.layout.is_dense()) {
      return {.tile_tokens = tile_tokens_,
              .dense_rows = static_cast<int>(call_.batch.tokens),
              .dense_tiles = static_cast<int>(ceil_div(call_.batch.tokens, tile_tokens_))};
    }
    return {.row_of_choice = scratch<int>(workspace_.row_of_choice),
            .tile_count = scratch<int>(workspace_.tile_count),
            .tiles = scratch<TokenTile>(workspace_.tiles),
            .tile_tokens = tile_tokens_};
  }

  [[nodiscard]] bool is_fp32() const { return call_.batch.dtype == DType::Float32; }
  [[nodiscard]] bool fits_cache() const { return workspace_.bytes <= problem_.gpu.cache_bytes; }
  bool is_within_limit() { return ++stages_ <= call_.stage_limit; }

  // Whether the next kernel must wait before it allows its successor: see start_kernel. The first
  // kernel of a call does not, so that the second can start early and prefetch. Then that one does.
  bool takes_pending_wait() { return std::exchange(is_wait_pending_, false); }

  [[nodiscard]] GemmOutput hidden_output(std::size_t index) const {
    return {scratch(workspace_.hidden[index]), DType::BFloat16, workspace_.hidden_pitch,
            workspace_.hidden_pitch, fits_cache()};
  }

  // Where the scales of down's input go, for the combine to apply. Biases need them applied before.
  [[nodiscard]] float* output_factors() const {
    return call_.layout.function().has_biases ? nullptr : scratch<float>(workspace_.output_factors);
  }

  [[nodiscard]] GemmOutput down_output() const {
    return {scratch(workspace_.output), is_fp32() ? DType::Float32 : DType::BFloat16,
            workspace_.output_pitch, workspace_.output_pitch, fits_cache()};
  }

  void run_dense(bool is_direct) {
    const MatrixLayout& matrix = call_.layout.block(0).last();
    const auto columns = static_cast<int>(matrix.rows);
    const GemmOutput output{call_.batch.y, call_.batch.dtype, columns, columns};
    if (is_direct) {
      multiply_directly(0, {.output = output});
    } else {
      quantize(0, matrix, {});
      is_wait_pending_ = true;
      multiply(0, matrix, output, true);
    }
  }

  void run_experts_directly() {
    GemmOutput hidden = hidden_output(0);
    hidden.data = scratch(workspace_.direct_hidden);
    multiply_directly(0, {.weighs_rows = call_.layout.function().weighs_input, .output = hidden});
    multiply_directly(1, {.hidden = hidden.data,
                          .pitch = hidden.pitch,
                          .output = down_output(),
                          .output_factors = output_factors()});
    combine(nullptr);
  }

  void run_experts() {
    const std::vector<BlockLayout>& kinds = call_.layout.kinds();
    const bool sort_quantizes = shares_input(call_.layout, call_.batch.dtype);
    const ExpertFunction& function = call_.layout.function();
    sort(kinds.front().matrices.front(), sort_quantizes);
    is_wait_pending_ = true;
    for (int kind = 0; kind < std::ssize(kinds); ++kind) {
      const std::vector<MatrixLayout>& matrices = kinds[kind].matrices;
      for (std::size_t i = 0; i + 1 < matrices.size(); ++i) {
        if (i > 0 || !sort_quantizes)
          quantize(kind, matrices[i], {.weighs_rows = function.weighs_input});
        multiply(kind, matrices[i], hidden_output(i), true);
      }
      quantize(kind, matrices.back(),
               {.hidden = scratch(workspace_.hidden[0]),
                .up = matrices.front().ends_in_function ? nullptr : scratch(workspace_.hidden[1]),
                .function = function,
                .pitch = workspace_.hidden_pitch,
                .output_factors = output_factors()});
      multiply(kind, matrices.back(), down_output(), output_factors() == nullptr);
    }
    combine(routing_.row_of_choice);
  }

  void sort(const MatrixLayout& first, bool quantizes) {
    if (!is_within_limit()) return;
    launch_sort({.batch = call_.batch,
                 .blocks = call_.blocks,
                 .routing = routing_,
                 .claimed_items = scratch<int>(workspace_.claimed_items),
                 .gemms = static_cast<int>(kProjections.size() * call_.layout.kinds().size()),
                 .format = quantizes ? format_of(first) : InputFormat{.columns = 1},
                 .output = quantizes ? activations_ : Activations{}},
                problem_.gpu.sm_count, stream_);
  }

  // `args` names the rows, unless they are x.
  void quantize(int kind, const MatrixLayout& matrix, QuantizeArgs args) {
    if (!is_within_limit()) return;
    args.batch = call_.batch;
    args.blocks = call_.blocks;
    args.kind = kind;
    args.is_mixed = call_.layout.is_mixed();
    args.row_of_choice = routing_.row_of_choice;
    // Without a sort before it, it may not read a static scale or an input order any earlier.
    args.waits_first =
        takes_pending_wait() || (call_.layout.is_dense() && matrix.scheme.has_own_input());
    args.format = format_of(matrix);
    args.output = activations_;
    launch_quantize(args, problem_.gpu.sm_count, stream_);
  }

  void multiply(int kind, const MatrixLayout& matrix, GemmOutput output, bool scales_tokens) {
    const std::size_t gemm = gemms_++;
    if (!is_within_limit()) return;
    products_.launch_sorted(
        gemm, matrix,
        {.blocks = call_.blocks,
         .kind = kind,
         .routing = routing_,
         .claimed_items =
             call_.layout.is_dense() ? nullptr : scratch<int>(workspace_.claimed_items) + gemm,
         .waits_first = takes_pending_wait(),
         .input = activations_,
         .matrix = tiles_of(matrix),
         .scales_tokens = scales_tokens,
         .epilogue = epilogue_of(call_.layout.kinds()[kind], matrix),
         .output = output});
  }

  // With this matrix of every kind. `product` names the input, unless it is x, and the output. It
  // stands for two stages.
  void multiply_directly(std::size_t index, DirectProduct product) {
    ++stages_;
    if (!is_within_limit()) return;
    product.batch = call_.batch;
    product.blocks = call_.blocks;
    std::vector<DirectProduct> products;
    for (const BlockLayout& kind : call_.layout.kinds()) {
      const MatrixLayout& matrix = kind.matrices[index];
      product.codec = codec_of(matrix);
      product.format = format_of(matrix);
      product.matrix = tiles_of(matrix);
      product.epilogue = epilogue_of(kind, matrix);
      products.push_back(product);
    }
    products_.launch_direct(index, products);
  }

  void combine(const int* row_of_choice) {
    if (!is_within_limit()) return;
    launch_combine(
        {.batch = call_.batch,
         .experts = call_.blocks.experts,
         .row_of_choice = row_of_choice,
         .factors = output_factors(),
         .rows = scratch(workspace_.output),
         .pitch = workspace_.output_pitch,
         .columns = static_cast<int>(call_.layout.outputs()),
         .discards = fits_cache() && reinterpret_cast<std::uintptr_t>(call_.workspace) % 128 == 0,
         .weighs_rows = !call_.layout.function().weighs_input},
        stream_);
  }

  const Call& call_;
  const ProductLauncher& products_;
  OperandOf operand_of_;
  int tile_tokens_;
  const Problem& problem_;
  cudaStream_t stream_;
  Workspace workspace_;
  Routing routing_;
  Activations activations_;
  bool is_wait_pending_ = false;
  int stages_ = 0;
  std::size_t gemms_ = 0;
};

}  // namespace

void launch_layer(const Call& call, const ProductLauncher& products, OperandOf operand_of,
                  int tile_tokens, bool is_direct) {
  if (call.batch.tokens == 0) return;
  const CurrentDevice current(call.device);
  Launcher(call, products, operand_of, tile_tokens)
      .run(is_direct && direct_kernel_reads(call.layout, call.batch));
}

}  // namespace moeq::cuda

// The order of a call's kernels:
//
//   sort (and quantize x) -> gate/up GEMM with the expert function -> rotate and quantize ->
//   down GEMM -> combine
//
// In a mixed layer each GEMM is one for each kind of expert, and the commonest comes last, so that
// the others run beside it. A dense layer is quantize x -> GEMM.
// For a few tokens it is direct gate/up -> direct down -> combine, or if dense one direct kernel.
#include "cuda/common/launcher.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <ranges>
#include <utility>

#include "core/tensor.hpp"
#include "cuda/common/estimates.hpp"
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
          .scale_offset =
              matrix.scheme.scaling == ActivationScaling::Static ? matrix.input_scale_offset : 0,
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
      .tensor_scales_offset = matrix.tensor_scales_offset,
      .row_scales_offset = matrix.row_scales_offset(0)};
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

// Whether the commonest experts take x in one form, which the sort can then make once per token.
bool shares_input(const LayerLayout& layout, DType dtype) {
  const MatrixLayout& first = commonest_kind(layout).matrices.front();
  return !layout.function().weighs_input && !first.scheme.has_own_input() &&
         dtype != DType::Float32 && has_usual_rotation(first, dtype) &&
         layout.inputs() <= kMaxSortColumns;
}

bool direct_kernel_reads(const LayerLayout& layout, const Batch& batch) {
  return batch.dtype != DType::Float32 && is_aligned(batch.x) &&
         std::ranges::all_of(layout.kinds(), [&](const BlockLayout& kind) {
           return has_usual_rotation(kind.matrices.front(), batch.dtype);
         });
}

// Kinds whose gate and up are not fused have a product more.
enum class Product : std::uint8_t { First, LoneUp, Last };

// One kind's part in a product.
struct KindsPart {
  int kind = 0;
  const MatrixLayout* matrix = nullptr;
  std::size_t gemm = 0;  // Counts the matrices of all kinds.
  bool follows_lone_up = false;
};

// With the commonest kind last, if it has one.
std::vector<KindsPart> parts_of(const LayerLayout& layout, Product product) {
  std::vector<KindsPart> parts;
  std::size_t first_gemm = 0;
  for (int kind = 0; kind < std::ssize(layout.kinds()); ++kind) {
    const std::vector<MatrixLayout>& matrices = layout.kinds()[kind].matrices;
    const bool has_lone_up = matrices.size() == kProjections.size();
    const std::size_t index =
        product == Product::Last ? matrices.size() - 1 : static_cast<std::size_t>(product);
    if (product != Product::LoneUp || has_lone_up)
      parts.push_back(
          {kind, &matrices[index], first_gemm + index, has_lone_up && product == Product::Last});
    first_gemm += matrices.size();
  }
  const auto commonest = std::ranges::find(parts, layout.commonest_kind(), &KindsPart::kind);
  if (commonest != parts.end()) std::swap(*commonest, parts.back());
  return parts;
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
            .tile_count = scratch<int>(workspace_.tile_counts),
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
      quantize(matrix, {});
      is_wait_pending_ = true;
      multiply({{.matrix = &matrix}}, output, true);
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
    const LayerLayout& layout = call_.layout;
    const bool sort_quantizes = shares_input(layout, call_.batch.dtype);
    sort(commonest_kind(layout).matrices.front(), sort_quantizes);
    is_wait_pending_ = true;
    for (const Product product : {Product::First, Product::LoneUp}) {
      const std::vector<KindsPart> parts = parts_of(layout, product);
      if (parts.empty()) continue;
      quantize_inputs(parts, {.weighs_rows = layout.function().weighs_input},
                      sort_quantizes && product == Product::First);
      multiply(parts, hidden_output(static_cast<std::size_t>(product)), true);
    }
    const std::vector<KindsPart> downs = parts_of(layout, Product::Last);
    quantize_inputs(downs,
                    {.hidden = scratch(workspace_.hidden[0]),
                     .function = layout.function(),
                     .pitch = workspace_.hidden_pitch,
                     .output_factors = output_factors()},
                    false);
    multiply(downs, down_output(), output_factors() == nullptr);
    combine(routing_.row_of_choice);
  }

  // The commonest kind's pass takes all rows if it can, which spares it their addresses. Other
  // kinds then overwrite their own, unless they take them in the same form.
  void quantize_inputs(const std::vector<KindsPart>& parts, QuantizeArgs args,
                       bool sort_did_first) {
    const KindsPart& first = parts.back();
    const InputFormat usual = format_of(*first.matrix);
    const bool takes_all = !call_.layout.is_mixed() ||
                           (first.kind == call_.layout.commonest_kind() && !usual.needs_block());
    for (const KindsPart& part : parts | std::views::reverse) {
      const bool is_alike = takes_all && format_of(*part.matrix) == usual &&
                            part.follows_lone_up == first.follows_lone_up;
      if (&part == &first ? sort_did_first : is_alike) continue;
      args.kind = is_alike ? -1 : part.kind;
      args.span = part.kind == call_.layout.commonest_kind() ? 1 : rare_span();
      args.up = part.follows_lone_up ? scratch(workspace_.hidden[1]) : nullptr;
      quantize(*part.matrix, args);
    }
  }

  // Long enough for all teams to run at once.
  [[nodiscard]] int rare_span() const {
    return static_cast<int>(
        std::min<int64_t>(ceil_div(call_.batch.choices(), int64_t{8} * problem_.gpu.sm_count), 32));
  }

  void sort(const MatrixLayout& first, bool quantizes) {
    if (!is_within_limit()) return;
    launch_sort({.batch = call_.batch,
                 .blocks = call_.blocks,
                 .routing = routing_,
                 .commonest_kind = call_.layout.commonest_kind(),
                 .rare_tiles =
                     call_.layout.is_mixed() ? scratch<TokenTile>(workspace_.rare_tiles) : nullptr,
                 .claimed_items = scratch<int>(workspace_.claimed_items),
                 .gemms = static_cast<int>(kProjections.size() * call_.layout.kinds().size()),
                 .format = quantizes ? format_of(first) : InputFormat{.columns = 1},
                 .output = quantizes ? activations_ : Activations{}},
                problem_.gpu.sm_count, stream_);
  }

  // `args` names the rows, unless they are x.
  void quantize(const MatrixLayout& matrix, QuantizeArgs args) {
    if (!is_within_limit()) return;
    args.batch = call_.batch;
    args.blocks = call_.blocks;
    args.row_of_choice = routing_.row_of_choice;
    // Without a sort before it, it may not read a static scale or an input order any earlier.
    args.waits_first =
        takes_pending_wait() || (call_.layout.is_dense() && matrix.scheme.has_own_input());
    args.format = format_of(matrix);
    args.output = activations_;
    launch_quantize(args, problem_.gpu.sm_count, stream_);
  }

  void multiply(const std::vector<KindsPart>& parts, GemmOutput output, bool scales_tokens) {
    if (!is_within_limit()) return;
    is_wait_pending_ = is_wait_pending_ || parts.size() > 1;
    for (const KindsPart& part : parts) {
      Routing routing = routing_;
      if (part.kind != call_.layout.commonest_kind()) {
        routing.tiles = scratch<TokenTile>(workspace_.rare_tiles);
        ++routing.tile_count;
      }
      products_.launch_sorted(
          part.gemm, *part.matrix,
          {.blocks = call_.blocks,
           .kind = part.kind,
           .routing = routing,
           .claimed_items = call_.layout.is_dense()
                                ? nullptr
                                : scratch<int>(workspace_.claimed_items) + part.gemm,
           .waits_first = takes_pending_wait(),
           .follows_sibling = &part != &parts.front(),
           .input = activations_,
           .matrix = tiles_of(*part.matrix),
           .scales_tokens = scales_tokens,
           .epilogue = epilogue_of(call_.layout.kinds()[part.kind], *part.matrix),
           .output = output});
    }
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

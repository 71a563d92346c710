#include "cuda/sm80/plan.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>
#include <utility>

namespace moeq::cuda::sm80 {
namespace {

// The fewest CTAs first, which wins a tie.
constexpr std::array kShapes = {Shape{1, 1}, Shape{1, 2}, Shape{1, 3}, Shape{1, 4},
                                Shape{1, 6}, Shape{1, 8}, Shape{2, 1}, Shape{2, 2},
                                Shape{2, 3}, Shape{2, 4}, Shape{4, 1}};

constexpr auto kTileSizes = counting<kMaxTokens / kTileGranule>(kTileGranule, kTileGranule);

// The A100, Hopper and the B200, and not the chips that GeForce cards share with smaller servers.
bool is_data_center(const Gpu& gpu) { return gpu.major <= 10 && (gpu.major > 8 || gpu.minor == 0); }

// Cycles of an SM's quarter for so many products and other instructions. On Hopper a product keeps
// all else from being issued, as measured. Elsewhere it is taken to run beside them, at the card's
// published rate; GeForce cards halve that of products which sum in fp32.
double cycles_for(const Gpu& gpu, Operand operand, double products, double others) {
  if (gpu.major > 8 && is_data_center(gpu)) return (6 * products) + (1.15 * others);
  const double each = is_data_center(gpu) ? 8 : operand == Operand::Int8 ? 16 : 32;
  return soft_maximum(3, {each * products, (2 * products) + (1.15 * others)});
}

// To each SM, while all of them read.
double bytes_from_cache_per_cycle(const Gpu& gpu) { return is_data_center(gpu) ? 36 : 15; }

// Instructions of a warp for one fragment of a tile.
double instructions_to_decode(Codec codec) {
  switch (codec) {
    case Codec::Int4Fp8:
    case Codec::Mxfp4Half: return 108;
    case Codec::Int4Int8: return 28;
    case Codec::TwoLevel: return 84;
    case Codec::Fp8Fp8:
    case Codec::Fp8Block:
    case Codec::Fp8Half:
    case Codec::Int8Half:
    case Codec::Int4Half: return 80;
    case Codec::Int4Half64:
    case Codec::Int4Half32:
    case Codec::Int4Half16: return 96;
    case Codec::Nvfp4Half: return 132;
    case Codec::Int8Int8:
    case Codec::Half:
    case Codec::BFloat: break;
  }
  return 8;
}

// Nanoseconds for one GEMM. The constants are fitted to moeq_tune's times on an H200.
double estimate(const Problem& problem, const MatrixLayout& matrix, const TileMix& mix, Shape shape,
                int tile_tokens) {
  constexpr double kCyclesToFillStage = 1100;
  constexpr double kCyclesToStart = 2500;
  const Gpu& gpu = problem.gpu;
  const Operand operand = operand_for(matrix);
  const double planes = planes_per_tile(operand);
  const bool is_wide = width_for(tile_tokens, step_of(matrix)) == Width::Wide;
  const double width = std::max(mix.widths / mix.tiles, is_wide ? 32.0 : 8.0);
  const auto column_tiles = static_cast<double>(matrix.column_tiles);

  // Of one warp and one stage.
  const double others =
      60 + (2 * instructions_to_decode(codec_of(matrix))) +
      (width * ((double{kTileColumns} / step_of(matrix)) + (planes / shape.row_tiles))) +
      ((300 + (10 * width)) / column_tiles);
  const double step = cycles_for(gpu, operand, planes * width, others);
  const int stages = stages_of(gpu, matrix, shape, tile_tokens).stages;
  // Warps of one CTA stall at the same times, so only those of others fill the gaps.
  const double stalls = 350 + (kCyclesToStart / column_tiles) +
                        std::max(0.0, (kCyclesToFillStage / (stages - 1)) - step);
  const double latency = (step * std::max(shape.row_tiles / 2, 1)) + stalls;

  const double items = mix.tiles * static_cast<double>(ceil_div(matrix.row_tiles, shape.row_tiles));
  const double items_per_sm = std::ceil((items / gpu.sm_count) - 1e-6);
  const double busy = items_per_sm * shape.row_tiles / 2 * step;
  const double waiting = std::ceil(items_per_sm / shape.ctas_per_sm) * latency;
  const double copying =
      items_per_sm / bytes_from_cache_per_cycle(gpu) *
      ((shape.row_tiles * matrix.tile_bytes) + (planes * width * kPlaneRowBytes));
  const double compute = column_tiles * soft_maximum(4, {busy, waiting, copying});
  const double memory = mix.active_experts * static_cast<double>(matrix.end - matrix.offset) /
                        gpu.bytes_per_nanosecond;
  const double time = soft_maximum(6, {compute / gpu.cycles_per_nanosecond, memory});
  // SMs run out of work up to an item apart.
  return time * (1 + (0.05 * shape.row_tiles / (1 + (items_per_sm * shape.row_tiles / 8))));
}

DirectLayout layout_within(const Problem& problem, const MatrixLayout& matrix, int ctas_per_sm,
                           int bytes) {
  return DirectLayout::of(matrix, static_cast<int>(problem.tokens * problem.top_k),
                          ctas_per_sm * problem.gpu.sm_count, bytes);
}

// With dependent launches, a CTA of down can start beside one of gate/up, if both keep their teams.
// Gate/up takes more than half of the SM, so that two of its CTAs never land on the same one.
std::optional<DirectLayout> paired_layout(const Problem& problem, const MatrixLayout& matrix) {
  const Gpu& gpu = problem.gpu;
  const LayerLayout& layer = problem.layout;
  const auto half = [&](const MatrixLayout& each) {
    return layout_within(problem, each, 1,
                         room_of_cta(gpu, 2) + (each.ends_in_function ? 1024 : -3072));
  };
  const auto fits_half = [&](const MatrixLayout& each) {
    const bool is_plain = each.ends_in_swiglu == each.ends_in_function &&
                          !each.scheme.has_own_input() &&
                          each.scheme.hadamard_block <= kWarpColumns;
    return is_plain && has_plain_direct(codec_of(each)) &&
           half(each).teams == layout_within(problem, each, 1, room_of_cta(gpu, 1)).teams &&
           half(each).stages >= DirectLayout::kStagesWanted;
  };
  if (gpu.major < 9 || layer.is_mixed() || layer.is_dense() || layer.ranks() > 1 ||
      !std::ranges::all_of(layer.block(0).matrices, fits_half))
    return std::nullopt;
  DirectLayout layout = half(matrix);
  layout.ctas = std::max(layout.ctas, gpu.sm_count);
  return layout;
}

// The direct kernels save the sort and the rotation. But they read an expert once for each of its
// choices, and share the work less evenly, which counts where memory is not the bound.
bool is_direct_faster(const Problem& problem) {
  const Gpu& gpu = problem.gpu;
  const double saved_nanoseconds = 8000 * static_cast<double>(problem.layout.kinds().size());
  const double own = static_cast<double>(problem.tokens) * own_choices(problem);
  double lost = 0;
  for (const MatrixLayout& matrix : commonest_kind(problem.layout).matrices) {
    const double read = static_cast<double>(matrix.end - matrix.offset) / gpu.bytes_per_nanosecond;
    const int ctas = direct_layout(problem, matrix).ctas_per_choice;
    const double of_row_tile = 1.2 * static_cast<double>(matrix.column_tiles) *
                               (70 + instructions_to_decode(codec_of(matrix))) /
                               gpu.cycles_per_nanosecond;
    const double of_share = of_row_tile * static_cast<double>(ceil_div(matrix.row_tiles, ctas)) *
                            std::ceil(own * ctas / gpu.sm_count);
    const double of_tiles =
        of_row_tile * own * static_cast<double>(matrix.row_tiles) / gpu.sm_count;
    lost += std::max(own * read, of_share) - std::max(active_experts(problem) * read, of_tiles);
  }
  return lost < saved_nanoseconds;
}

void make_direct(const Problem& problem, Plan& plan) {
  plan.is_direct = true;
  for (const BlockLayout& kind : problem.layout.kinds()) {
    for (const MatrixLayout& matrix : kind.matrices)
      plan.direct_layouts.push_back(direct_layout(problem, matrix));
  }
}

}  // namespace

std::string Plan::describe() const {
  if (is_direct) return "direct";
  std::string text;
  for (const Shape& shape : shapes) {
    text += concat(text.empty() ? "" : ", ", shape.row_tiles * kTileRows, "x", tile_tokens,
                   shape.ctas_per_sm > 1 ? concat("/", shape.ctas_per_sm) : "");
  }
  return text;
}

int room_of_cta(const Gpu& gpu, int ctas_per_sm) {
  constexpr int kGranule = 128;
  return (gpu.shared_bytes / ctas_per_sm / kGranule * kGranule) - kReservedSharedBytes;
}

StageLayout stages_of(const Gpu& gpu, const MatrixLayout& matrix, Shape shape, int tile_tokens) {
  return StageLayout::of(matrix, tile_tokens, shape.row_tiles, room_of_cta(gpu, shape.ctas_per_sm));
}

bool fits(const Gpu& gpu, const MatrixLayout& matrix, Shape shape, int tile_tokens) {
  const Limits limits = limits_of(width_for(tile_tokens, step_of(matrix)), step_of(matrix));
  return tile_tokens <= limits.tokens && shape.row_tiles <= limits.row_tiles &&
         2 * shape.row_tiles * shape.ctas_per_sm <= limits.warps &&
         stages_of(gpu, matrix, shape, tile_tokens).stages >= 2;
}

DirectLayout direct_layout(const Problem& problem, const MatrixLayout& matrix) {
  if (const std::optional<DirectLayout> paired = paired_layout(problem, matrix)) return *paired;
  // Most CTAs of a rare kind, or of a rank among several, find that their choice is not theirs. So
  // there are more of them, and the rest still reach many SMs.
  constexpr int kMostPerSm = 4;
  const bool is_rare = std::ranges::none_of(commonest_kind(problem.layout).matrices,
                                            [&](const auto& each) { return &each == &matrix; });
  for (int per_sm = is_rare ? kMostPerSm : std::min(problem.layout.ranks(), kMostPerSm);;
       --per_sm) {
    const DirectLayout layout =
        layout_within(problem, matrix, per_sm, room_of_cta(problem.gpu, per_sm));
    if (per_sm == 1 || layout.stages >= DirectLayout::kStagesWanted) return layout;
  }
}

bool can_run_direct(const Problem& problem) {
  const auto takes = [&](const MatrixLayout& matrix) {
    return step_of(matrix) != kShortestStep && direct_layout(problem, matrix).stages >= 2;
  };
  return has_direct_rows(problem) &&
         std::ranges::all_of(problem.layout.kinds(), [&](const BlockLayout& kind) {
           return std::ranges::all_of(kind.matrices, takes);
         });
}

Plan choose_plan(const Problem& problem) {
  if (problem.tokens == 0) return {};
  Plan best = fastest_plan<Plan>(problem, kTileSizes, kShapes, std::bind_front(fits, problem.gpu),
                                 estimate);
  if (can_run_direct(problem) && is_direct_faster(problem)) make_direct(problem, best);
  return best;
}

std::vector<Plan> other_plans(const Problem& problem) {
  std::vector<Plan> plans;
  if (can_run_direct(problem)) {
    Plan& other = plans.emplace_back(choose_plan(problem));
    if (!std::exchange(other.is_direct, false)) make_direct(problem, other);
  }
  add_plans_of_one_shape(plans, problem.layout, kTileSizes, kShapes,
                         std::bind_front(fits, problem.gpu));
  return plans;
}

}  // namespace moeq::cuda::sm80

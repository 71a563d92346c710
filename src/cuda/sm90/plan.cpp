#include "cuda/sm90/plan.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.hpp"
#include "cuda/common/workspace.hpp"

namespace moeq::cuda::sm90 {
namespace {

constexpr auto kAllShapes = counting<kShapes.size()>(0, 1);

// Instructions of a warp for one step: a 64 x 128 tile of weights times one token tile.
struct StepCost {
  double to_decode;
  double per_token;  // To scale the sums.
};

StepCost step_cost(Codec codec) {
  switch (codec) {
    case Codec::Int4Fp8: return {64, 0.25};
    case Codec::Int4Int8: return {24, 1};
    case Codec::TwoLevel: return {82, 0};
    case Codec::Fp8Fp8: return {4, 0.5};
    case Codec::Fp8Block: return {4, 1.25};
    case Codec::Int4Half:
    case Codec::Int4Half16:
    case Codec::Int8Half:
    case Codec::Fp8Half: return {90, 0.5};
    case Codec::Int4Half64: return {100, 1};
    case Codec::Int4Half32:
    case Codec::Mxfp4Half: return {120, 2};
    case Codec::Nvfp4Half: return {145, 0.5};
    case Codec::Int8Int8:
    case Codec::Half:
    case Codec::BFloat: break;
  }
  return {4, 0};
}

// Nanoseconds for one GEMM. The constants are fitted to moeq_tune's times on an H200, except for
// the tail's half item, which is an estimate.
double estimate(const Problem& problem, const MatrixLayout& matrix, const TileMix& mix,
                int shape_index, int tile_tokens) {
  constexpr double kCyclesPerNanosecond = 1.75;
  constexpr double kBytesIntoSmPerCycle = 47;
  constexpr double kCyclesToRefillStage = 2300;
  constexpr double kCyclesToEndDenseRound = 1400;
  const KernelShape& shape = kShapes[shape_index];
  const StepCost cost = step_cost(codec_of(matrix));
  const double planes = planes_per_tile(operand_of(codec_of(matrix)));
  const double width = mix.widths / mix.tiles;
  const auto column_tiles = static_cast<double>(matrix.column_tiles);

  // In cycles. The tensor cores and the other instructions share the registers, so they add up.
  const double tensor = 2 * planes * width;
  const double serial = 22 + cost.to_decode + ((520 + (7.7 * width)) / column_tiles);
  const double scaling = cost.per_token * width / shape.tiles_per_warpgroup;
  const double step = (0.73 * tensor) + (0.9 * (serial + scaling));
  // A long decoding does not hide behind a narrow tile, unless the warpgroup would only wait.
  const bool hides_decoding =
      shape.decodes_ahead && (shape.warpgroups == 1 || tensor > 1.5 * cost.to_decode);
  const double overlap = hides_decoding || shape.halves_tokens ? 0.83 : 1;
  const double latency = 110 + tensor + (overlap * ((2.7 * serial) + (0.63 * scaling)));

  const double items =
      mix.tiles * static_cast<double>(ceil_div(matrix.row_tiles, shape.row_tiles()));
  const double items_per_sm = std::ceil((items / problem.gpu.sm_count) - 1e-6);
  const int resident = static_cast<int>(std::min<double>(shape.ctas_per_sm, items_per_sm));
  const int stages = StageLayout::of(shape, matrix, tile_tokens, resident).stages;
  const double busy = items_per_sm * shape.row_tiles() * step;
  const double rounds = std::ceil(items_per_sm / resident);
  const double waiting =
      rounds * std::max(shape.tiles_per_warpgroup * latency, kCyclesToRefillStage / stages);
  const double copying =
      items_per_sm / kBytesIntoSmPerCycle *
      ((shape.row_tiles() * matrix.tile_bytes) + (planes * width * kPlaneRowBytes));
  const double compute = column_tiles * soft_maximum(4, {busy, waiting, copying});
  // SMs run out of work up to an item apart.
  const double tail = 0.5 * shape.row_tiles() * column_tiles * step;
  // A dense layer's items are all alike, so the SMs store their outputs at the same time. The
  // cost is fitted to block FP8, and misleads for int4 with 16-bit activations.
  const bool has_ends = problem.layout.is_dense() && codec_of(matrix) == Codec::Fp8Block;
  const double ends = has_ends ? rounds * kCyclesToEndDenseRound : 0;

  const double memory = mix.active_experts * static_cast<double>(matrix.end - matrix.offset) /
                        problem.gpu.bytes_per_nanosecond;
  return soft_maximum(6, {compute / kCyclesPerNanosecond, memory}) +
         ((tail + ends) / kCyclesPerNanosecond);
}

// The direct kernels save the sort and the rotation. But they read an expert once for each of its
// choices, and their fixed shares of the work end further apart.
bool is_direct_faster(const Problem& problem) {
  const LayerLayout& layout = problem.layout;
  const double saved_nanoseconds = layout.is_dense() ? 1600 : layout.is_mixed() ? 12000 : 6500;
  const int choices = choices_worth(problem);
  // All tokens read a shared expert at the same time, so all but one find it in the cache.
  const SharedChoices shared = SharedChoices::of(problem);
  const int surplus = shared.count * (shared.ratio - 1);
  const double own = (static_cast<double>(problem.tokens) * (own_choices(problem) - shared.count)) +
                     shared.count + surplus;
  double lost = 0;
  for (const MatrixLayout& matrix : commonest_kind(problem.layout).matrices) {
    const double nanoseconds_per_tile = step_cost(codec_of(matrix)).to_decode > 90 ? 165 : 85;
    const double read =
        static_cast<double>(matrix.end - matrix.offset) / problem.gpu.bytes_per_nanosecond;
    const int ctas = DirectLayout::of(matrix, false, choices, problem.gpu.sm_count).ctas_per_choice;
    const auto tiles = static_cast<double>(ceil_div(matrix.row_tiles, ctas) * matrix.column_tiles);
    // In the GEMM, one warpgroup goes through a whole row of tiles.
    const double of_row = 2 * nanoseconds_per_tile * static_cast<double>(matrix.column_tiles);
    lost +=
        std::max(own * read * (problem.tokens == 1 ? 1.05 : 1.1), tiles * nanoseconds_per_tile) -
        std::max((active_experts(problem) + surplus) * read, of_row);
  }
  return lost < saved_nanoseconds;
}

}  // namespace

std::string Plan::describe() const {
  if (is_direct) return "direct";
  std::string text;
  for (const int index : shapes) {
    const KernelShape& shape = kShapes[index];
    text += concat(text.empty() ? "" : ", ", shape.warpgroups, "x",
                   shape.tiles_per_warpgroup * kTileRows, "x", tile_tokens,
                   shape.decodes_ahead ? "a" : "",
                   shape.ctas_per_sm > 1 ? concat("/", shape.ctas_per_sm) : "");
  }
  return text;
}

bool fits(const MatrixLayout& matrix, int shape, int tile_tokens) {
  const int most = kShapes[shape].max_tokens;
  // Among wide tiles, sizes in between fit an expert's rows less often, and save nothing.
  if (tile_tokens > 128 && tile_tokens % 32 != 0 && tile_tokens != most) return false;
  return has_kernel(codec_of(matrix), shape) && tile_tokens <= most &&
         StageLayout::of(kShapes[shape], matrix, tile_tokens, kShapes[shape].ctas_per_sm).stages >=
             2 &&
         (is_power_of_two(tile_tokens) || is_common(codec_of(matrix)));
}

bool can_run_direct(const Problem& problem) {
  const std::vector<BlockLayout>& kinds = problem.layout.kinds();
  if (!has_direct_rows(problem)) return false;
  const auto takes = [&](const MatrixLayout& matrix, std::size_t index) {
    return has_direct_kernel(matrix) &&
           (!problem.layout.is_mixed() || mixed_kinds(problem.layout, index)) &&
           DirectLayout::of(matrix, problem.layout.function().has_biases, choices_worth(problem),
                            problem.gpu.sm_count)
                   .stages >= 2;
  };
  return std::ranges::all_of(kinds, [&](const BlockLayout& kind) {
    return takes(kind.matrices[0], 0) && (kind.is_dense() || takes(kind.matrices[1], 1));
  });
}

std::optional<MixedKinds> mixed_kinds(const LayerLayout& layout, std::size_t index) {
  const std::vector<BlockLayout>& kinds = layout.kinds();
  MixedKinds found{.usual = static_cast<int>(
                       std::ranges::min_element(kinds, {}, &BlockLayout::bytes) - kinds.begin())};
  found.wide.fill(-1);
  for (int kind = 0; kind < std::ssize(kinds); ++kind) {
    const Codec codec = codec_of(kinds[kind].matrices[index]);
    if (kind == found.usual) {
      if (std::ranges::count(kUsualCodecs, codec) == 0) return std::nullopt;
      continue;
    }
    const auto place = std::ranges::find(kWideCodecs, codec) - kWideCodecs.begin();
    if (place == std::ssize(kWideCodecs) || std::exchange(found.wide[place], kind) >= 0)
      return std::nullopt;
  }
  return found;
}

int grid_ctas(const Problem& problem, const MatrixLayout& matrix, int shape, int tile_tokens) {
  const int64_t items =
      max_token_tiles(problem.tokens * problem.top_k, problem.layout.experts(), tile_tokens) *
      ceil_div(matrix.row_tiles, kShapes[shape].row_tiles());
  return static_cast<int>(
      std::min(items, int64_t{problem.gpu.sm_count} * kShapes[shape].ctas_per_sm));
}

int prefetch_bytes(const Problem& problem, const MatrixLayout& matrix, int shape, int ctas) {
  // A CTA that takes a whole SM cannot start before the sort ends.
  if (kShapes[shape].ctas_per_sm == 1 || problem.layout.is_mixed() || problem.layout.is_dense() ||
      2 * active_experts(problem) < problem.layout.experts()) {
    return 0;
  }
  constexpr double kSortNanoseconds = 2800;
  const double tiles = kSortNanoseconds * problem.gpu.bytes_per_nanosecond / matrix.tile_bytes /
                       (ctas * kShapes[shape].row_tiles());
  return static_cast<int>(std::min<int64_t>(std::lround(tiles), matrix.column_tiles)) *
         matrix.tile_bytes;
}

Plan choose_plan(const Problem& problem) {
  if (problem.tokens == 0) return {};
  Plan best = fastest_plan<Plan>(problem, kTileTokens, kAllShapes, fits, estimate);
  best.is_direct = can_run_direct(problem) && is_direct_faster(problem);
  const auto bytes_before_down =
      static_cast<double>(std::min<int64_t>(choices_worth(problem), kMaxDirectChoices) *
                          commonest_kind(problem.layout).last().offset);
  best.direct_delay_nanoseconds =
      static_cast<std::uint32_t>(bytes_before_down / problem.gpu.bytes_per_nanosecond);
  return best;
}

std::vector<Plan> other_plans(const Problem& problem) {
  std::vector<Plan> plans;
  if (can_run_direct(problem)) {
    plans.push_back(choose_plan(problem));
    plans.back().is_direct = !plans.back().is_direct;
  }
  add_plans_of_one_shape(plans, problem.layout, kTileTokens, kAllShapes, fits);
  return plans;
}

}  // namespace moeq::cuda::sm90

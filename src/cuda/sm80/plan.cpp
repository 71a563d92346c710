#include "cuda/sm80/plan.hpp"

#include <algorithm>
#include <cmath>

namespace moeq::cuda::sm80 {
namespace {

constexpr std::array kShapes = {Shape{1, 6, false}, Shape{1, 4, false}, Shape{1, 2, false},
                                Shape{1, 1, false}, Shape{2, 3, false}, Shape{2, 2, false},
                                Shape{1, 6, true},  Shape{2, 3, true},  Shape{1, 4, true},
                                Shape{2, 2, true},  Shape{2, 1, true},  Shape{4, 1, true}};

constexpr int kReservedSharedBytes = 1024;  // What each CTA costs beside what it asks for.

// That an SM's quarter takes for one product of 16 rows, 8 tokens and 32 bytes. GeForce cards halve
// the rate of products that sum in fp32.
double cycles_per_mma(const Gpu& gpu, Operand operand) {
  if (gpu.major == 9) return 6.4;
  if (gpu.major == 10 || (gpu.major == 8 && gpu.minor == 0)) return 8;
  return operand == Operand::Int8 ? 16 : 32;
}

// Instructions of a warp for one fragment of a tile.
double instructions_to_decode(Codec codec) {
  switch (codec) {
    case Codec::Int4Fp8:
    case Codec::Mxfp4Half: return 108;
    case Codec::Int4Int8: return 28;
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

// Nanoseconds for one GEMM.
double estimate(const Problem& problem, const MatrixLayout& matrix, const TileMix& mix, Shape shape,
                int tile_tokens) {
  constexpr double kBytesIntoSmPerCycle = 26;
  constexpr double kCyclesToFillStage = 1400;
  const Gpu& gpu = problem.gpu;
  const Operand operand = operand_for(matrix);
  const double planes = planes_per_tile(operand);
  const double width = mix.widths / mix.tiles;
  const auto column_tiles = static_cast<double>(matrix.column_tiles);

  // Of one warp and one stage, in cycles.
  const double tensor = planes * width * cycles_per_mma(gpu, operand);
  const double serial = 90 + (2 * instructions_to_decode(codec_of(matrix))) +
                        (planes * width / shape.row_tiles) + ((500 + (12 * width)) / column_tiles);
  const double step = soft_maximum(2, {tensor, serial + (width * (1 + (2 * planes)))});
  const double latency = 100 + (1.5 * serial) + std::max(tensor, 20 * width);

  const double items = mix.tiles * static_cast<double>(ceil_div(matrix.row_tiles, shape.row_tiles));
  const double items_per_sm = std::ceil((items / gpu.sm_count) - 1e-6);
  const double rounds = std::ceil(items_per_sm / shape.ctas_per_sm);
  const int stages = stages_of(gpu, matrix, shape, tile_tokens).stages;
  const double busy = items_per_sm * shape.row_tiles / 2 * step;
  const double starting = shape.is_persistent ? 0 : 2 * kCyclesToFillStage / column_tiles;
  const double waiting = rounds * (std::max(latency, kCyclesToFillStage / (stages - 1)) + starting);
  const double copying =
      items_per_sm / kBytesIntoSmPerCycle *
      ((shape.row_tiles * matrix.tile_bytes) + (planes * width * kPlaneRowBytes));
  const double compute = column_tiles * soft_maximum(4, {busy, waiting, copying});
  const double memory = mix.active_experts * static_cast<double>(matrix.end - matrix.offset) /
                        gpu.bytes_per_nanosecond;
  return soft_maximum(6, {compute / gpu.cycles_per_nanosecond, memory});
}

// The direct kernels save the sort and the rotation. But they read an expert once for each of its
// choices.
bool is_direct_faster(const Problem& problem) {
  const double saved_nanoseconds =
      problem.layout.is_dense() ? 2000 : 5000 * static_cast<double>(problem.layout.kinds().size());
  const double own = static_cast<double>(problem.tokens) * own_choices(problem);
  const double read =
      static_cast<double>(commonest_kind(problem.layout).bytes) / problem.gpu.bytes_per_nanosecond;
  return (own - active_experts(problem)) * read < saved_nanoseconds && problem.tokens <= 8;
}

}  // namespace

std::string Plan::describe() const {
  if (is_direct) return "direct";
  std::string text;
  for (const Shape& shape : shapes) {
    text += concat(text.empty() ? "" : ", ", shape.row_tiles * kTileRows, "x", tile_tokens,
                   shape.is_persistent ? "p" : "",
                   shape.ctas_per_sm > 1 ? concat("/", shape.ctas_per_sm) : "");
  }
  return text;
}

StageLayout stages_of(const Gpu& gpu, const MatrixLayout& matrix, Shape shape, int tile_tokens) {
  return StageLayout::of(matrix, tile_tokens, shape.row_tiles,
                         (gpu.shared_bytes / shape.ctas_per_sm) - kReservedSharedBytes);
}

bool fits(const Gpu& gpu, const MatrixLayout& matrix, Shape shape, int tile_tokens) {
  const Width& width = width_for(tile_tokens);
  return tile_tokens <= (has_shortest_steps(matrix) ? kNarrow : kWide).max_tokens &&
         shape.row_tiles <= width.max_row_tiles &&
         2 * shape.row_tiles * shape.ctas_per_sm <= width.warps_per_sm &&
         stages_of(gpu, matrix, shape, tile_tokens).stages > 0;
}

int64_t grid_ctas(const Gpu& gpu, Shape shape, int64_t most_items) {
  constexpr int64_t kMostRounds = 1024;
  return std::min(most_items,
                  (shape.is_persistent ? 1 : kMostRounds) * gpu.sm_count * shape.ctas_per_sm);
}

bool can_run_direct(const Problem& problem) {
  const auto takes = [&](const MatrixLayout& matrix) {
    return !has_shortest_steps(matrix) &&
           direct_shared_bytes(matrix) + kReservedSharedBytes <= problem.gpu.shared_bytes;
  };
  return has_direct_rows(problem) &&
         std::ranges::all_of(problem.layout.kinds(), [&](const BlockLayout& kind) {
           return std::ranges::all_of(kind.matrices, takes);
         });
}

Plan choose_plan(const Problem& problem) {
  if (problem.tokens == 0) return {};
  Plan best;
  double best_time = kNever;
  for (int tile_tokens = kTileGranule; tile_tokens <= kWide.max_tokens;
       tile_tokens += kTileGranule) {
    const TileMix mix(problem, tile_tokens);
    const auto [shapes, time] =
        fastest_shapes(problem.layout, kShapes, [&](const MatrixLayout& matrix, Shape shape) {
          return fits(problem.gpu, matrix, shape, tile_tokens)
                     ? estimate(problem, matrix, mix, shape, tile_tokens)
                     : kNever;
        });
    if (time < best_time) {
      best = {tile_tokens, shapes};
      best_time = time;
    }
  }
  best.is_direct = can_run_direct(problem) && is_direct_faster(problem);
  return best;
}

std::vector<Plan> other_plans(const Problem& problem) {
  std::vector<Plan> plans;
  if (can_run_direct(problem)) {
    plans.push_back(choose_plan(problem));
    plans.back().is_direct = !plans.back().is_direct;
  }
  for (int tile_tokens = kTileGranule; tile_tokens <= kWide.max_tokens;
       tile_tokens += kTileGranule) {
    for (const Shape shape : kShapes) {
      const auto [shapes, time] =
          fastest_shapes(problem.layout, std::array{shape}, [&](const MatrixLayout& matrix, Shape) {
            return fits(problem.gpu, matrix, shape, tile_tokens) ? 0 : kNever;
          });
      if (time < kNever) plans.push_back({tile_tokens, shapes});
    }
  }
  return plans;
}

}  // namespace moeq::cuda::sm80

#include "cuda/plan.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/error.hpp"
#include "cuda/direct_layout.hpp"
#include "cuda/routing.hpp"

namespace moeq::cuda {
namespace {

// The token tiles of a call, as shares of its experts. Routing is taken to be uniform, which makes
// an expert's rows binomial. Skew does little harm, since a tile runs at the width of its actual
// rows.
struct TileMix {
  TileMix(const Problem& problem, int tile_tokens) {
    const double experts = problem.layout.experts();
    const double chance = std::min(1.0, problem.top_k / experts);
    const double mean = static_cast<double>(problem.tokens) * problem.top_k / experts;
    const double deviation = std::sqrt(mean * (1 - chance));
    active_experts = experts * (1 - std::pow(1 - chance, problem.tokens));
    // The middles of eight equally likely ranges of a normal distribution.
    for (const double score : {-1.53, -0.89, -0.49, -0.16, 0.16, 0.49, 0.89, 1.53}) {
      const double rows = std::max({1.0, std::round(mean + (score * deviation))});
      const double count = std::ceil(rows / tile_tokens);
      const double granule = rows <= 8 ? 8 : kTileGranule;
      tiles += active_experts / 8 * count;
      widths += active_experts / 8 * std::ceil(rows / granule) * granule;
    }
  }

  double active_experts;
  double tiles = 0;
  double widths = 0;  // Summed over the tiles.
};

double decode_instructions(Codec codec) {
  switch (codec) {
    case Codec::Int4Fp8: return 56;
    case Codec::Int4Int8: return 24;
    case Codec::Int4Half:
    case Codec::Int8Half:
    case Codec::Fp8Half: return 90;
    default: return 4;
  }
}

// Cycles for one GEMM. A step is one 64 x 128 tile of weights times one token tile.
double estimate_cycles(const Problem& problem, const MatrixLayout& matrix, const TileMix& mix,
                       int shape_index, int tile_tokens) {
  const KernelShape& shape = kShapes[shape_index];
  const double planes = planes_per_tile(operand_of(matrix.codec));
  const double width = mix.widths / mix.tiles;
  const auto column_tiles = static_cast<double>(matrix.column_tiles);

  const double tensor = 2 * planes * width;
  const double issue =
      45 + decode_instructions(matrix.codec) + (width / 2) + ((100 + (3 * width)) / column_tiles);
  const double latency = 120 + tensor + (1.3 * issue);

  const double items =
      mix.tiles * static_cast<double>(ceil_div(matrix.row_tiles, shape.row_tiles()));
  const double blocks = grid_blocks(problem, matrix, shape_index, tile_tokens);
  const double items_per_sm = std::ceil(items / problem.gpu.sm_count);
  const double rounds = std::ceil(items / blocks);
  // Measured times follow the sum of the two and not the larger. Two warpgroups overlap less.
  const double step = (shape.warpgroups * shape.blocks_per_sm <= 2 ? 1.08 : 1.0) *
                      ((1.05 * tensor) + (0.9 * issue));
  const double busy = items_per_sm * shape.row_tiles() * step;
  const double waiting = rounds * shape.tiles_per_warpgroup * latency;
  const double into_sm =
      items_per_sm * ((shape.row_tiles() * matrix.tile_bytes) + (planes * width * kPlaneRowBytes)) /
      40;
  const double compute = column_tiles * std::max({busy, waiting, into_sm});

  // In a long stream, blocks of one warpgroup fall 4% short, and a single block per SM 2%.
  double efficiency = shape.blocks_per_sm == 1 ? 0.98 : 1.0;
  if (shape.warpgroups == 1 && rounds > 2) efficiency = 0.96;
  const double memory = mix.active_experts * static_cast<double>(matrix.end - matrix.offset) /
                        (efficiency * problem.gpu.bytes_per_nanosecond / 1.75);
  // The two overlap, but never perfectly.
  return std::max(compute, memory) + (0.1 * std::min(compute, memory));
}

}  // namespace

std::string Plan::describe() const {
  if (is_direct) return "direct";
  std::string text;
  for (const int index : shapes) {
    const KernelShape& shape = kShapes[index];
    text += concat(text.empty() ? "" : ", ", shape.warpgroups, "x",
                   shape.tiles_per_warpgroup * kTileRows, "x", tile_tokens,
                   shape.blocks_per_sm > 1 ? concat("/", shape.blocks_per_sm) : "", "#", index);
  }
  return text;
}

bool fits(const MatrixLayout& matrix, int shape, int tile_tokens) {
  const bool common = is_common(matrix.codec, matrix.groups_per_tile == 1);
  return has_kernel(matrix.codec, common, shape) && tile_tokens <= kShapes[shape].max_tokens &&
         StageLayout::of(kShapes[shape], matrix, tile_tokens, kShapes[shape].blocks_per_sm)
                 .stages >= 2 &&
         (is_power_of_two(tile_tokens) || common);
}

bool can_run_direct(const Problem& problem) {
  const LayerLayout& layout = problem.layout;
  const BlockLayout& block = layout.kinds().front();
  const int64_t slots = problem.tokens * problem.top_k;
  if (layout.is_mixed() || block.matrices.size() > 2 || slots > kMaxDirectSlots) return false;
  return std::ranges::all_of(block.matrices, [&](const MatrixLayout& matrix) {
    const Scheme& scheme = matrix.scheme;
    const bool reads_x = &matrix == &block.matrices.front();
    const bool rotates = !reads_x && scheme.hadamard_block >= kSmallestTensorBlock &&
                         scheme.hadamard_block <= kMaxDirectHadamardBlock;
    return is_common(matrix.codec, matrix.groups_per_tile == 1) && matrix.columns % 8 == 0 &&
           matrix.end - matrix.offset <= INT32_MAX && scheme.scaling != ActivationScaling::Static &&
           !scheme.reordered && (scheme.hadamard_block == 1 || rotates) &&
           DirectLayout::of(matrix, static_cast<int>(slots), problem.gpu.sm_count).stages >= 2;
  });
}

int64_t max_token_tiles(int64_t slots, int experts, int tile_tokens) {
  const int64_t active = std::min<int64_t>(slots, experts);
  return active + ((slots - active) / tile_tokens);
}

int grid_blocks(const Problem& problem, const MatrixLayout& matrix, int shape, int tile_tokens) {
  const int64_t items =
      max_token_tiles(problem.tokens * problem.top_k, problem.layout.experts(), tile_tokens) *
      ceil_div(matrix.row_tiles, kShapes[shape].row_tiles());
  return static_cast<int>(
      std::min(items, int64_t{problem.gpu.sm_count} * kShapes[shape].blocks_per_sm));
}

Plan choose_plan(const Problem& problem) {
  constexpr double kNever = std::numeric_limits<double>::infinity();
  Plan best;
  double best_cycles = kNever;
  for (const int tile_tokens : kTileTokens) {
    const TileMix mix(problem, tile_tokens);
    Plan plan{.tile_tokens = tile_tokens};
    double cycles = 0;
    for (const BlockLayout& kind : problem.layout.kinds()) {
      for (const MatrixLayout& matrix : kind.matrices) {
        std::array<double, kShapes.size()> estimates{};
        for (int shape = 0; shape < std::ssize(kShapes); ++shape) {
          estimates[shape] = fits(matrix, shape, tile_tokens)
                                 ? estimate_cycles(problem, matrix, mix, shape, tile_tokens)
                                 : kNever;
        }
        const auto* fastest = std::ranges::min_element(estimates);
        plan.shapes.push_back(static_cast<int>(fastest - estimates.begin()));
        cycles += *fastest;
      }
    }
    if (cycles < best_cycles) {
      best = std::move(plan);
      best_cycles = cycles;
    }
  }
  best.is_direct = can_run_direct(problem) && problem.tokens <= (problem.layout.is_dense() ? 1 : 2);
  return best;
}

std::vector<Plan> uniform_plans(const LayerLayout& layout) {
  std::vector<Plan> plans;
  for (const int tile_tokens : kTileTokens) {
    for (int shape = 0; shape < std::ssize(kShapes); ++shape) {
      Plan plan{.tile_tokens = tile_tokens};
      bool all_fit = true;
      for (const BlockLayout& kind : layout.kinds()) {
        for (const MatrixLayout& matrix : kind.matrices) {
          all_fit = all_fit && fits(matrix, shape, tile_tokens);
          plan.shapes.push_back(shape);
        }
      }
      if (all_fit) plans.push_back(std::move(plan));
    }
  }
  return plans;
}

}  // namespace moeq::cuda

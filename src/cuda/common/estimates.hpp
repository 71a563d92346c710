// What the families' cost models share. None of it needs a GPU.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <limits>
#include <span>
#include <utility>

#include "cuda/common/kernel_family.hpp"
#include "cuda/common/token_tiles.hpp"

namespace moeq::cuda {

// Those of a token's choices that are not another rank's. A rank may be sent only the tokens that
// have one for it.
double own_choices(const Problem& problem);

// How many are expected to get a token, if routing is uniform.
double active_experts(const Problem& problem);

// The token tiles of a call, as shares of its experts. Routing is taken to be uniform, which makes
// an expert's rows binomial. Skew does little harm, since a tile runs at the width of its actual
// rows.
struct TileMix {
  TileMix(const Problem& problem, int tile_tokens);

  double active_experts;
  double tiles = 0;
  double widths = 0;  // Summed over the tiles.
};

// No routing makes more token tiles.
int64_t max_token_tiles(int64_t choices, int experts, int tile_tokens);

// Among the layer's experts.
std::vector<double> shares_of_kinds(const LayerLayout& layout);

inline const BlockLayout& commonest_kind(const LayerLayout& layout) {
  return layout.kinds()[layout.commonest_kind()];
}

// How many of the commonest experts a shared one is as large as.
int shared_weight_ratio(const LayerLayout& layout);

// Whether a direct kernel could make the inputs of all its matrices, and find room for their rows.
bool has_direct_rows(const Problem& problem);

inline constexpr double kNever = std::numeric_limits<double>::infinity();

// For each matrix of each kind, the shape with the least estimate; and their sum, by the kinds'
// shares.
template <class Shape, std::size_t kCount, class Estimate>
std::pair<std::vector<Shape>, double> fastest_shapes(const LayerLayout& layout,
                                                     const std::array<Shape, kCount>& shapes,
                                                     const Estimate& estimate) {
  std::vector<Shape> chosen;
  double time = 0;
  const std::vector<double> shares = shares_of_kinds(layout);
  for (std::size_t kind = 0; kind < shares.size(); ++kind) {
    for (const MatrixLayout& matrix : layout.kinds()[kind].matrices) {
      std::array<double, kCount> times{};
      for (std::size_t i = 0; i < kCount; ++i) times[i] = estimate(matrix, shapes[i]);
      const auto fastest = std::ranges::min_element(times);
      chosen.push_back(shapes[fastest - times.begin()]);
      // A rank's rooms may show none of a kind that it can get.
      time += std::max(shares[kind], 1.0 / layout.experts()) * *fastest;
    }
  }
  return {chosen, time};
}

// A Plan starts with `tile_tokens` and `shapes`. Only shapes that fit are estimated.
template <class Plan, class Shapes, class Fits, class Estimate>
Plan fastest_plan(const Problem& problem, std::span<const int> tile_sizes, const Shapes& all_shapes,
                  const Fits& fits, const Estimate& estimate) {
  Plan best;
  double best_time = kNever;
  for (const int tile_tokens : tile_sizes) {
    const TileMix mix(problem, tile_tokens);
    const auto [shapes, time] =
        fastest_shapes(problem.layout, all_shapes, [&](const MatrixLayout& matrix, auto shape) {
          return fits(matrix, shape, tile_tokens)
                     ? estimate(problem, matrix, mix, shape, tile_tokens)
                     : kNever;
        });
    if (time < best_time) {
      best = {tile_tokens, shapes};
      best_time = time;
    }
  }
  return best;
}

// Adds every way to give all matrices one shape.
template <class Plan, class Shapes, class Fits>
void add_plans_of_one_shape(std::vector<Plan>& plans, const LayerLayout& layout,
                            std::span<const int> tile_sizes, const Shapes& all_shapes,
                            const Fits& fits) {
  for (const int tile_tokens : tile_sizes) {
    for (const auto shape : all_shapes) {
      const auto [shapes, time] =
          fastest_shapes(layout, std::array{shape}, [&](const MatrixLayout& matrix, auto) {
            return fits(matrix, shape, tile_tokens) ? 0 : kNever;
          });
      if (time < kNever) plans.push_back({tile_tokens, shapes});
    }
  }
}

// first, first + step, and so on.
template <std::size_t kCount>
constexpr std::array<int, kCount> counting(int first, int step) {
  std::array<int, kCount> numbers{};
  for (int& number : numbers) number = std::exchange(first, first + step);
  return numbers;
}

// Near the largest, and above it where others come close: bottlenecks never overlap perfectly.
double soft_maximum(double power, std::initializer_list<double> values);

}  // namespace moeq::cuda

#include "cuda/common/estimates.hpp"

#include <algorithm>
#include <cmath>

#include "cuda/common/workspace.hpp"

namespace moeq::cuda {
namespace {

// That a token chooses a given expert.
double chance_of_expert(const Problem& problem) {
  return std::min(1.0, own_choices(problem) / problem.layout.experts());
}

}  // namespace

double own_choices(const Problem& problem) {
  return std::max(1.0, static_cast<double>(problem.top_k) / problem.layout.ranks());
}

double active_experts(const Problem& problem) {
  return problem.layout.experts() * (1 - std::pow(1 - chance_of_expert(problem), problem.tokens));
}

TileMix::TileMix(const Problem& problem, int tile_tokens)
    : active_experts(cuda::active_experts(problem)) {
  const double mean =
      static_cast<double>(problem.tokens) * own_choices(problem) / problem.layout.experts();
  const double deviation = std::sqrt(mean * (1 - chance_of_expert(problem)));
  // The middles of eight equally likely ranges of a normal distribution.
  for (const double score : {-1.53, -0.89, -0.49, -0.16, 0.16, 0.49, 0.89, 1.53}) {
    const double rows = std::max({1.0, std::round(mean + (score * deviation))});
    const double count = std::ceil(rows / tile_tokens);
    const double granule = rows <= 8 ? 8 : kTileGranule;
    tiles += active_experts / 8 * count;
    widths += active_experts / 8 * std::ceil(rows / granule) * granule;
  }
}

int64_t max_token_tiles(int64_t choices, int experts, int tile_tokens) {
  const int64_t active = std::min<int64_t>(choices, experts);
  return active + ((choices - active) / tile_tokens);
}

std::vector<double> shares_of_kinds(const LayerLayout& layout) {
  std::vector<double> shares(layout.kinds().size());
  for (const ExpertAddress& address : layout.addresses())
    shares[address.kind] += 1.0 / layout.experts();
  return shares;
}

int shared_weight_ratio(const LayerLayout& layout) {
  if (layout.shared_experts() == 0) return 1;
  const auto bytes = static_cast<double>(layout.block(layout.experts() - 1).bytes);
  return std::max(
      1, static_cast<int>(std::lround(bytes / static_cast<double>(commonest_kind(layout).bytes))));
}

bool has_direct_rows(const Problem& problem) {
  const int64_t choices = problem.tokens * problem.top_k;
  const auto takes = [](const MatrixLayout& matrix) {
    const int block = matrix.scheme.hadamard_block;
    return matrix.columns % 8 == 0 && matrix.end - matrix.offset <= INT32_MAX &&
           (block == 1 || block >= kSmallestTensorBlock);
  };
  return choices >= 1 && choices <= kMaxDirectChoices &&
         std::ranges::all_of(problem.layout.kinds(), [&](const BlockLayout& kind) {
           return kind.matrices.size() <= 2 && std::ranges::all_of(kind.matrices, takes);
         });
}

double soft_maximum(double power, std::initializer_list<double> values) {
  double sum = 0;
  for (const double value : values) sum += std::pow(value, power);
  return std::pow(sum, 1 / power);
}

}  // namespace moeq::cuda

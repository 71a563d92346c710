// Which rank holds which experts, for every layer.
#pragma once

#include <vector>

#include "parallel/balancing.hpp"

namespace moeq {

// Ranks are numbered node by node, and experts group by group. A group stays on one node.
struct Cluster {
  int ranks = 0;
  int slots_per_rank = 0;
  int nodes = 1;
  int groups = 1;
};

// One placement for each layer's loads. Given the `current` ones, it moves few experts, and no
// group.
std::vector<Slots> plan_placement(const std::vector<std::vector<double>>& loads,
                                  const Cluster& cluster, const std::vector<Slots>& current = {});

}  // namespace moeq

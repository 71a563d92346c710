// Which rank holds which experts, for every layer.
#pragma once

#include <vector>

#include "moeq/types.hpp"
#include "parallel/balancing.hpp"

namespace moeq {

// One placement for each layer's loads. Given the `current` ones, it moves few experts, and no
// group.
std::vector<Slots> place_experts(const std::vector<std::vector<double>>& loads,
                                 const Cluster& cluster, const std::vector<Slots>& current = {});

}  // namespace moeq

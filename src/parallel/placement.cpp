#include "parallel/placement.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/error.hpp"
#include "core/parallel.hpp"
#include "layout/layout.hpp"

namespace moeq {
namespace {

// How much busier than in a fresh plan a rank may stay, for the sake of moving few experts.
constexpr double kTolerance = 1.02;

void check_cluster(const Cluster& cluster, int64_t experts) {
  const auto [ranks, per_rank, nodes, groups] = cluster;
  if (experts < 1 || experts > kMaxExperts) {
    fail("loads: found ", experts, " experts, expected 1 to ", kMaxExperts);
  }
  const int64_t slots = int64_t{ranks} * per_rank;
  if (ranks < 1 || per_rank < 1 || slots < experts || slots > kMaxSlotsOfAllRanks) {
    fail("found ", ranks, " ranks of ", per_rank, " slots, expected ", experts, " to ",
         kMaxSlotsOfAllRanks, " slots in all");
  }
  if (nodes < 1 || ranks % nodes != 0) {
    fail("nodes: found ", nodes, ", expected a divisor of the ", ranks, " ranks");
  }
  if (groups < 1 || experts % groups != 0 || groups % nodes != 0) {
    fail("groups: found ", groups, ", expected a divisor of the ", experts,
         " experts and a multiple of the ", nodes, " nodes");
  }
  if (per_rank > experts / nodes) {
    fail("slots_per_rank: found ", per_rank, ", expected at most the ", experts / nodes,
         " experts of a node, since no rank holds one twice");
  }
}

// Scaled so that the largest is 1, which keeps their sums and squares in range.
std::vector<double> checked_loads(std::vector<double> loads, std::size_t experts) {
  if (loads.size() != experts) fail("loads: found ", loads.size(), " experts, expected ", experts);
  for (const double load : loads) {
    if (!std::isfinite(load) || load < 0) {
      fail("loads: found ", load, ", expected finite numbers that are not negative");
    }
  }
  if (const double largest = std::ranges::max(loads); largest > 0) {
    for (double& load : loads) load /= largest;
  }
  return loads;
}

// The groups of each node in turn.
Slots groups_in(const Slots& current, const Cluster& cluster, int experts) {
  if (std::ssize(current) != int64_t{cluster.ranks} * cluster.slots_per_rank) {
    fail("current: found ", current.size(), " slots, expected ", cluster.ranks, " ranks of ",
         cluster.slots_per_rank);
  }
  std::set<std::pair<int, int>> held;
  std::vector<std::set<int>> groups(cluster.nodes);
  for (int slot = 0; slot < std::ssize(current); ++slot) {
    const int rank = slot / cluster.slots_per_rank;
    const int expert = current[slot];
    if (expert < 0 || expert >= experts || !held.emplace(rank, expert).second) {
      fail("current: found expert ", expert, " on rank ", rank, ", expected ids of 0 to ",
           experts - 1, ", each at most once on a rank");
    }
    groups[rank / (cluster.ranks / cluster.nodes)].insert(expert / (experts / cluster.groups));
  }
  if (const auto placed = std::ssize(std::set(current.begin(), current.end())); placed != experts) {
    fail("current: found ", placed, " different experts, expected all ", experts);
  }
  Slots in_turn;
  for (const std::set<int>& of_node : groups) {
    if (std::ssize(of_node) != cluster.groups / cluster.nodes) {
      fail("current: found experts of ", of_node.size(), " groups on a node, expected ",
           cluster.groups / cluster.nodes);
    }
    in_turn.insert(in_turn.end(), of_node.begin(), of_node.end());
  }
  return in_turn;
}

Slots place_groups(const std::vector<double>& loads, const Cluster& cluster) {
  std::vector<double> of_groups(cluster.groups);
  const std::size_t group_size = loads.size() / cluster.groups;
  for (std::size_t e = 0; e < loads.size(); ++e) of_groups[e / group_size] += loads[e];
  return balance(of_groups, cluster.nodes, cluster.groups / cluster.nodes);
}

// One node's experts, numbered from zero.
struct Node {
  Node(std::span<const int> groups, int group_size, const std::vector<double>& all_loads)
      : local_id(all_loads.size()) {
    for (const int group : groups) {
      for (int expert = group * group_size; expert < (group + 1) * group_size; ++expert) {
        local_id[expert] = static_cast<int>(experts.size());
        experts.push_back(expert);
        loads.push_back(all_loads[expert]);
      }
    }
  }

  std::vector<int> local_id;
  std::vector<int> experts;
  std::vector<double> loads;
  Slots slots;
};

Slots place_layer(const std::vector<double>& loads, const Cluster& cluster, const Slots* current) {
  const auto experts = static_cast<int>(loads.size());
  const Slots groups =
      current != nullptr ? groups_in(*current, cluster, experts) : place_groups(loads, cluster);
  const std::size_t per_node = cluster.groups / cluster.nodes;
  const int ranks = cluster.ranks / cluster.nodes;
  std::vector<Node> nodes;
  double busiest = 0;
  for (std::size_t first = 0; first < groups.size(); first += per_node) {
    Node& node = nodes.emplace_back(std::span(groups).subspan(first, per_node),
                                    experts / cluster.groups, loads);
    node.slots = balance(node.loads, ranks, cluster.slots_per_rank);
    busiest = std::max(busiest, busiest_load(node.loads, node.slots, ranks));
  }

  Slots slots;
  for (Node& node : nodes) {
    if (current != nullptr) {
      for (std::size_t i = 0; i < node.slots.size(); ++i) {
        node.slots[i] = node.local_id[(*current)[slots.size() + i]];
      }
      node.slots = rebalance(node.loads, node.slots, ranks, kTolerance * busiest);
    }
    for (const int id : node.slots) slots.push_back(node.experts[id]);
  }
  return slots;
}

}  // namespace

std::vector<Slots> place_experts(const std::vector<std::vector<double>>& loads,
                                 const Cluster& cluster, const std::vector<Slots>& current) {
  if (loads.empty()) fail("loads: found no layers, expected at least one");
  check_cluster(cluster, std::ssize(loads.front()));
  if (!current.empty() && current.size() != loads.size()) {
    fail("current: found ", current.size(), " layers, expected ", loads.size());
  }
  std::vector<Slots> plans(loads.size());
  parallel_for(std::ssize(loads), [&](int64_t layer) {
    plans[layer] = in_context(concat("layer ", layer), [&] {
      return place_layer(checked_loads(loads[layer], loads.front().size()), cluster,
                         current.empty() ? nullptr : &current[layer]);
    });
  });
  return plans;
}

}  // namespace moeq

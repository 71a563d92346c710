#include "moeq/moeq.hpp"
#include "parallel/exchange.hpp"
#include "parallel/placement.hpp"

namespace moeq {

void map_ids(const TensorView& expert_map, const TensorView& topk_ids, const TensorView& local_ids,
             void* stream) {
  find_places(expert_map, topk_ids, local_ids, stream);
}

std::vector<Slots> plan_placement(const std::vector<std::vector<double>>& loads,
                                  const Cluster& cluster, const std::vector<Slots>& current) {
  return place_experts(loads, cluster, current);
}

}  // namespace moeq

// The part of moeq._core that serves expert parallelism.
#include "bind_parallel.hpp"

#include <nanobind/stl/vector.h>

#include "moe/placement.hpp"
#include "tensors.hpp"

namespace moeq {

void bind_parallel(nanobind::module_& module) {
  module.def(
      "plan_placement",
      [](const std::vector<std::vector<double>>& loads, int ranks, int slots_per_rank, int nodes,
         int groups, const std::vector<Slots>& current) {
        return plan_placement(loads, {ranks, slots_per_rank, nodes, groups}, current);
      },
      WithoutGil());
}

}  // namespace moeq

// Memory on a machine with several NUMA nodes.
#pragma once

#include <bitset>

#include "core/integer.hpp"

namespace moeq {

using Nodes = std::bitset<1024>;

// Those on which this thread's loops run.
Nodes nodes_of_threads();

// Pages that have not been written yet will lie on these nodes in turn. A policy that the process
// was given, as by numactl, stays. Returns whether the system took the advice.
bool interleave(void* memory, int64_t bytes, const Nodes& nodes);

// For weights that all threads read. Each block would otherwise lie on the node of the thread that
// loaded it, and a token's few experts would often wait for the memory of one node.
void spread_over_nodes(void* memory, int64_t bytes);

}  // namespace moeq

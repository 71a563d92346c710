// Spreading one set of experts over one set of ranks. An expert's copies share its load evenly.
//
// A placement lists the expert of every slot, rank by rank. Each expert has at least one slot, and
// no rank has one twice. The caller has checked that such a placement exists.
#pragma once

#include <span>
#include <vector>

namespace moeq {

using Slots = std::vector<int>;

double busiest_load(std::span<const double> loads, const Slots& slots, int ranks);

Slots balance(std::span<const double> loads, int ranks, int slots_per_rank);

// Changes few slots, until no rank has more than `target` or no single change helps.
Slots rebalance(std::span<const double> loads, Slots slots, int ranks, double target);

}  // namespace moeq

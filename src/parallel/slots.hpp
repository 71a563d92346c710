// One layer's placement in use: where each expert's tokens go, and how to get to another placement.
#pragma once

#include <vector>

#include "layout/layer_layout.hpp"
#include "parallel/balancing.hpp"

namespace moeq {

// [experts][1 + ranks], as exchange::FindSlots reads it. A slot of -1 is empty. Refuses a placement
// that leaves an expert out, or has one twice on a rank.
std::vector<std::int32_t> make_slot_map(const LayerLayout& layer, const Slots& slots, int ranks);

// One rank's slots, and the address table that goes with them.
struct Holding {
  Slots experts;
  std::vector<ExpertAddress> addresses;
};

// Gives each wanted expert one of the rooms of layer.in_slots(). An expert that `current` has in
// the same slot stays where it is, unless a larger one needs that room. `current` may be empty.
std::vector<ExpertAddress> assign_rooms(const LayerLayout& layer, const Holding& current,
                                        const Slots& wanted);

// Slots are numbered through all ranks.
struct Move {
  int from;
  int to;
};

// One move for each slot that gets another expert, ordered by sender and then by target. A copy on
// the same rank is preferred, then one on the same node, then the rank that sends the least.
std::vector<Move> plan_moves(const Slots& current, const Slots& wanted, int ranks, int nodes);

}  // namespace moeq

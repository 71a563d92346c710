#include "parallel/slots.hpp"

#include <algorithm>
#include <map>
#include <queue>
#include <tuple>
#include <utility>

#include "core/error.hpp"
#include "routing/steps.hpp"

namespace moeq {
namespace {

int slots_per_rank(const Slots& slots, int ranks) {
  if (ranks < 1 || slots.empty() || slots.size() % ranks != 0 ||
      slots.size() > kMaxSlotsOfAllRanks) {
    fail("placement: found ", slots.size(), " slots on ", ranks,
         " ranks, expected the same number on each, and 1 to ", kMaxSlotsOfAllRanks, " in all");
  }
  return static_cast<int>(slots.size() / ranks);
}

}  // namespace

std::vector<std::int32_t> make_slot_map(const LayerLayout& layer, const Slots& slots, int ranks) {
  const int per_rank = slots_per_rank(slots, ranks);
  static_cast<void>(layer.in_slots(per_rank, ranks));  // Refuses too many.
  const int64_t width = 1 + ranks;
  std::vector<std::int32_t> map(layer.experts() * width);
  for (int slot = 0; slot < std::ssize(slots); ++slot) {
    const int expert = slots[slot];
    const int rank = slot / per_rank;
    if (expert == -1) continue;
    if (expert < 0 || expert >= layer.experts()) {
      fail("placement: found expert ", expert, " on rank ", rank, ", expected 0 to ",
           layer.experts() - 1, ", or -1 for an empty slot");
    }
    std::int32_t* copies = &map[expert * width];
    const int count = copies[0];
    if (count > 0 && exchange::rank_of(copies[count]) == rank) {
      fail("placement: found expert ", expert, " twice on rank ", rank, ", expected it once");
    }
    copies[0] = count + 1;
    copies[count + 1] = exchange::destination_of(rank, slot % per_rank);
  }
  for (int expert = 0; expert < layer.experts(); ++expert) {
    if (map[expert * width] == 0) {
      fail("placement: found no slot with expert ", expert, ", expected all ", layer.experts(),
           " experts");
    }
  }
  return map;
}

std::vector<ExpertAddress> assign_rooms(const LayerLayout& layer, const Holding& current,
                                        const Slots& wanted) {
  const int slots = static_cast<int>(wanted.size());
  const LayerLayout rooms = layer.in_slots(slots, 1);
  const auto bytes_in = [&](int slot) { return layer.block(wanted[slot]).bytes; };
  std::vector<int> slot_in_room(slots, -1);
  std::priority_queue<std::pair<int64_t, int>> homeless;  // (bytes, slot), the largest first.
  for (int slot = 0; slot < slots; ++slot) {
    if (wanted[slot] < -1 || wanted[slot] >= layer.experts()) {
      fail("found expert ", wanted[slot], ", expected -1 to ", layer.experts() - 1);
    }
    if (wanted[slot] == -1) continue;
    if (current.experts.empty() || current.experts.at(slot) != wanted[slot]) {
      homeless.emplace(bytes_in(slot), slot);
      continue;
    }
    const auto room = std::ranges::lower_bound(rooms.addresses(), current.addresses.at(slot).offset,
                                               {}, &ExpertAddress::offset);
    slot_in_room.at(room - rooms.addresses().begin()) = slot;
  }

  while (!homeless.empty()) {
    const auto [bytes, slot] = homeless.top();
    homeless.pop();
    // A free room before one of a smaller expert, and then the smallest. Among equal ones a slot
    // has its own, so that experts of one size lie in the order of their slots.
    std::optional<std::tuple<bool, int64_t, bool, int>> best;
    for (int room = 0; room < slots && rooms.block(room).bytes >= bytes; ++room) {
      const int holder = slot_in_room[room];
      if (holder >= 0 && bytes_in(holder) >= bytes) continue;
      const std::tuple cost(holder >= 0, rooms.block(room).bytes, room != slot, room);
      if (!best || cost < *best) best = cost;
    }
    if (!best)
      fail("found no room for expert ", wanted[slot], ", expected no expert twice on a rank");
    const int evicted = std::exchange(slot_in_room[std::get<3>(*best)], slot);
    if (evicted >= 0) homeless.emplace(bytes_in(evicted), evicted);
  }

  // An empty slot points at the largest room, so that even a prefetch stays within the memory.
  std::vector<ExpertAddress> addresses(slots);
  for (int room = 0; room < slots; ++room) {
    if (const int slot = slot_in_room[room]; slot >= 0) {
      addresses[slot] = {rooms.offset(room), layer.addresses()[wanted[slot]].kind};
    }
  }
  return addresses;
}

std::vector<Move> plan_moves(const Slots& current, const Slots& wanted, int ranks, int nodes) {
  const int per_rank = slots_per_rank(current, ranks);
  if (wanted.size() != current.size()) {
    fail("placement: found ", wanted.size(), " slots, expected ", current.size());
  }
  if (nodes < 1 || ranks % nodes != 0) {
    fail("nodes: found ", nodes, ", expected a divisor of the ", ranks, " ranks");
  }
  const int per_node = per_rank * (ranks / nodes);
  std::map<int, std::vector<int>> holders;
  for (int slot = 0; slot < std::ssize(current); ++slot) holders[current[slot]].push_back(slot);

  std::vector<int> sent(ranks);
  std::vector<Move> moves;
  for (int to = 0; to < std::ssize(wanted); ++to) {
    if (wanted[to] == current[to] || wanted[to] < 0) continue;
    const std::vector<int>& copies = holders[wanted[to]];
    if (copies.empty()) fail("found no rank with expert ", wanted[to], ", expected one to send it");
    const int from = std::ranges::min(copies, {}, [&](int slot) {
      return std::tuple(slot / per_rank != to / per_rank, slot / per_node != to / per_node,
                        sent[slot / per_rank]);
    });
    if (from / per_rank != to / per_rank) ++sent[from / per_rank];
    moves.push_back({from, to});
  }
  std::ranges::sort(moves, {},
                    [&](const Move& move) { return std::pair(move.from / per_rank, move.to); });
  return moves;
}

}  // namespace moeq

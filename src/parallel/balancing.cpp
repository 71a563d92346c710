#include "parallel/balancing.hpp"

#include <algorithm>

#include <numeric>
#include <queue>
#include <tuple>

namespace moeq {
namespace {

// A gain below this share of the load may be rounding, and could make a search go in circles.
constexpr double kNoise = 1e-9;

// A placement, and the loads that follow from it.
class Board {
 public:
  Board(std::span<const double> loads, Slots slots, int ranks)
      : loads_(loads),
        slots_(std::move(slots)),
        per_rank_(static_cast<int>(slots_.size()) / ranks),
        holders_(loads.size()),
        rank_loads_(ranks) {
    for (int slot = 0; slot < size(); ++slot) holders_[slots_[slot]].push_back(rank_of(slot));
    for (int slot = 0; slot < size(); ++slot) rank_loads_[rank_of(slot)] += share(slots_[slot]);
  }

  [[nodiscard]] const Slots& slots() const { return slots_; }
  [[nodiscard]] int size() const { return static_cast<int>(slots_.size()); }
  [[nodiscard]] int experts() const { return static_cast<int>(loads_.size()); }
  [[nodiscard]] int per_rank() const { return per_rank_; }
  [[nodiscard]] int rank_of(int slot) const { return slot / per_rank_; }
  [[nodiscard]] double load(int rank) const { return rank_loads_[rank]; }
  [[nodiscard]] int copies(int expert) const { return static_cast<int>(holders_[expert].size()); }
  [[nodiscard]] double share(int expert) const { return loads_[expert] / copies(expert); }
  [[nodiscard]] int busiest() const {
    return static_cast<int>(std::ranges::max_element(rank_loads_) - rank_loads_.begin());
  }
  [[nodiscard]] bool holds(int rank, int expert) const {
    return std::ranges::find(holders_[expert], rank) != holders_[expert].end();
  }
  [[nodiscard]] bool can_swap(int a, int b) const {
    return !holds(rank_of(a), slots_[b]) && !holds(rank_of(b), slots_[a]);
  }

  void swap(int a, int b) {
    const int first = slots_[a];
    put(a, slots_[b]);
    put(b, first);
  }

  void put(int slot, int expert) {
    const int old = slots_[slot];
    add_shares(old, -1);
    add_shares(expert, -1);
    std::erase(holders_[old], rank_of(slot));
    holders_[expert].push_back(rank_of(slot));
    slots_[slot] = expert;
    add_shares(old, 1);
    add_shares(expert, 1);
  }

 private:
  void add_shares(int expert, double sign) {
    for (const int rank : holders_[expert]) rank_loads_[rank] += sign * share(expert);
  }

  std::span<const double> loads_;
  Slots slots_;
  int per_rank_;
  std::vector<std::vector<int>> holders_;  // Each expert's ranks.
  std::vector<double> rank_loads_;
};

// Each spare slot goes to the expert with the largest share, but for the last `for_the_lightest`.
std::vector<int> count_copies(std::span<const double> loads, int ranks, int spare,
                              int for_the_lightest) {
  std::vector<int> copies(loads.size(), 1);
  const auto give = [&](int count, double sign) {
    std::priority_queue<std::pair<double, int>> queue;
    const auto offer = [&](int expert) {
      if (copies[expert] < ranks) queue.emplace(sign * loads[expert] / copies[expert], expert);
    };
    for (int expert = 0; expert < std::ssize(loads); ++expert) offer(expert);
    for (; count > 0; --count) {
      const int expert = queue.top().second;
      queue.pop();
      ++copies[expert];
      offer(expert);
    }
  };
  give(spare - for_the_lightest, 1);
  give(for_the_lightest, -1);
  return copies;
}

// For when every rank with room has the expert. Some full rank lacks it, and that one has an expert
// which the rank with room lacks.
void make_room(std::vector<Slots>& held, int with_room, int expert) {
  const auto lacks = [](const Slots& rank, int wanted) {
    return std::ranges::count(rank, wanted) == 0;
  };
  Slots& full = *std::ranges::find_if(held, [&](const Slots& rank) { return lacks(rank, expert); });
  int& other = *std::ranges::find_if(full, [&](int id) { return lacks(held[with_room], id); });
  held[with_room].push_back(other);
  other = expert;
}

// The largest shares first, each to the idlest ranks with room.
Slots pack(std::span<const double> loads, const std::vector<int>& copies, int ranks, int per_rank) {
  const auto share = [&](int expert) { return loads[expert] / copies[expert]; };
  std::vector<int> order(loads.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), share);

  std::vector<Slots> held(ranks);
  const auto entry = [&](int rank) {
    double load = 0;
    for (const int expert : held[rank]) load += share(expert);
    return std::tuple(load, held[rank].size(), rank);
  };
  std::priority_queue<decltype(entry(0)), std::vector<decltype(entry(0))>, std::greater<>> idlest;
  for (int rank = 0; rank < ranks; ++rank) idlest.push(entry(rank));
  const auto has_room = [&](int rank) { return std::ssize(held[rank]) < per_rank; };
  std::vector<int> taken;
  for (const int expert : order) {
    for (taken.clear(); std::ssize(taken) < copies[expert] && !idlest.empty(); idlest.pop()) {
      taken.push_back(std::get<2>(idlest.top()));
      held[taken.back()].push_back(expert);
    }
    for (auto placed = std::ssize(taken); placed < copies[expert]; ++placed) {
      make_room(held, *std::ranges::find_if(taken, has_room), expert);
    }
    for (const int rank : taken) {
      if (has_room(rank)) idlest.push(entry(rank));
    }
  }
  Slots slots;
  for (const Slots& rank : held) slots.insert(slots.end(), rank.begin(), rank.end());
  return slots;
}

// Swaps a slot of the busiest rank with another's, for as long as that lowers the larger of the
// two.
void even_out(Board& board) {
  for (;;) {
    const int busiest = board.busiest();
    double best = board.load(busiest) * (1 - kNoise);
    std::pair choice(-1, -1);
    for (int b = 0; b < board.size(); ++b) {
      const double other_load = board.load(board.rank_of(b));
      const double other_share = board.share(board.slots()[b]);
      for (int a = busiest * board.per_rank(); a < (busiest + 1) * board.per_rank(); ++a) {
        const double moved = board.share(board.slots()[a]) - other_share;
        const double larger = std::max(board.load(busiest) - moved, other_load + moved);
        if (larger >= best || !board.can_swap(a, b)) continue;
        best = larger;
        choice = {a, b};
      }
    }
    if (choice.first < 0) return;
    board.swap(choice.first, choice.second);
  }
}

// The squares make it better to have two ranks a little over the target than one far over it.
double excess(const Board& board, double target) {
  double sum = 0;
  for (int rank = 0; rank * board.per_rank() < board.size(); ++rank) {
    const double over = std::max(board.load(rank) - target, 0.0);
    sum += over * over;
  }
  return sum;
}

// Makes the change around the busiest rank that gains most for each expert that it moves.
bool change_once(Board& board, double target) {
  struct Change {
    int slot = -1;
    int expert = -1;
    int other_slot = -1;  // For a swap.
  } choice;
  const int busiest = board.busiest();
  const double before = excess(board, target);
  double best = before * kNoise;
  const auto consider = [&](const Change& change, double moves) {
    const double gain = (before - excess(board, target)) / moves;
    if (gain <= best) return;
    best = gain;
    choice = change;
  };
  const auto try_put = [&](int slot, int expert) {
    const int old = board.slots()[slot];
    if (board.copies(old) == 1 || board.holds(board.rank_of(slot), expert)) return;
    board.put(slot, expert);
    consider({slot, expert}, 1);
    board.put(slot, old);
  };
  for (int a = busiest * board.per_rank(); a < (busiest + 1) * board.per_rank(); ++a) {
    for (int expert = 0; expert < board.experts(); ++expert) try_put(a, expert);
    for (int b = 0; b < board.size(); ++b) {
      try_put(b, board.slots()[a]);
      if (board.share(board.slots()[a]) <= board.share(board.slots()[b]) || !board.can_swap(a, b))
        continue;
      board.swap(a, b);
      consider({.slot = a, .other_slot = b}, 2);
      board.swap(a, b);
    }
  }
  if (choice.slot < 0) return false;
  if (choice.other_slot < 0) {
    board.put(choice.slot, choice.expert);
  } else {
    board.swap(choice.slot, choice.other_slot);
  }
  return true;
}

}  // namespace

double busiest_load(std::span<const double> loads, const Slots& slots, int ranks) {
  const Board board(loads, slots, ranks);
  return board.load(board.busiest());
}

Slots balance(std::span<const double> loads, int ranks, int slots_per_rank) {
  const int spare = (ranks * slots_per_rank) - static_cast<int>(loads.size());
  // With few slots to a rank, a hot expert needs light neighbours more than a warm one needs a
  // copy. So some spare slots may do better to split the lightest experts.
  const int step = std::max(spare / 16, 1);
  const int most_for_lightest = slots_per_rank <= 4 ? spare / 2 : 0;
  Slots best;
  double best_load = 0;
  for (int for_lightest = 0; for_lightest <= most_for_lightest; for_lightest += step) {
    const std::vector<int> copies = count_copies(loads, ranks, spare, for_lightest);
    Board board(loads, pack(loads, copies, ranks, slots_per_rank), ranks);
    even_out(board);
    if (!best.empty() && board.load(board.busiest()) >= best_load * (1 - kNoise)) continue;
    best = board.slots();
    best_load = board.load(board.busiest());
  }
  return best;
}

Slots rebalance(std::span<const double> loads, Slots slots, int ranks, double target) {
  // Aiming below the target keeps the last steps from shrinking without end.
  const double aim = target * 0.995;
  // No more changes than slots: starting afresh would move fewer experts.
  for (std::size_t changes = 0; changes < slots.size(); ++changes) {
    // Made anew each time, since trying changes leaves rounding errors in its loads.
    Board board(loads, slots, ranks);
    if (board.load(board.busiest()) <= target || !change_once(board, aim)) break;
    slots = board.slots();
  }
  return slots;
}

}  // namespace moeq

// What a cache of experts does around a layer's own kernels:
//
//   Plan -> Fetch -> the layer -> Finish
//     |                             ^
//     +-----> the host's thread ----+
//
// The CPU and the GPU run the same code, in one team: a single thread, or a CTA. It has
//
//   lane, kLanes          this thread's number, and how many there are
//   largest(value)        over all lanes
//   sync()                makes each lane's writes visible to the others
//   add(counter)          adds one atomically, and returns the old value
//   post(flag, value)     sets it once all lanes' writes are visible to the host
//   await(flag, value)    of one lane: false if that took longer than kMostSecondsToWait
//   stop(reason)          does not return
#pragma once

#include <bit>
#include <cmath>
#include <variant>

#include "core/batch.hpp"
#include "routing/cache_state.hpp"
#include "routing/elements.hpp"

namespace moeq::caching {

inline constexpr int kMostSecondsToWait = 120;

// What a team shares while it plans.
struct Scratch {
  int rows[kMaxExperts];
  int64_t misses[kMaxExperts];  // Ranks of the experts that are needed and have no room, or -1.
  int needed;
  int missed;
  std::uint32_t call;
};

// The larger rank has the larger value. Floats that are not negative compare as their bits do.
//
//   | 2: preference | 31: value | 30: index |
constexpr int64_t ranked(int preference, std::int32_t value, int index) {
  return (int64_t{preference} << 61) | (int64_t{value} << 30) | index;
}
constexpr int index_in(int64_t rank) { return static_cast<int>(rank & ((1 << 30) - 1)); }

template <class Team>
MOEQ_ANY_PROCESSOR void await_host(const State& state, std::uint32_t* flag, const Team& team) {
  if (!team.await(flag, state.status->requests))
    team.stop("moeq: the CPU did not answer the cache of experts within 120 s");
  if (state.mailbox->has_failed) team.stop("moeq: the CPU failed to serve the cache of experts");
}

// Gives rooms to the experts that a call misses, lists their copies, and writes the address table.
//
// The room is that of the expert which was used least of late. A miss that gets none is read where
// it lies, so a call needs no room at all to be right.
struct Plan {
  template <class Team>
  MOEQ_ANY_PROCESSOR void operator()(const Team& team, Scratch& scratch) const {
    begin(team, scratch);
    find_misses(team, scratch);
    const int fetched = give_rooms(team, scratch);
    const int left = scratch.missed - fetched;
    if (team.lane == 0) {
      Status& status = *state.status;
      status.copies = fetched;
      status.counts.fetched += fetched;
      status.is_fetching_ahead = is_ahead;
      if (!is_ahead) {
        status.counts.needed += scratch.needed;
        (is_shared ? status.counts.left_to_cpu : status.counts.read_in_place) += left;
        status.awaits_cpu = is_shared && left > 0;
      }
    }
    if (is_ahead) return;
    if ((is_shared && left > 0) || (is_staged && scratch.missed > 0))
      ask_host(team, scratch, is_shared && left > 0);
    write_table(team, scratch);
  }

  template <class Team>
  MOEQ_ANY_PROCESSOR void begin(const Team& team, Scratch& scratch) const {
    for (int e = team.lane; e < experts; e += Team::kLanes) scratch.rows[e] = is_ahead ? 1 : 0;
    if (team.lane == 0) {
      Status& status = *state.status;
      if (!is_ahead && team.add(&status.running_calls) != 0)
        team.stop("moeq: found two calls at once on one cache of experts, expected them in turn");
      // On the device and not by an event, which a graph's replay would not wait for.
      if (!team.await(&status.is_fetching_ahead, 0))
        team.stop("moeq: a layer's experts were not fetched within 120 s");
      scratch.needed = scratch.missed = 0;
      scratch.call = is_ahead ? status.calls : ++status.calls;
    }
    team.sync();
    if (is_ahead) return;
    for (int64_t choice = team.lane; choice < batch.choices(); choice += Team::kLanes) {
      if (const int e = batch.expert_of(choice, experts); e >= 0) team.add(&scratch.rows[e]);
    }
    team.sync();
  }

  [[nodiscard]] MOEQ_ANY_PROCESSOR float use_of(const Entry& entry, std::uint32_t call) const {
    return entry.use * exp2f(-state.fading * static_cast<float>(call - entry.last_call));
  }

  template <class Team>
  MOEQ_ANY_PROCESSOR void find_misses(const Team& team, Scratch& scratch) const {
    for (int e = team.lane; e < experts; e += Team::kLanes) {
      scratch.misses[e] = -1;
      if (scratch.rows[e] == 0) continue;
      Entry entry = state.entries[first + e];
      entry.use = use_of(entry, scratch.call);
      entry.last_call = scratch.call;
      entry.is_passing = entry.is_passing && is_long;
      // So a long prompt counts as much as one token, and does not sweep the cache.
      if (!is_ahead)
        entry.use += static_cast<float>(scratch.rows[e]) / static_cast<float>(batch.tokens);
      state.entries[first + e] = entry;
      team.add(&scratch.needed);
      if (entry.room >= 0) continue;
      scratch.misses[e] = ranked(0, std::bit_cast<std::int32_t>(entry.use), e);
      team.add(&scratch.missed);
    }
    team.sync();
  }

  // The rank of the least used among this lane's experts whose rooms may be taken, or -1.
  template <class Team>
  [[nodiscard]] MOEQ_ANY_PROCESSOR int64_t least_used(const Team& team, const Scratch& scratch,
                                                      int size) const {
    // A call with so many choices will need most experts of the layers after it too.
    const bool spares_later_layers = batch.choices() >= experts;
    int64_t best = -1;
    for (int index = team.lane; index < state.experts; index += Team::kLanes) {
      const Entry entry = state.entries[index];
      const bool is_needed = index >= first_running && index < first + experts &&
                             (index < first || scratch.rows[index - first] > 0);
      // A long call streams through a few rooms. So every layer keeps its share of the others, and
      // the bus has work while each computes.
      const int preference =
          (is_long && entry.is_passing ? 2 : 0) + (spares_later_layers && index < first ? 1 : 0);
      const int64_t rank = ranked(
          preference, INT32_MAX - std::bit_cast<std::int32_t>(use_of(entry, scratch.call)), index);
      if (entry.room >= 0 && entry.size == size && !is_needed && rank > best) best = rank;
    }
    return best;
  }

  // The bus should end a little before the CPU, since the GPU has yet to compute what it fetched.
  // But only a fetch fills the cache, so one miss may get it whose later hits would repay it well.
  [[nodiscard]] MOEQ_ANY_PROCESSOR bool is_for_bus(int fetched, int left, float gained_use) const {
    const float cpu = state.status->cpu_over_bus;
    return static_cast<float>(fetched + 1) <= 0.75F * static_cast<float>(left) * cpu ||
           (fetched == 0 && gained_use * cpu > 3);
  }

  // To the most used first. Returns how many got one.
  template <class Team>
  MOEQ_ANY_PROCESSOR int give_rooms(const Team& team, const Scratch& scratch) const {
    int fetched = 0;
    int size = -1;
    int64_t candidate = -1;
    int64_t miss = INT64_MAX;
    for (int round = 0; round < scratch.missed; ++round) {
      int64_t next = -1;
      for (int e = team.lane; e < experts; e += Team::kLanes) {
        if (scratch.misses[e] < miss && scratch.misses[e] > next) next = scratch.misses[e];
      }
      miss = team.largest(next);
      const int index = first + index_in(miss);
      const Entry entry = state.entries[index];
      if (entry.size != size) candidate = least_used(team, scratch, size = entry.size);
      const int64_t victim = team.largest(candidate);
      if (victim < 0) continue;
      const Entry loser = state.entries[index_in(victim)];
      if (is_shared &&
          !is_for_bus(fetched, scratch.missed - fetched, entry.use - use_of(loser, scratch.call)))
        break;
      team.sync();
      // The lane that found the victim is the only one that would look at it again.
      if (candidate == victim) {
        const Rooms rooms = state.rooms[size];
        state.entries[index].room = loser.room;
        state.entries[index].is_passing = is_long;
        state.entries[index_in(victim)].room = -1;
        state.copies[fetched] = {state.homes[index].offset, rooms.offset_of(loser.room),
                                 rooms.bytes};
        if (round + 1 < scratch.missed) candidate = least_used(team, scratch, size);
      }
      ++fetched;
    }
    team.sync();
    return fetched;
  }

  [[nodiscard]] MOEQ_ANY_PROCESSOR bool has_room(int expert) const {
    return expert >= 0 && state.entries[first + expert].room >= 0;
  }

  template <class Team>
  MOEQ_ANY_PROCESSOR void ask_host(const Team& team, const Scratch& scratch, bool computes) const {
    Mailbox& mailbox = *state.mailbox;
    for (int e = team.lane; is_staged && e < experts; e += Team::kLanes)
      mailbox.is_missing[e] = scratch.misses[e] >= 0;
    for (int64_t choice = team.lane; computes && choice < batch.choices(); choice += Team::kLanes) {
      const int expert = batch.expert_of(choice, experts);
      mailbox.ids[choice] = has_room(expert) ? -1 : expert;
      mailbox.weights[choice] = exchange::load_float(batch.weights, batch.weight_type, choice);
    }
    for (int64_t i = team.lane; computes && i < batch.tokens * columns; i += Team::kLanes)
      state.x[i] = exchange::load_float(batch.x, batch.dtype, i);
    std::uint32_t request = 0;
    if (team.lane == 0) {
      mailbox.layer = layer;
      mailbox.tokens = computes ? static_cast<int>(batch.tokens) : 0;
      mailbox.top_k = batch.top_k;
      request = ++state.status->requests;
    }
    team.post(&mailbox.posted, request);
    if (is_staged && team.lane == 0) await_host(state, &mailbox.staged, team);
  }

  template <class Team>
  MOEQ_ANY_PROCESSOR void write_table(const Team& team, const Scratch& scratch) const {
    for (int e = team.lane; e < experts; e += Team::kLanes) {
      const Entry entry = state.entries[first + e];
      ExpertAddress address = state.homes[first + e];
      if (entry.room >= 0) {
        address.offset = state.rooms[entry.size].offset_of(entry.room);
      } else if (is_shared || scratch.rows[e] == 0) {
        address.offset = 0;  // A GEMM prefetches by guess, which should not cross the bus.
      }
      state.table[e] = address;
    }
    for (int64_t choice = team.lane; is_shared && choice < batch.choices();
         choice += Team::kLanes) {
      const int expert = batch.expert_of(choice, experts);
      state.own_ids[choice] = has_room(expert) ? expert : -1;
    }
  }

  State state;
  Batch batch;
  int layer = 0;
  int first = 0;  // Of the layer's experts, among all.
  int experts = 0;
  int columns = 0;
  int first_running = 0;   // Of the layer that runs while these are fetched, which may be this one.
  bool is_long = false;    // Whether the call is taken to need all experts of every layer.
  bool is_ahead = false;   // Whether the layer's ids are not known yet, so that it may need all.
  bool is_shared = false;  // With the CPU.
  bool is_staged = false;  // Whether the host must first read a miss from its file.
};

// Does the copies that the last Plan listed.
struct Fetch {
  State state;
  bool is_ahead = false;  // The host then waits for that Plan, so no graph can hold this.
};

// Adds the CPU's share to the output, and lets the next call in.
struct Finish {
  template <class Team>
  MOEQ_ANY_PROCESSOR void operator()(const Team& team, Scratch& /*scratch*/) const {
    if (state.status->awaits_cpu) {
      if (team.lane == 0) await_host(state, &state.mailbox->computed, team);
      team.sync();
      if (team.lane == Team::kLanes - 1) state.status->cpu_over_bus = state.mailbox->cpu_over_bus;
      add_share(team);
    }
    if (team.lane == 0) state.status->running_calls = 0;
  }

  // Several loads at once, since each crosses the bus.
  template <class Team>
  MOEQ_ANY_PROCESSOR void add_share(const Team& team) const {
    constexpr int kAtOnce = 8;
    for (int64_t begin = team.lane; begin < values; begin += int64_t{kAtOnce} * Team::kLanes) {
      float shares[kAtOnce] = {};
      const auto each_value = [&](const auto& visit) {
        for (int i = 0; i < kAtOnce; ++i) {
          if (const int64_t index = begin + (i * Team::kLanes); index < values)
            visit(shares[i], index);
        }
      };
      each_value([&](float& share, int64_t index) { share = state.y[index]; });
      each_value([&](float share, int64_t index) {
        exchange::store_float(y, dtype, index, exchange::load_float(y, dtype, index) + share);
      });
    }
  }

  State state;
  void* y = nullptr;
  DType dtype = DType::BFloat16;
  int64_t values = 0;
};

using Step = std::variant<Plan, Fetch, Finish>;

}  // namespace moeq::caching

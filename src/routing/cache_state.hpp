// The state of a cache of experts. It lies on the device, whose steps alone change it, so that a
// graph of calls can be replayed with any routing.
#pragma once

#include "layout/layer_layout.hpp"

namespace moeq::caching {

// The most that the CPU helps with in one call.
inline constexpr int kMaxSharedTokens = 128;
inline constexpr int kMaxSharedChoices = 4096;

// Of one expert. Those of all layers are numbered through.
struct alignas(16) Entry {
  int room = -1;  // Among those of its size.
  std::uint16_t size = 0;
  bool is_passing = false;  // A long call fetched it, and no short one has used it since.
  std::uint32_t last_call = 0;
  float use = 0;  // As of that call: the shares of earlier calls' tokens that took it, fading.
};

// The rooms for blocks of one size.
struct Rooms {
  [[nodiscard]] constexpr int64_t offset_of(int room) const { return offset + (room * bytes); }

  int64_t offset = 0;
  int64_t bytes = 0;
};

// Offsets count from the first room, also those that lead into the host's memory.
struct Copy {
  int64_t from = 0;
  int64_t to = 0;
  int64_t bytes = 0;
};

// An expert counts once for each call that needs it.
struct Counts {
  [[nodiscard]] int64_t missed() const { return fetched + read_in_place + left_to_cpu; }

  int64_t needed = 0;
  int64_t fetched = 0;
  int64_t read_in_place = 0;  // From the host's memory, for want of a room.
  int64_t left_to_cpu = 0;
};

struct Status {
  Counts counts;
  std::uint32_t calls = 0;
  std::uint32_t requests = 0;
  int running_calls = 0;
  int copies = 0;
  std::uint32_t is_fetching_ahead = 0;
  bool awaits_cpu = false;
  float cpu_over_bus = 0;  // The time that the CPU takes for an expert, over that of fetching it.
};

// In pinned memory, between the device and the host's thread. Each side writes its data, and then
// the number of the request into a flag: the device into `posted`, and the host into `staged` and
// `computed`.
struct Mailbox {
  alignas(64) std::uint32_t posted;
  int layer;
  int tokens;  // Zero if the CPU has nothing to compute.
  int top_k;
  alignas(64) std::uint32_t staged;
  std::uint32_t computed;
  bool has_failed;
  float cpu_over_bus;
  alignas(64) bool is_missing[kMaxExperts];
  std::int32_t ids[kMaxSharedChoices];
  float weights[kMaxSharedChoices];
  // It is followed by x and y, in fp32.
};

struct State {
  Status* status = nullptr;
  Entry* entries = nullptr;
  const ExpertAddress* homes = nullptr;  // Where each expert lies in the host's memory.
  const Rooms* rooms = nullptr;
  Copy* copies = nullptr;
  ExpertAddress* table = nullptr;   // For the layer that runs.
  std::int32_t* own_ids = nullptr;  // Its ids without those that are left to the CPU.
  Mailbox* mailbox = nullptr;
  float* x = nullptr;
  float* y = nullptr;
  std::byte* base = nullptr;
  int experts = 0;
  float fading = 0;  // Halvings of an expert's use in each call.
};

}  // namespace moeq::caching

// The steps that take tokens to the slots of their experts, and the results back. The CPU and the
// GPU run the same code: a team does one row, and is a single thread or a warp. It has
//
//   lane, kLanes        this thread's number, and how many there are
//   largest(value)      over all lanes
//   sum(value)          likewise
//   sync()              makes each lane's writes visible to the others
//   count(counter)      adds one atomically, and returns the old value
#pragma once

#include <variant>

#include "core/any_processor.hpp"
#include "core/batch.hpp"
#include "layout/layout.hpp"
#include "routing/activate.hpp"
#include "routing/choose_experts.hpp"
#include "routing/message.hpp"

namespace moeq::exchange {

// A destination is a rank, and one of its slots. -1 is none.
constexpr int destination_of(int rank, int id) { return (rank * kMaxExperts) + id; }
constexpr int rank_of(int destination) { return destination < 0 ? -1 : destination / kMaxExperts; }
constexpr int id_on(int rank, int destination) {
  return rank_of(destination) == rank ? destination % kMaxExperts : -1;
}

// Gives each choice one copy of its expert, and counts it.
struct FindSlots {
  [[nodiscard]] constexpr int64_t rows() const { return batch.tokens; }

  template <class Team>
  MOEQ_ANY_PROCESSOR void operator()(int64_t token, const Team& team) const {
    const int64_t first = token * batch.top_k;
    // Tokens take the copies in turn. Their ids shift the turn, or else a batch of one token would
    // always go to the first copy. No float takes part, so ranks cannot round differently.
    std::uint32_t shift = 0;
    for (int64_t choice = first; choice < first + batch.top_k; ++choice) {
      shift = (shift + static_cast<std::uint32_t>(batch.expert_of(choice, experts))) * 0x9E3779B1U;
    }
    const std::uint32_t turn = (shift >> 16) + static_cast<std::uint32_t>(token) + first_turn;
    for (int64_t choice = first + team.lane; choice < first + batch.top_k; choice += Team::kLanes) {
      int destination = -1;
      if (const int expert = batch.expert_of(choice, experts); expert >= 0) {
        const std::int32_t* copies = slot_map + (int64_t{expert} * (1 + ranks));
        destination = copies[1 + (turn % static_cast<std::uint32_t>(copies[0]))];
        team.count(loads + expert);
      }
      output[choice] = only_rank < 0 ? destination : id_on(only_rank, destination);
    }
  }

  Batch batch;  // Its ids alone.
  int experts = 0;
  int ranks = 0;
  const std::int32_t* slot_map = nullptr;  // For each expert: its copies' number and destinations.
  int64_t* loads = nullptr;
  std::uint32_t first_turn = 0;
  int only_rank = -1;  // If there is one, the output is its slot ids instead of destinations.
  std::int32_t* output = nullptr;
};

// For an engine that places the experts by itself.
struct MapIds {
  [[nodiscard]] constexpr int64_t rows() const { return batch.tokens; }

  template <class Team>
  MOEQ_ANY_PROCESSOR void operator()(int64_t token, const Team& team) const {
    const int64_t first = token * batch.top_k;
    for (int64_t choice = first + team.lane; choice < first + batch.top_k; choice += Team::kLanes) {
      const int expert = batch.expert_of(choice, experts);
      output[choice] = expert < 0 ? -1 : places[expert];
    }
  }

  Batch batch;  // Its ids alone.
  int experts = 0;
  const std::int32_t* places = nullptr;
  std::int32_t* output = nullptr;
};

// A token is sent once to each rank that has any of its choices. The first such choice owns the
// message.
struct Routes {
  // Among the messages to all ranks, or -1 if this choice owns none.
  [[nodiscard]] constexpr int64_t message_of(int64_t choice) const {
    if (places[choice] < 0) return -1;
    return ends[rank_of(destinations[choice])] - 1 - places[choice];
  }

  int64_t tokens = 0;
  int top_k = 0;
  const std::int32_t* destinations = nullptr;
  std::int32_t* places = nullptr;  // Among the messages to one rank.
  const int64_t* ends = nullptr;   // Of each rank's messages.
};

// The order of the places is left to chance, since no row's result depends on where it lies.
struct ClaimMessages {
  [[nodiscard]] constexpr int64_t rows() const { return routes.tokens; }

  template <class Team>
  MOEQ_ANY_PROCESSOR void operator()(int64_t token, const Team& team) const {
    const int64_t first = token * routes.top_k;
    for (int64_t choice = first + team.lane; choice < first + routes.top_k;
         choice += Team::kLanes) {
      const int rank = rank_of(routes.destinations[choice]);
      bool owns = rank >= 0;
      for (int64_t earlier = first; earlier < choice; ++earlier) {
        owns = owns && rank_of(routes.destinations[earlier]) != rank;
      }
      routes.places[choice] = owns ? static_cast<std::int32_t>(team.count(counts + rank)) : -1;
    }
  }

  Routes routes;
  int64_t* counts = nullptr;  // Of each rank's messages. They start as zeros.
};

struct WriteMessages {
  [[nodiscard]] constexpr int64_t rows() const { return routes.tokens; }

  template <class Team>
  MOEQ_ANY_PROCESSOR void operator()(int64_t token, const Team& team) const {
    const int64_t first = token * routes.top_k;
    const std::byte* original = nullptr;
    for (int64_t choice = first; choice < first + routes.top_k; ++choice) {
      if (routes.message_of(choice) < 0) continue;
      std::byte* message = messages + (routes.message_of(choice) * format.bytes());
      if (original == nullptr) {
        write_values(token, message, team);
        original = message;
      } else {
        for (int64_t i = team.lane; i < format.bytes() / int64_t{sizeof(MessageWord)};
             i += Team::kLanes) {
          reinterpret_cast<MessageWord*>(message)[i] =
              reinterpret_cast<const MessageWord*>(original)[i];
        }
      }
      team.sync();
      for (int i = team.lane; i < routes.top_k; i += Team::kLanes) {
        reinterpret_cast<std::int32_t*>(message)[i] =
            id_on(rank_of(routes.destinations[choice]), routes.destinations[first + i]);
        store_float(message + format.weights_offset(), DType::Float32, i,
                    load_float(batch.weights, batch.weight_type, first + i));
      }
      team.sync();
    }
  }

  template <class Team>
  MOEQ_ANY_PROCESSOR void write_values(int64_t token, std::byte* message, const Team& team) const {
    const auto x = [&](int column) {
      return load_float(batch.x, format.dtype, (token * format.columns) + column);
    };
    for (int64_t i = format.used_bytes() + team.lane; i < format.bytes(); i += Team::kLanes) {
      message[i] = std::byte{0};
    }
    std::byte* values = message + format.values_offset();
    if (!format.is_quantized()) {
      for (int i = team.lane; i < format.columns; i += Team::kLanes) {
        store_float(values, format.dtype, i, x(i));
      }
      return;
    }
    auto* peak = reinterpret_cast<Peak*>(message + format.peaks_offset());
    for (int begin = 0; begin < format.columns; begin += format.group_size, ++peak) {
      const int end = std::min(begin + format.group_size, format.columns);
      int64_t largest = 0;  // The magnitude above the column.
      for (int i = begin + team.lane; i < end; i += Team::kLanes) {
        largest = std::max(largest, (int64_t{magnitude_bits(x(i))} << 32) + i);
      }
      const auto column = static_cast<std::int32_t>(team.largest(largest));
      if (team.lane == 0) *peak = {x(column), column};
      const float scale = format.scale_of(x(column));
      for (int i = begin + team.lane; i < end; i += Team::kLanes) {
        values[i] = std::byte{format.encode(x(i) / scale)};
      }
    }
  }

  Batch batch;  // Its x and weights.
  Routes routes;
  MessageFormat format;
  std::byte* messages = nullptr;
};

// From messages to the arguments of a layer.
struct ReadMessages {
  [[nodiscard]] constexpr int64_t rows() const { return count; }

  template <class Team>
  MOEQ_ANY_PROCESSOR void operator()(int64_t row, const Team& team) const {
    const std::byte* message = messages + (row * format.bytes());
    for (int i = team.lane; i < format.top_k; i += Team::kLanes) {
      ids[(row * format.top_k) + i] = reinterpret_cast<const std::int32_t*>(message)[i];
      weights[(row * format.top_k) + i] =
          load_float(message + format.weights_offset(), DType::Float32, i);
    }
    const auto put = [&](int column, float value) {
      store_float(x, format.dtype, (row * format.columns) + column, value);
    };
    const std::byte* values = message + format.values_offset();
    if (!format.is_quantized()) {
      for (int i = team.lane; i < format.columns; i += Team::kLanes) {
        put(i, load_float(values, format.dtype, i));
      }
      return;
    }
    const auto* peaks = reinterpret_cast<const Peak*>(message + format.peaks_offset());
    for (int begin = 0; begin < format.columns; begin += format.group_size) {
      const int end = std::min(begin + format.group_size, format.columns);
      const Peak peak = peaks[begin / format.group_size];
      const float scale = format.scale_of(peak.value);
      // The int8 code -128 stands for a little more than the peak.
      const auto limit = std::bit_cast<float>(magnitude_bits(peak.value));
      for (int i = begin + team.lane; i < end; i += Team::kLanes) {
        const float value = format.decode(static_cast<std::uint8_t>(values[i])) * scale;
        put(i, i == peak.column ? peak.value : clamp_float(value, -limit, limit));
      }
    }
  }

  int64_t count = 0;
  MessageFormat format;
  const std::byte* messages = nullptr;
  void* x = nullptr;
  std::int32_t* ids = nullptr;
  float* weights = nullptr;
};

// Adds the replies to a token's messages, in fp32 and in the order of its choices.
struct SumReplies {
  [[nodiscard]] constexpr int64_t rows() const { return routes.tokens; }

  template <class Team>
  MOEQ_ANY_PROCESSOR void operator()(int64_t token, const Team& team) const {
    constexpr int kAtOnce = 16;
    for (int begin = team.lane; begin < columns; begin += kAtOnce * Team::kLanes) {
      float sums[kAtOnce] = {};
      const auto each_column = [&](const auto& visit) {
        for (int i = 0; i < kAtOnce; ++i) {
          const int column = begin + (i * Team::kLanes);
          if (column < columns) visit(sums[i], column);
        }
      };
      for (int64_t choice = token * routes.top_k; choice < (token + 1) * routes.top_k; ++choice) {
        const int64_t reply = routes.message_of(choice);
        if (reply < 0) continue;
        each_column([&](float& sum, int column) {
          sum += load_float(replies, dtype, (reply * columns) + column);
        });
      }
      each_column(
          [&](float sum, int column) { store_float(y, dtype, (token * columns) + column, sum); });
    }
  }

  Routes routes;
  int columns = 0;
  DType dtype = DType::BFloat16;
  const void* replies = nullptr;
  void* y = nullptr;
};

using Step = std::variant<Activate, ChooseExperts, FindSlots, MapIds, ClaimMessages, WriteMessages,
                          ReadMessages, SumReplies>;

}  // namespace moeq::exchange

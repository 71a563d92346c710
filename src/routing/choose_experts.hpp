// A router's top k, as a step of routing/steps.hpp.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "core/any_processor.hpp"
#include "core/batch.hpp"
#include "layout/layout.hpp"
#include "routing/elements.hpp"

namespace moeq {

inline constexpr int kMaxExpertGroups = 64;

// An expert's score is the softmax or the sigmoid of its logit. Experts are chosen by their scores
// plus their biases, and weighted by their scores alone.
struct RoutingRule {
  bool is_sigmoid = false;
  // Only the experts of the best groups can be chosen. A group counts the sum of its best two.
  int groups = 1;
  int kept_groups = 1;
  bool normalizes =
      false;  // The weights are divided by their sum, or by `least_sum` if it is less.
  float least_sum = 0;
  float factor = 1;
  // Every token also gets so many ids after those of the experts, with this weight.
  int shared_experts = 0;
  float shared_weight = 1;
};

namespace exchange {

// Of equal experts, the first is chosen. One whose logit is NaN comes before all, so that it shows.
struct ChooseExperts {
  static constexpr int64_t kDropped = std::numeric_limits<int64_t>::min();
  static constexpr int kNan = 0x7FC00000;

  [[nodiscard]] constexpr int64_t rows() const { return tokens; }

  // A float's bits as an integer that is in the order of the values, and never the least there is.
  static constexpr int order_of(float value) {
    const int bits = value != value ? kNan : std::bit_cast<int>(value);
    return bits < 0 ? bits ^ INT32_MAX : bits;
  }
  static constexpr float value_at(int order) {
    return std::bit_cast<float>(order < 0 ? order ^ INT32_MAX : order);
  }

  // Keys are in the order of the values, and then against that of the indices: | order | ~index |
  static constexpr int64_t key_of(float value, int index) {
    return (int64_t{order_of(value)} << 32) | static_cast<std::uint32_t>(~index);
  }
  static constexpr int index_of(int64_t key) { return ~static_cast<int>(key); }
  static constexpr float value_of(int64_t key) { return value_at(static_cast<int>(key >> 32)); }

  static MOEQ_ANY_PROCESSOR float sigmoid(float logit) { return 1 / (1 + std::exp(-logit)); }

  // Each lane holds the keys of every kLanes-th expert.
  template <class Team>
  struct Keys {
    // NOLINTNEXTLINE(*-member-init): clearing them all would take longer than the rest.
    MOEQ_ANY_PROCESSOR explicit Keys(const Team& own) : team(own) {}

    template <class Work>
    MOEQ_ANY_PROCESSOR void for_each(int first, int end, const Work& work) {
      const int own = first + ((team.lane - first) & (Team::kLanes - 1));
      for (int expert = own; expert < end; expert += Team::kLanes)
        work(expert, keys[expert / Team::kLanes]);
    }

    MOEQ_ANY_PROCESSOR int64_t best_below(int64_t limit, int first, int end) {
      int64_t best = kDropped;
      for_each(first, end, [&](int /*expert*/, int64_t key) {
        if (key < limit) best = std::max(best, key);
      });
      return team.largest(best);
    }

    const Team& team;
    std::array<int64_t, kMaxExperts / Team::kLanes> keys;
  };

  template <class Team>
  MOEQ_ANY_PROCESSOR void drop_groups(Keys<Team>& keys) const {
    const int size = experts / rule.groups;
    std::array<int64_t, kMaxExpertGroups> of_group;  // NOLINT(*-member-init)
    for (int group = 0; group < rule.groups; ++group) {
      const int64_t best = keys.best_below(INT64_MAX, group * size, (group + 1) * size);
      const int64_t second = keys.best_below(best, group * size, (group + 1) * size);
      of_group[group] = key_of(value_of(best) + value_of(second), group);
    }
    keys.for_each(0, experts, [&](int expert, int64_t& key) {
      int better = 0;
      for (int group = 0; group < rule.groups; ++group)
        better += of_group[group] > of_group[expert / size] ? 1 : 0;
      if (better >= rule.kept_groups) key = kDropped;
    });
  }

  template <class Team>
  MOEQ_ANY_PROCESSOR void operator()(int64_t token, const Team& team) const {
    const int64_t first = token * (top_k + rule.shared_experts);
    if (is_padding != nullptr && is_padding[token]) return skip(first, team);
    const auto logit = [&](int expert) {
      return load_float(logits, logit_type, (token * experts) + expert);
    };
    Keys<Team> keys(team);
    keys.for_each(0, experts,
                  [&](int expert, int64_t& key) { key = key_of(logit(expert), expert); });
    float largest = 0;
    float total = 0;
    if (!rule.is_sigmoid) {
      largest = value_of(keys.best_below(INT64_MAX, 0, experts));
      keys.for_each(0, experts, [&](int /*expert*/, int64_t key) {
        total += std::exp(value_of(key) - largest);
      });
      total = team.sum(total);
    }
    const auto score = [&](float of_logit) {
      return rule.is_sigmoid ? sigmoid(of_logit) : std::exp(of_logit - largest) / total;
    };
    // Otherwise the logits are in the same order.
    if (biases != nullptr || rule.kept_groups < rule.groups) {
      keys.for_each(0, experts, [&](int expert, int64_t& key) {
        const float bias = biases == nullptr ? 0.0F : load_float(biases, bias_type, expert);
        key = key_of(score(value_of(key)) + bias, expert);
      });
    }
    if (rule.kept_groups < rule.groups) drop_groups(keys);

    int64_t last = INT64_MAX;
    int first_own = 0;  // Usually a lane's only one. From memory it would take a microsecond.
    for (int choice = 0; choice < top_k; ++choice) {
      last = keys.best_below(last, 0, experts);
      if (choice == team.lane) first_own = index_of(last);
      if (choice % Team::kLanes == team.lane) store_id(first + choice, index_of(last));
    }
    const float first_weight = score(logit(first_own));
    const auto weight = [&](int choice) {
      return choice == team.lane ? first_weight : score(logit(load_id(first + choice)));
    };
    float sum = 0;
    for (int choice = team.lane; choice < top_k; choice += Team::kLanes) sum += weight(choice);
    sum = rule.normalizes ? std::max(team.sum(sum), rule.least_sum) : 1;
    for (int choice = team.lane; choice < top_k; choice += Team::kLanes) {
      store_float(weights, weight_type, first + choice, weight(choice) / sum * rule.factor);
    }
    for (int shared = team.lane; shared < rule.shared_experts; shared += Team::kLanes) {
      const float gate = shared_logits == nullptr
                             ? 1
                             : sigmoid(load_float(shared_logits, shared_logit_type, token));
      store_id(first + top_k + shared, experts + shared);
      store_float(weights, weight_type, first + top_k + shared, gate * rule.shared_weight);
    }
  }

  template <class Team>
  MOEQ_ANY_PROCESSOR void skip(int64_t first, const Team& team) const {
    for (int choice = team.lane; choice < top_k + rule.shared_experts; choice += Team::kLanes) {
      store_id(first + choice, -1);
      store_float(weights, weight_type, first + choice, 0.0F);
    }
  }

  MOEQ_ANY_PROCESSOR void store_id(int64_t choice, int id) const {
    if (id_type == DType::Int64) {
      static_cast<int64_t*>(ids)[choice] = id;
    } else {
      static_cast<int*>(ids)[choice] = id;
    }
  }

  [[nodiscard]] MOEQ_ANY_PROCESSOR int load_id(int64_t choice) const {
    return Batch{.ids = ids, .id_type = id_type}.expert_of(choice, experts);
  }

  RoutingRule rule;
  int64_t tokens = 0;
  int experts = 0;
  int top_k = 0;
  const void* logits = nullptr;
  DType logit_type = DType::Float32;
  const void* biases = nullptr;  // Or none.
  DType bias_type = DType::Float32;
  const void* shared_logits = nullptr;  // Or none.
  DType shared_logit_type = DType::Float32;
  const std::uint8_t* is_padding = nullptr;  // Or none.
  void* ids = nullptr;
  DType id_type = DType::Int64;
  void* weights = nullptr;
  DType weight_type = DType::Float32;
};

}  // namespace exchange
}  // namespace moeq

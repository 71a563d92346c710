// The steps of an expert-parallel call, with their arguments checked. Sending is the caller's job.
#pragma once

#include <string>

#include "layout/layer_layout.hpp"
#include "routing/steps.hpp"

namespace moeq {

// The slots and counters of one layer, and the device and stream that they are used on.
struct SlotState {
  TensorView slot_map;  // int32 [experts, 1 + ranks]
  TensorView loads;     // int64 [experts]
  void* stream = nullptr;
};

// Its arguments are checked already.
void run_step(const exchange::Step& step, Device device, void* stream);

// Each id's entry of the int32 `expert_map`, and -1 for an id that has none.
void find_places(const TensorView& expert_map, const TensorView& topk_ids,
                 const TensorView& local_ids, void* stream);

// For a rank that sees all tokens: the ids of its own slots, and -1 for the other choices.
void find_own_slots(const SlotState& state, int rank, const TensorView& topk_ids,
                    const TensorView& slot_ids);

// One all-to-all call of one rank. The methods are called in their order, and the tensors must
// outlive it.
class Dispatch {
 public:
  Dispatch(const LayerLayout& layout, SlotState state, const TensorView& x,
           const TensorView& topk_ids, const TensorView& topk_weights);

  // Ranks understand each other if these are equal.
  [[nodiscard]] std::vector<int64_t> signature() const;
  static std::string describe(const std::vector<int64_t>& signature);
  [[nodiscard]] int64_t message_bytes() const { return format_.bytes(); }

  // `scratch` is int32 [2, tokens, top k]. Adds each rank's messages to `counts`, int64 [ranks].
  void route(int rank, const TensorView& scratch, const TensorView& counts);
  // `ends` are the running sums of the counts, and `messages` uint8 [their total, message bytes].
  void write(const TensorView& ends, const TensorView& messages);
  // For the messages that came.
  void read(const TensorView& messages, const TensorView& x, const TensorView& slot_ids,
            const TensorView& weights) const;
  // `replies` has a row for each message that was written.
  void sum(const TensorView& replies, const TensorView& y) const;

 private:
  [[nodiscard]] Device device() const { return state_.slot_map.device; }

  SlotState state_;
  Batch batch_;
  exchange::MessageFormat format_;
  exchange::Routes routes_;
  int64_t written_ = 0;
};

}  // namespace moeq

// The part of moeq._core that serves expert parallelism.
#include "bind_parallel.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "formats/packed/layer_text.hpp"
#include "moe/layer.hpp"
#include "moe/loading.hpp"
#include "moe/router.hpp"
#include "parallel/digest.hpp"
#include "parallel/exchange.hpp"
#include "parallel/placement.hpp"
#include "parallel/slots.hpp"
#include "tensors.hpp"

namespace moeq {
namespace {

namespace nb = nanobind;
using Tensor = nb::handle;

SlotState state_of(Tensor slot_map, Tensor loads) {
  SlotState state{borrow("slot_map", slot_map), borrow("loads", loads)};
  const Device device = state.slot_map.device;
  if (device.is_cuda()) state.stream = current_stream(slot_map, device);
  return state;
}

void bind_slots(nb::module_& module) {
  module.def(
      "plan_placement",
      [](const std::vector<std::vector<double>>& loads, int ranks, int slots_per_rank, int nodes,
         int groups, const std::vector<Slots>& current) {
        return place_experts(loads, {ranks, slots_per_rank, nodes, groups}, current);
      },
      WithoutGil());
  module.def("plan_moves", [](const Slots& current, const Slots& wanted, int ranks, int nodes) {
    std::vector<std::pair<int, int>> pairs;
    for (const Move& move : plan_moves(current, wanted, ranks, nodes)) {
      pairs.emplace_back(move.from, move.to);
    }
    return pairs;
  });
  module.def("make_slot_map", [](const LayerSource& source, const Slots& slots, int ranks) {
    return make_slot_map(source.layout(), slots, ranks);
  });
  module.def("layout_of_slots", [](const LayerSource& source, int slots, int ranks) {
    return serialize(source.layout().in_slots(slots, ranks));
  });
  module.def("layout_of_equal_slots", [](const LayerSource& source, int slots, int ranks) {
    return serialize(source.layout().in_equal_slots(slots, ranks));
  });
  module.def("assign_rooms", [](const LayerSource& source, const Slots& current,
                                const AddressPairs& addresses, const Slots& wanted) {
    Holding holding{current};
    for (const auto& [offset, kind] : addresses) holding.addresses.push_back({offset, kind});
    return pairs_of(assign_rooms(source.layout(), holding, wanted));
  });
}

void bind_digests(nb::module_& module) {
  module.def("fingerprint", &LayerSource::fingerprint, WithoutGil());
  module.def("add_digest", [](Tensor bytes, std::uint32_t seed, Tensor total) {
    const TensorView data = borrow("bytes", bytes);
    const TensorView target = borrow("total", total);
    void* stream = target.device.is_cuda() ? current_stream(total, target.device) : nullptr;
    const nb::gil_scoped_release release;
    add_digest(data, seed, target, stream);
  });
  module.def("assert_equal_digests", [](Tensor digests) {
    const TensorView view = borrow("digests", digests);
    assert_equal_digests(view, current_stream(digests, view.device));
  });
}

void bind_exchange(nb::module_& module) {
  module.def("find_own_slots",
             [](Tensor slot_map, Tensor loads, int rank, Tensor topk_ids, Tensor slot_ids) {
               find_own_slots(state_of(slot_map, loads), rank, borrow("topk_ids", topk_ids),
                              borrow("slot_ids", slot_ids));
             });
  module.attr("MAX_EXPERT_GROUPS") = kMaxExpertGroups;
  module.def("choose_experts",
             [](Tensor logits, std::optional<Tensor> biases, std::optional<Tensor> shared_logits,
                std::optional<Tensor> is_padding, Tensor topk_ids, Tensor topk_weights,
                bool is_sigmoid, int groups, int kept_groups, bool normalizes, float least_sum,
                float factor, int shared_experts, float shared_weight) {
               const auto given = [](const char* name, const std::optional<Tensor>& tensor) {
                 return tensor ? std::optional(borrow(name, *tensor)) : std::nullopt;
               };
               const TensorView view = borrow("logits", logits);
               choose_experts(
                   {is_sigmoid, groups, kept_groups, normalizes, least_sum, factor, shared_experts,
                    shared_weight},
                   {view, given("biases", biases), given("shared_logits", shared_logits),
                    given("is_padding", is_padding)},
                   borrow("topk_ids", topk_ids), borrow("topk_weights", topk_weights),
                   view.device.is_cuda() ? current_stream(logits, view.device) : nullptr);
             });
  module.def("can_compute_logits", [](Tensor x, Tensor weights) {
    return can_compute_logits(borrow("x", x), borrow("weights", weights));
  });
  module.def("compute_logits", [](Tensor x, Tensor weights, Tensor logits) {
    const TensorView view = borrow("x", x);
    compute_logits(view, borrow("weights", weights), borrow("logits", logits),
                   view.device.is_cuda() ? current_stream(x, view.device) : nullptr);
  });
  module.def("find_places", [](Tensor expert_map, Tensor topk_ids, Tensor local_ids) {
    const TensorView map = borrow("expert_map", expert_map);
    find_places(map, borrow("topk_ids", topk_ids), borrow("local_ids", local_ids),
                map.device.is_cuda() ? current_stream(expert_map, map.device) : nullptr);
  });
  nb::class_<Dispatch>(module, "Dispatch")
      .def("__init__",
           [](Dispatch* self, const Layer& layer, Tensor slot_map, Tensor loads, Tensor x,
              Tensor topk_ids, Tensor topk_weights) {
             new (self)
                 Dispatch(layer.layout(), state_of(slot_map, loads), borrow("x", x),
                          borrow("topk_ids", topk_ids), borrow("topk_weights", topk_weights));
           })
      .def_prop_ro("signature", &Dispatch::signature)
      .def_static("describe", &Dispatch::describe)
      .def_prop_ro("message_bytes", &Dispatch::message_bytes)
      .def("route",
           [](Dispatch& self, int rank, Tensor scratch, Tensor counts) {
             self.route(rank, borrow("scratch", scratch), borrow("counts", counts));
           })
      .def("write",
           [](Dispatch& self, Tensor ends, Tensor messages) {
             self.write(borrow("ends", ends), borrow("messages", messages));
           })
      .def("read",
           [](const Dispatch& self, Tensor messages, Tensor x, Tensor slot_ids, Tensor weights) {
             self.read(borrow("messages", messages), borrow("x", x), borrow("slot_ids", slot_ids),
                       borrow("weights", weights));
           })
      .def("sum", [](const Dispatch& self, Tensor replies, Tensor y) {
        self.sum(borrow("replies", replies), borrow("y", y));
      });
}

}  // namespace

AddressPairs pairs_of(const std::vector<ExpertAddress>& addresses) {
  AddressPairs pairs;
  for (const auto& [offset, kind] : addresses) pairs.emplace_back(offset, kind);
  return pairs;
}

void bind_parallel(nb::module_& module) {
  bind_slots(module);
  bind_digests(module);
  bind_exchange(module);
}

}  // namespace moeq

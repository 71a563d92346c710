// The part of moeq._core that serves models larger than the GPU.
#include "bind_cache.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "formats/packed/layer_text.hpp"
#include "moe/expert_cache.hpp"
#include "workspace.hpp"

namespace moeq {
namespace {

namespace nb = nanobind;

// A device is its GPU's index, or none for the CPU.
Device device_at(std::optional<int> index) { return index ? Device::cuda(*index) : Device::cpu(); }

void forward_cached(ExpertCache& cache, int layer, nb::handle x, nb::handle ids, nb::handle weights,
                    nb::handle y, nb::handle allocate) {
  CallArguments call{.x = borrow("x", x),
                     .topk_ids = borrow("topk_ids", ids),
                     .topk_weights = borrow("topk_weights", weights),
                     .y = borrow("y", y)};
  cache.lend_weights(layer, call);
  const Batch batch = cache.layer(layer).check(call);
  const nb::object workspace = attach_workspace(cache.layer(layer), batch, call, allocate);
  const nb::gil_scoped_release release;
  cache.run(layer, batch, call);
}

}  // namespace

void bind_cache(nb::module_& module) {
  nb::class_<HostExperts>(module, "HostExperts")
      .def_static(
          "pinned",
          [](const std::vector<std::string>& texts, std::optional<int> device) {
            std::vector<LayerLayout> layouts;
            std::ranges::transform(texts, std::back_inserter(layouts), parse_layer_layout);
            return HostExperts::pinned(std::move(layouts), device_at(device));
          },
          nb::arg(), nb::arg().none(), WithoutGil())
      .def_static(
          "in_files",
          [](std::vector<LayerSource> sources, std::optional<int> device) {
            return HostExperts::in_files(std::move(sources), device_at(device));
          },
          nb::arg(), nb::arg().none(), nb::keep_alive<0, 1>())
      .def_prop_ro("is_staged", &HostExperts::is_staged)
      .def("blocks", [](const HostExperts& self, int layer) {
        const std::span<std::byte> blocks = self.blocks(layer);
        return nb::ndarray<nb::pytorch, std::uint8_t>(blocks.data(), {blocks.size()},
                                                      nb::find(self));
      });

  nb::enum_<Misses>(module, "Misses")
      .value("FETCHED", Misses::Fetched)
      .value("SHARED", Misses::Shared)
      .value("ON_CPU", Misses::OnCpu);

  nb::class_<caching::Counts>(module, "CacheCounts")
      .def_ro("needed", &caching::Counts::needed)
      .def_prop_ro("missed", &caching::Counts::missed)
      .def_ro("left_to_cpu", &caching::Counts::left_to_cpu);

  nb::class_<ExpertCache>(module, "ExpertCache")
      .def(nb::init<std::shared_ptr<const HostExperts>, int64_t, Misses>())
      .def("counts", &ExpertCache::counts, WithoutGil())
      .def("forward", forward_cached);
}

}  // namespace moeq

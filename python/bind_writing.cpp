// Planning and writing checkpoints.
#include "bind_writing.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "convert/widths.hpp"
#include "convert/writer.hpp"
#include "core/error.hpp"
#include "formats/table.hpp"
#include "io/staged_folder.hpp"
#include "moe/inspection.hpp"
#include "moe/layer.hpp"
#include "moe/saving.hpp"
#include "tensors.hpp"

namespace moeq {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

using RoundExpert = decltype(Calibration::round_expert);

// The writer tells a refusal from an interruption, so one that Python raises must be its own kind.
RoundExpert with_refusals(const RoundExpert& round_expert) {
  return [round_expert](const auto&... arguments) {
    try {
      round_expert(arguments...);
    } catch (const nb::python_error& error) {
      const nb::gil_scoped_acquire gil;
      if (!error.matches(nb::module_::import_("moeq._core").attr("Error"))) throw;
      fail(nb::str(error.value()).c_str());
    }
  };
}

WriteRequest request_of(const Path& source, const std::optional<Quantization>& quantization,
                        const std::string& format, const std::optional<Calibration>& calibration) {
  return {
      .source = source, .quantization = quantization, .format = format, .calibration = calibration};
}

// `make_card` takes the plan as JSON, and the bytes of the source's card.
std::vector<std::string> write(const Path& source, const Path& target,
                               const std::optional<Quantization>& quantization,
                               const std::string& format, const Progress& progress,
                               const std::optional<Calibration>& calibration,
                               const decltype(WriteRequest::warn)& warn,
                               std::optional<int64_t> shard_bytes, nb::handle make_card) {
  WriteRequest request{source,   target,      quantization, format,
                       progress, calibration, warn,         shard_bytes};
  if (!make_card.is_none()) {
    request.make_card = [make_card](const WritePlan& plan, const std::string& card) {
      const std::string summary = json_text(inspect(plan));
      const nb::gil_scoped_acquire gil;
      return nb::cast<std::string>(make_card(summary, nb::bytes(card.data(), card.size())));
    };
  }
  const nb::gil_scoped_release release;
  return write_checkpoint(request);
}

// Each layer is (the name of its mark, its layout, its blocks).
void save(const Path& floats,
          const std::vector<std::tuple<std::string, const Layer*, nb::object>>& layers,
          const Path& target, std::optional<int64_t> shard_bytes) {
  HeldLayers held;
  for (const auto& [mark, layer, blocks] : layers) {
    held.emplace(mark, HeldLayer{layer->layout(), borrow("blocks", blocks)});
  }
  const nb::gil_scoped_release release;
  save_checkpoint(floats, held, target, shard_bytes);
}

}  // namespace

void bind_writing(nb::module_& module) {
  nb::class_<Calibration>(module, "Calibration")
      .def(
          "__init__",
          [](Calibration* self, const RoundExpert& round_expert, bool static_scales,
             const std::string& inputs) {
            new (self) Calibration{with_refusals(round_expert), static_scales, inputs};
          },
          "round_expert"_a, "static_scales"_a, "inputs"_a = "");

  nb::class_<WidthPlanner>(module, "WidthPlanner")
      .def(
          "__init__",
          [](WidthPlanner* self, const Path& source, const Quantization& quantization,
             const std::string& format, const std::optional<Calibration>& calibration,
             std::optional<double> bits, std::optional<int64_t> bytes, bool may_be_passed) {
            new (self) WidthPlanner(request_of(source, quantization, format, calibration),
                                    {bits, bytes, may_be_passed});
          },
          "source"_a, "quantization"_a, "format"_a, "calibration"_a.none(), "bits"_a.none(),
          "size"_a.none(), "may_be_passed"_a)
      .def_prop_ro("has_choice", &WidthPlanner::has_choice)
      .def("choose", &WidthPlanner::choose);

  module.def("best_for", [](const std::string& format) {
    const auto [scheme, bits] = best_for(format);
    return nb::make_tuple(scheme, bits);
  });
  module.def("check_destination", StagedFolder::require_usable);
  module.def("target_names", target_names);
  // `origin` is what a refusal calls the settings.
  module.def("check_settings", [](const Quantization& quantization, const std::string& origin) {
    in_context(origin, [&] { find_recipe_defaults(quantization, nullptr); });
  });
  module.def(
      "plan_checkpoint",
      [](const Path& source, const std::optional<Quantization>& quantization,
         const std::string& format, const std::optional<Calibration>& calibration) {
        return json_text(inspect(WritePlan(request_of(source, quantization, format, calibration))));
      },
      "source"_a, "quantization"_a.none(), "format"_a, "calibration"_a.none());
  module.def("write_checkpoint", write, "source"_a, "target"_a, "quantization"_a.none(), "format"_a,
             "progress"_a, "calibration"_a.none(), "warn"_a = nb::none(),
             "shard_bytes"_a = nb::none(), "make_card"_a = nb::none());
  module.def("save_checkpoint", save, "floats"_a, "layers"_a, "target"_a, "shard_bytes"_a.none());
}

}  // namespace moeq

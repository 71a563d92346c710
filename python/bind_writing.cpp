// Planning and writing checkpoints.
#include "bind_writing.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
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

WriteRequest request_of(const Path& source, const std::optional<Quantization>& quantization,
                        const std::string& format, const std::optional<Calibration>& calibration) {
  return {
      .source = source, .quantization = quantization, .format = format, .calibration = calibration};
}

// `make_card` takes the plan as JSON, and the bytes of the source's card.
void open_writer(CheckpointWriter* self, const Path& source, const Path& target,
                 const std::optional<Quantization>& quantization, const std::string& format,
                 const Progress& progress, const std::optional<Calibration>& calibration,
                 const decltype(WriteRequest::warn)& warn, std::optional<int64_t> shard_bytes,
                 nb::handle make_card) {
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
  new (self) CheckpointWriter(request);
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
      .def(nb::init<bool, std::string>(), "static_scales"_a, "inputs"_a = "");

  nb::class_<ExpertToRound>(module, "ExpertToRound")
      .def_ro("layer", &ExpertToRound::layer)
      .def_ro("index", &ExpertToRound::expert)
      .def_ro("is_quantized", &ExpertToRound::is_quantized)
      .def_ro("floats", &ExpertToRound::floats)
      .def_prop_ro("matrices", [](const ExpertToRound& self) {
        const auto& [gate, up, down] = self.matrices;
        return std::vector{gate.get(), up.get(), down.get()};
      });

  using Released = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<CheckpointWriter>(module, "CheckpointWriter")
      .def("__init__", open_writer, "source"_a, "target"_a, "quantization"_a.none(), "format"_a,
           "progress"_a.none() = nb::none(), "calibration"_a = nb::none(), "warn"_a = nb::none(),
           "shard_bytes"_a = nb::none(), "make_card"_a = nb::none())
      .def("next_expert", &CheckpointWriter::next_expert, Released(), nb::keep_alive<0, 1>())
      .def("finish", &CheckpointWriter::finish, Released())
      .def("close", &CheckpointWriter::close)
      .def_prop_ro("note_of_kept_work", &CheckpointWriter::note_of_kept_work);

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
  module.def("save_checkpoint", save, "floats"_a, "layers"_a, "target"_a, "shard_bytes"_a.none());
}

}  // namespace moeq

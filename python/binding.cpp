// moeq._core. Arrays cross as DLPack, so one build serves every version of PyTorch.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "bind_cache.hpp"
#include "bind_matrices.hpp"
#include "bind_parallel.hpp"
#include "bind_writing.hpp"
#include "convert/verification.hpp"
#include "core/error.hpp"
#include "cuda/families.hpp"
#include "formats/packed/layer_text.hpp"
#include "moe/inspection.hpp"
#include "moe/layer.hpp"
#include "moe/loading.hpp"
#include "workspace.hpp"

namespace moeq {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

std::optional<TensorView> borrow_if_any(const char* name, nb::handle tensor) {
  if (tensor.is_none()) return std::nullopt;
  return borrow(name, tensor);
}

// Here and not by reshaping in Python, where each view takes over a microsecond.
void merge_leading_axes(TensorView& tensor) {
  if (tensor.shape.empty()) return;
  const int64_t rows =
      std::accumulate(tensor.shape.begin(), tensor.shape.end() - 1, int64_t{1}, std::multiplies());
  tensor.shape = {rows, tensor.shape.back()};
}

void forward(const Layer& layer, nb::handle x, nb::handle ids, nb::handle weights, nb::handle y,
             nb::handle blocks, nb::handle addresses, nb::handle allocate, bool reference,
             int stage_limit, bool without_terms) {
  CallArguments call{.x = borrow("x", x),
                     .topk_ids = borrow_if_any("topk_ids", ids),
                     .topk_weights = borrow_if_any("topk_weights", weights),
                     .y = borrow("y", y),
                     .blocks = borrow("blocks", blocks),
                     .addresses = borrow_if_any("addresses", addresses),
                     .cpu_kernels = reference ? cpu::Kernels::Reference : cpu::best_kernels(),
                     .without_terms = without_terms,
                     .stage_limit = stage_limit};
  if (!call.topk_ids) {
    merge_leading_axes(call.x);
    merge_leading_axes(call.y);
  }
  const Batch batch = layer.check(call);
  const nb::object workspace = attach_workspace(layer, batch, call, allocate);
  const nb::gil_scoped_release release;
  layer.run(batch, call);
}

// For each matrix of the first block: (its offset, its rows of tiles without padding, one's bytes).
std::vector<std::tuple<int64_t, int64_t, int64_t>> whole_tile_rows(const Layer& layer) {
  std::vector<std::tuple<int64_t, int64_t, int64_t>> rows;
  for (const MatrixLayout& matrix : layer.layout().block(0).matrices) {
    rows.emplace_back(matrix.offset, matrix.rows / matrix.outputs_per_tile(),
                      matrix.column_tiles * matrix.tile_bytes);
  }
  return rows;
}

// (bytes, dtype, shape) of a float tensor.
nb::tuple read_tensor(const Model& model, const std::string& name) {
  const StoredTensor& tensor = model.folder().store.at(name);
  const DType dtype = Folder::dtype_of(tensor);
  nb::bytearray bytes;
  bytes.resize(tensor.bytes);
  {
    const nb::gil_scoped_release release;
    prefer_huge_pages(bytes.data(), tensor.bytes);
    tensor.read_whole({static_cast<std::byte*>(bytes.data()), bytes.size()});
  }
  return nb::make_tuple(bytes, dtype_name(dtype), tensor.shape);
}

void bind_layers(nb::module_& module) {
  nb::enum_<ActivationType>(module, "Activations")
      .value("UNQUANTIZED", ActivationType::Unquantized)
      .value("INT8", ActivationType::Int8)
      .value("FP8", ActivationType::Fp8);

  nb::class_<Layer>(module, "Layer")
      .def("__init__",
           [](Layer* self, const std::string& layout) {
             new (self) Layer(parse_layer_layout(layout));
           })
      .def_prop_ro("experts", [](const Layer& self) { return self.layout().experts(); })
      .def_prop_ro("inputs", [](const Layer& self) { return self.layout().inputs(); })
      .def_prop_ro("outputs", [](const Layer& self) { return self.layout().outputs(); })
      .def_prop_ro("bytes", [](const Layer& self) { return self.layout().bytes(); })
      .def_prop_ro("largest_block_bytes",
                   [](const Layer& self) { return self.layout().largest_block_bytes(); })
      .def_prop_ro("parameters", [](const Layer& self) { return self.layout().parameters(); })
      .def_prop_ro("schemes", [](const Layer& self) { return self.layout().schemes(); })
      .def("place_of",
           [](const Layer& self, int place, const Layer& other, int expert) {
             return std::pair(self.layout().offset_for(place, other.layout(), expert),
                              self.layout().block(place).bytes);
           })
      .def_prop_ro("addresses",
                   [](const Layer& self) { return pairs_of(self.layout().addresses()); })
      .def_prop_ro("whole_tile_rows", whole_tile_rows)
      .def_prop_ro("shared_experts",
                   [](const Layer& self) { return self.layout().shared_experts(); })
      .def_prop_ro("is_mixed", [](const Layer& self) { return self.layout().is_mixed(); })
      .def_prop_ro(
          "activations",
          [](const Layer& self) { return self.layout().kinds().front().last().scheme.activations; })
      .def("describe_plan",
           [](const Layer& self, int64_t tokens, int top_k, int device) {
             return self.schedule(tokens, top_k, device)->describe();
           })
      .def("workspace_bytes",
           [](const Layer& self, int64_t tokens, int64_t top_k, bool is_fp32, int device) {
             return self.workspace_bytes(tokens, top_k, is_fp32 ? DType::Float32 : DType::BFloat16,
                                         device);
           })
      .def("has_sort", [](const Layer& self, int64_t tokens, int top_k,
                          int device) { return self.schedule(tokens, top_k, device)->has_sort(); })
      .def("forward", forward, "x"_a, "topk_ids"_a.none(), "topk_weights"_a.none(), "y"_a,
           "blocks"_a, "addresses"_a.none(), "allocate"_a, "reference"_a, "stage_limit"_a,
           "without_terms"_a);

  nb::class_<LayerSource>(module, "LayerSource")
      .def_static(
          "quantizing",
          [](nb::handle gate_up, nb::handle down, const Quantization& quantization) {
            return LayerSource::quantizing(borrow("gate_up", gate_up), borrow("down", down),
                                           quantization);
          },
          nb::keep_alive<0, 1>(), nb::keep_alive<0, 2>())
      .def_static(
          "quantizing_linear",
          [](nb::handle weight, const std::string& scheme) {
            return LayerSource::quantizing_linear(borrow("weight", weight), scheme);
          },
          nb::keep_alive<0, 1>())
      .def_prop_ro("layout", [](const LayerSource& self) { return serialize(self.layout()); })
      .def("shard", &LayerSource::shard, nb::keep_alive<0, 1>())
      .def("with_shared", &LayerSource::with_shared, nb::keep_alive<0, 1>(), nb::keep_alive<0, 2>())
      .def("subset", &LayerSource::subset, nb::keep_alive<0, 1>())
      .def("read_experts",
           [](const LayerSource& self, const std::vector<int>& experts,
              const std::vector<int64_t>& offsets, nb::handle blocks) {
             const TensorView target = borrow("blocks", blocks);
             const nb::gil_scoped_release release;
             self.read_experts(experts, offsets, target);
           })
      .def("block_bytes",
           [](const LayerSource& self, int expert) {
             return self.layout().kinds()[self.layout().addresses().at(expert).kind].bytes;
           })
      .def("read_into", [](const LayerSource& self, nb::handle blocks) {
        const TensorView target = borrow("blocks", blocks);
        const nb::gil_scoped_release release;
        self.read_into(target);
      });
}

void bind_checkpoints(nb::module_& module) {
  nb::class_<Quantization>(module, "Quantization")
      .def(nb::init<>())
      .def_rw("config", &Quantization::config)
      .def_rw("scheme", &Quantization::scheme)
      .def_rw("dense", &Quantization::dense)
      .def_rw("group_size", &Quantization::group_size)
      .def_rw("hadamard_block", &Quantization::hadamard_block)
      .def_rw("exceptions", &Quantization::exceptions)
      .def_rw("ignore", &Quantization::ignore)
      .def_rw("rounding", &Quantization::rounding);

  nb::class_<Inventory>(module, "Inventory")
      .def_ro("linears", &Inventory::linears)
      .def_ro("tensors", &Inventory::tensors)
      .def_ro("unused", &Inventory::unused);

  nb::class_<ExpertSummary>(module, "ExpertSummary")
      .def_ro("weights", &ExpertSummary::weights)
      .def_ro("bytes", &ExpertSummary::bytes)
      .def_ro("scheme", &ExpertSummary::scheme);

  nb::class_<Model>(module, "Model")
      .def(nb::init<const Path&, const std::optional<Quantization>&>(), "path"_a,
           "quantization"_a.none())
      .def_prop_ro("config_path", [](const Model& self) { return self.folder().config_path; })
      .def("read_tensor", read_tensor)
      .def_prop_ro("config", [](const Model& self) { return json_text(self.folder().config); })
      .def_prop_ro("sparse_layers", [](const Model& self) { return self.shape().sparse_layers; })
      .def_prop_ro("num_experts", [](const Model& self) { return self.shape().experts; })
      .def("expert_name", [](const Model& self, int layer,
                             int expert) { return self.shape().expert_name(layer, expert); })
      .def("require_architecture",
           [](const Model& self, const std::string& purpose) {
             in_context(self.folder().config_path.string(),
                        [&] { self.shape().require_architecture(purpose); });
           })
      .def("has_plain_swiglu",
           [](const Model& self, int layer) { return self.shape().functions.at(layer).is_plain(); })
      .def("second_rounding", &Model::second_rounding, WithoutGil())
      .def("inventory", &Model::inventory, WithoutGil())
      .def(
          "inspect", [](const Model& self) { return json_text(inspect(self)); }, WithoutGil())
      .def("summarize_experts", summarize_experts, WithoutGil())
      .def("keep_as_stored", [](Model& self) { self.quantizer().reset(); })
      .def(
          "verify",
          [](const Model& self, const Model* source, const Progress& progress) {
            return json_text(verify(self, source, progress));
          },
          "source"_a.none(), "progress"_a, WithoutGil())
      .def("expert_block", &Model::expert, nb::keep_alive<0, 1>())
      .def("linear_block", &Model::linear, nb::keep_alive<0, 1>())
      .def("experts", &LayerSource::experts, nb::keep_alive<0, 1>())
      .def(
          "linear_parts",
          [](const Model& self, const std::vector<std::tuple<std::string, int64_t, int64_t>>& parts,
             int64_t first_column, int64_t columns) {
            std::vector<LinearRows> rows;
            rows.reserve(parts.size());
            for (const auto& [module, first, count] : parts)
              rows.push_back({module, {first, count}});
            return LayerSource::linear_parts(self, rows, {first_column, columns});
          },
          nb::keep_alive<0, 1>())
      .def(
          "linear_shard",
          [](const Model& self, const std::vector<std::string>& modules, int rank, int ranks,
             bool by_rows) {
            return LayerSource::linear_shard(self, modules, {rank, ranks},
                                             by_rows ? Split::Rows : Split::Columns);
          },
          nb::keep_alive<0, 1>())
      .def_prop_ro("is_float", &Model::has_only_new_codes)
      .def("can_fuse",
           [](const Model& self, const std::vector<std::string>& modules) {
             return std::ranges::all_of(modules, [&](const std::string& module) {
               return can_stack(self.linear(modules.front()).matrices.front(),
                                self.linear(module).matrices.front());
             });
           })
      .def("has_tensor", [](const Model& self,
                            const std::string& name) { return self.folder().store.contains(name); })
      .def("linear", &LayerSource::linear, nb::keep_alive<0, 1>());

  module.def("common_name", common_name);
  // For each model_type, whether its whole architecture is known.
  module.def("families", [] {
    nb::dict known;
    for (const Family& family : families())
      known[family.model_type] = family.architecture.has_value();
    return known;
  });
}

}  // namespace
}  // namespace moeq

NB_MODULE(_core, module) {  // NOLINT: the macro's own code
  // Objects that PyTorch's caches hold at exit are no leak.
  nanobind::set_leak_warnings(false);
  const nanobind::exception<moeq::Error> error(module, "Error", PyExc_ValueError);
  error.attr("__module__") = "moeq";
  const nanobind::exception<moeq::ValuesNeeded> values_needed(module, "ValuesNeeded");
  module.attr("HEADERS_ONLY_FILE") = moeq::kHeadersOnlyFile;
  moeq::bind_matrices(module);
  moeq::bind_checkpoints(module);
  moeq::bind_layers(module);
  moeq::bind_writing(module);
  moeq::bind_parallel(module);
  moeq::bind_cache(module);
  module.def("gpu_family", [](int device) { return moeq::cuda::family_for(device).name; });
  module.def("run_bare_products", [](bool is_int8, int device, std::uintptr_t stream) {
    const auto run = moeq::cuda::family_for(device).run_bare_products;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): PyTorch has a stream as a number.
    return run == nullptr ? 0 : run(is_int8, device, reinterpret_cast<void*>(stream));
  });
}

#include "convert/model.hpp"

#include <algorithm>

#include "convert/completeness.hpp"
#include "core/error.hpp"
#include "formats/table.hpp"
#include "quant/matrix_views.hpp"

namespace moeq {
namespace {

bool is_plain_float(const StoredTensor& tensor) {
  return leaf_of(tensor.name) == "weight" &&
         std::ranges::any_of(kFloatTypes, [&](DType dtype) { return tensor.is(dtype); });
}

}  // namespace

Model::Model(const Path& path, const std::optional<Quantization>& request,
             std::optional<Calibration> calibration, const OpenReader& own_reader)
    : folder_(open_folder(path)), calibration_(std::move(calibration)) {
  const bool declares_quantizing = find_recipe_defaults({}, folder_.get()).has_value();
  if (request || declares_quantizing) {
    quantizer_.emplace(request.value_or(Quantization{}), folder_.get());
  }
  reader_ = own_reader ? own_reader(*folder_)
                       : open_reader(*folder_, {request, calibration_.has_value()});
  quantizes_experts_ = reader_->has_float_experts()
                           ? quantizer_.has_value()
                           : request && !reader_->is_described_by_request();
  in_context(folder_->config_path.string(), [&] {
    if (!quantizer_ || !quantizes_experts_) return;
    if (calibration_) {
      quantizer_->prepare_for(*calibration_);
    } else {
      quantizer_->require_dynamic_scales();
    }
  });
  if (request && !(request->ignore.empty() && request->exceptions.empty()))
    require_useful_patterns();
}

// A slip in one would otherwise cost the whole run.
void Model::require_useful_patterns() const {
  const auto refuse_any = [&](const std::vector<std::string>& useless, const char* kind) {
    if (useless.empty()) return;
    fail(folder_->store.folder().string(), ": found no ", kind, " that ", excerpt(useless[0]),
         " matches, expected the full name of one or of its parent, such as ",
         shape().expert_name(shape().sparse_layers[0], 0),
         ", or re: and a pattern that matches a module's name from its start");
  };
  refuse_any(unmatched_patterns(), "module");
  if (quantizer_) refuse_any(quantizer_->unmatched_exceptions(names_of_experts()), "routed expert");
}

// Experts go by their own names even where the checkpoint fuses them, and Mixtral's by either.
std::vector<std::string> Model::names_of(int layer, int expert, Projection projection) const {
  const std::string prefix = shape().expert_name(layer, expert) + ".";
  if (projection == kGate && !shape().functions[layer].has_gate) projection = kUp;
  return {prefix + kPlainProjections[projection], prefix + shape().projections[projection]};
}

std::set<std::string> Model::names_of_experts() const {
  std::set<std::string> names;
  for (const int layer : shape().sparse_layers) {
    for (int expert = 0; expert < shape().experts; ++expert) {
      for (const Projection projection : kProjections) {
        for (const std::string& name : names_of(layer, expert, projection)) names.insert(name);
      }
    }
  }
  return names;
}

const Recipe* Model::recipe_for(int layer, int expert, Projection projection) const {
  return quantizer_ ? quantizer_->recipe_for(names_of(layer, expert, projection)) : nullptr;
}

const Recipe* Model::recipe_to_apply(const MatrixSource& stored, int layer, int expert,
                                     Projection projection) const {
  const Recipe* recipe = quantizes_experts_ ? recipe_for(layer, expert, projection) : nullptr;
  if (recipe == nullptr || !stored.scheme.is_quantized() || calibration_) return recipe;
  // One that has the scheme already would only lose by it.
  Scheme wanted = recipe->scheme_for(as_floats(stored), projection == kDown);
  if (wanted.weights != WeightType::Fp4 && !wanted.has_two_levels() &&
      !stored.scheme.has_two_levels())
    wanted.scale_type = stored.scheme.scale_type;
  wanted.narrow_scales = stored.scheme.narrow_scales;
  return wanted == stored.scheme ? nullptr : recipe;
}

std::optional<std::string> Model::second_rounding(int layer) const {
  if (reader_->has_float_experts() || !quantizes_experts_) return std::nullopt;
  for (int expert = 0; expert < shape().experts; ++expert) {
    const StoredBlock block = reader_->expert(layer, expert);
    for (const Projection projection : kProjections) {
      const MatrixSource& stored = block.matrices[projection];
      if (!stored.scheme.is_quantized() ||
          recipe_to_apply(stored, layer, expert, projection) == nullptr)
        continue;
      return printable(concat(folder_->store.folder().string(), " has experts in ",
                              stored.scheme.describe(), ", which are rounded a second time; ",
                              "a float source would lose less"));
    }
  }
  return std::nullopt;
}

StoredBlock Model::expert(int layer, int expert) const {
  in_context(folder_->config_path.string(), [&] { shape().require_sparse(layer); });
  StoredBlock block = reader_->expert(layer, expert);
  if (calibrated_) {
    if (calibrated_->layer != layer || calibrated_->expert != expert)
      fail(shape().expert_name(layer, expert), ": was opened out of its turn in calibration");
    block.matrices = calibrated_->matrices;
    block.forget_packing();
    return block;
  }
  if (!quantizer_) return block;
  std::array<const Recipe*, kProjections.size()> recipes{};
  for (const Projection projection : kProjections) {
    recipes[projection] = recipe_to_apply(block.matrices[projection], layer, expert, projection);
    if (recipes[projection] != nullptr) block.forget_packing();
  }
  block.matrices = quantize_expert(std::move(block.matrices), recipes);
  return block;
}

StoredBlock Model::linear(const std::string& module) const {
  StoredBlock block = reader_->linear(module);
  if (quantizer_ && quantizer_->dense && !block.matrices[0].scheme.is_quantized() &&
      is_dense_layer(module, shape()) && !quantizer_->ignores(module)) {
    block.matrices[0] = quantizer_->dense->apply(std::move(block.matrices[0]), false);
  }
  return block;
}

bool Model::has_only_new_codes() const { return reader_->format() == kFloatFormat; }

Inventory Model::inventory() const {
  const TensorStore& store = folder_->store;
  store.require_all_tensors();
  reader_->require_whole_model();

  const std::vector<std::string> own = reader_->own_tensors();
  std::set<std::string> taken(own.begin(), own.end());
  for (const int layer : shape().sparse_layers) {
    for (int index = 0; index < shape().experts; ++index) {
      const StoredBlock block = expert(layer, index);
      taken.insert(block.tensors.begin(), block.tensors.end());
    }
  }
  Inventory inventory;
  // A draft layer is never run, so only a writer has to understand it.
  const auto check = [&](const std::string& name, const std::function<void()>& work) {
    try {
      work();
    } catch (const Error& error) {
      if (!is_draft(name, shape())) throw;
      if (inventory.draft_refusal.empty()) inventory.draft_refusal = error.what();
    }
  };
  const std::vector<std::string> names = store.names_starting_with("");
  for (const std::string& name : names) {
    if (taken.contains(name) || !holds_matrix(store.at(name))) continue;
    const std::string module = parent_of(name);
    // Configs seldom tell of draft layers, so their tensors decide. Their experts are plain
    // matrices.
    const bool of_draft = is_draft(name, shape());
    const bool is_float = is_plain_float(store.at(name));
    // In a model that is not known here, whoever builds it checks that.
    const bool is_linear = shape().family->architecture
                               ? is_linear_module(module)
                               : !is_float || is_dense_layer(module, shape());
    if (of_draft ? is_float : !is_linear || module.find(".experts.") != std::string::npos) continue;
    check(name, [&] {
      const StoredBlock block = linear(module);
      if (!block.matrices[0].scheme.is_quantized()) return;
      (of_draft ? inventory.draft_linears : inventory.linears).push_back(module);
      taken.insert(block.tensors.begin(), block.tensors.end());
    });
  }
  for (const std::string& name : names) {
    if (taken.contains(name)) continue;
    check(name, [&] { refuse_stray_quantization(store.at(name), shape()); });
    inventory.tensors.push_back(name);
    if (is_draft(name, shape()) || is_cache_scale(name)) inventory.unused.push_back(name);
  }
  require_usual_modules(*folder_);
  return inventory;
}

std::set<std::string> Model::module_names() const {
  // A tied output head has no tensor, and Granite's router is known without its ".layer".
  std::set<std::string> modules = {"lm_head"};
  for (const std::string& name : folder_->store.names_starting_with("")) {
    const std::string module = parent_of(name);
    const bool is_fused =
        module.ends_with("put_linear") || module.find(".experts") != std::string::npos;
    if (quantizer_ && is_fused && !is_draft(name, shape())) continue;
    modules.insert(module);
    if (module.ends_with(".router.layer")) modules.insert(parent_of(module));
  }
  if (quantizer_) modules.merge(names_of_experts());
  return modules;
}

std::vector<std::string> Model::unmatched_patterns() const {
  return quantizer_ ? quantizer_->unmatched_patterns(module_names())
                    : reader_->unmatched_patterns(module_names());
}

}  // namespace moeq

#include "formats/compressed_tensors/reader.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "formats/common/fp4_matrix.hpp"
#include "formats/common/module_reader.hpp"
#include "formats/compressed_tensors/scheme.hpp"
#include "io/key_order.hpp"
#include "model/pattern.hpp"

namespace moeq {
namespace {

namespace ct = compressed_tensors;

// The classes that a linear layer is an instance of.
const std::set<std::string> kLinearClasses = {"Linear", "Module"};

struct Group {
  std::string name;
  Scheme scheme;
  std::string format;  // Its own, or else empty: the tensors tell.
};

// `targets` keeps the names that Mixtral's modules have in transformers' memory.
std::string name_in_memory(std::string name) {
  replace_first(name, ".block_sparse_moe.", ".mlp.");
  for (const Projection projection : kProjections) {
    replace_first(name, concat(".", kMixtralProjections[projection]),
                  concat(".", kPlainProjections[projection]));
  }
  return name;
}

// The library's MoEExpertPacker stacks the tensors of experts that were quantized one by one.
bool is_stack(const std::string& module) { return parent_of(module).ends_with(".experts"); }

// It leaves the patterns as they are, so they name the modules that a stack was made from.
std::string name_before_stacking(const std::string& stack, int64_t expert, bool is_second_half) {
  std::string leaf = leaf_of(stack);
  if (leaf == "gate_up_proj") leaf = kPlainProjections[is_second_half ? kUp : kGate];
  return concat(parent_of(stack), ".", expert, ".", leaf);
}

// Of a fused module, only this expert's share is read.
bool holds_only(const StoredTensor& tensor, std::byte value, const Module& module) {
  if (!tensor.has_values) return true;
  const int64_t slices = std::max<int64_t>(module.slices, 1);
  const int64_t first = tensor.bytes * module.slice / slices;
  const int64_t count = (tensor.bytes * (module.slice + 1) / slices) - first;
  return std::ranges::count(tensor.read_elements<std::byte>(first, count), value) == count;
}

void require_all_experts(const Json& config, const ModelShape& shape) {
  if (config.empty()) return;
  choice_at(config, "method", {"prune"});
  const Json& counts = member(config, "num_experts");
  for (const std::size_t layer : shape.sparse_layers) {
    const Json count = counts.is_array() && layer < counts.size() ? counts[layer] : Json();
    if (count != shape.experts) {
      fail("num_experts: found ", excerpt(count), " for layer ", layer, ", expected the model's ",
           shape.experts, ": moeq runs no layer that has lost experts");
    }
  }
}

void refuse_run_time_transforms(const Json& config) {
  for (const auto& group : member(config, "config_groups").items()) {
    for (const Json& entry : member(group.value(), "apply")) {
      const std::string location = string_at(entry, "location");
      if (location != "weight_input" && location != "weight_output") {
        fail("found the run-time transform ", excerpt(group.key()), " at ", excerpt(location),
             ", which moeq does not apply; expected only transforms that are folded into the "
             "weights");
      }
    }
  }
}

// The library ignores keys that it does not know, so only these can change the result. Scales for
// a KV cache cannot, where the cache holds floats.
void refuse_what_is_not_applied(const Json& settings, const ModelShape& shape) {
  in_context("transform_config",
             [&] { refuse_run_time_transforms(member(settings, "transform_config")); });
  in_context("sparsity_config",
             [&] { choice_at(member(settings, "sparsity_config"), "format", {"dense"}, "dense"); });
  in_context("moe_sparsity_config",
             [&] { require_all_experts(member(settings, "moe_sparsity_config"), shape); });
}

// A script that casts a model back to floats may leave its config as it was.
bool has_quantized_tensors(const TensorStore& store) {
  return std::ranges::any_of(store.names_starting_with(""), [](const std::string& name) {
    return leaf_of(name).starts_with("weight_");
  });
}

// Some files wrap the settings once more, which transformers undoes.
const Json& unwrapped(const Json& settings) {
  const Json& inner = member(settings, "quantization_config");
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): the folder owns them.
  return inner.is_object() ? inner : settings;
}

class CompressedTensorsReader final : public ModuleReader {
 public:
  CompressedTensorsReader(const Folder& folder, const Json& settings)
      : ModuleReader(folder),
        settings_(unwrapped(settings)),
        is_quantized_(has_quantized_tensors(folder.store)),
        ignore_(strings_at(settings_, "ignore")) {
    refuse_what_is_not_applied(settings, folder.shape);
    refuse_what_is_not_applied(settings_, folder.shape);
    if (member(settings_, "config_groups").is_null()) return;
    const Json& groups = object_at(settings_, "config_groups");
    std::vector<std::string> targets;
    // Of two groups with one target, the later in the file has it.
    for (const std::string& name : keys_as_written(folder.config_text, folder.config, groups)) {
      in_context("config_groups: " + name, [&] {
        Json json = groups[name];
        if (json.is_array()) {
          json = ct::preset_group(name);
          json["targets"] = groups[name];
        }
        groups_.push_back(parse_group(name, json));
        if (ct::has_fp4_inputs(json)) notes_ = {kFp4ActivationsNote};
        std::ranges::move(strings_at(json, "targets"), std::back_inserter(targets));
        group_of_target_.resize(targets.size(), groups_.size() - 1);
      });
    }
    targets_ = PatternSet(targets);
  }

  [[nodiscard]] std::string format() const override {
    return is_quantized_ ? "compressed-tensors" : kFloatFormat;
  }
  [[nodiscard]] std::vector<std::string> notes() const override { return notes_; }
  [[nodiscard]] bool has_float_experts() const override { return !is_quantized_; }

  [[nodiscard]] std::vector<std::string> unmatched_patterns(
      const std::set<std::string>& modules) const override {
    std::set<std::string> names = modules;
    for (const std::string& module : modules) {
      if (!is_stack(module) || !is_linear_module(module)) continue;
      names.insert(parent_of(module));
      for (int expert = 0; expert < folder().shape.experts; ++expert) {
        for (const bool half : {false, true})
          names.insert(name_before_stacking(module, expert, half));
      }
    }
    for (const std::string& name : std::set(names)) names.insert(name_in_memory(name));
    std::vector<std::string> result;
    in_context(folder().config_path.string(), [&] {
      result = targets_.unmatched(names);
      std::ranges::move(ignore_.unmatched(names), std::back_inserter(result));
    });
    std::erase_if(result, [](const std::string& text) { return kLinearClasses.contains(text); });
    return result;
  }

 private:
  [[nodiscard]] Group parse_group(const std::string& name, const Json& json) const {
    if (!json.is_object())
      fail("found ", excerpt(json), ", expected a scheme or a list of targets");
    const Scheme scheme = ct::parse_group(json);
    if (!scheme.is_quantized()) return {name, scheme, ""};
    // The library takes no layout from the model's format, but older ones named others there.
    choice_at(
        member(json, "format").is_null() ? settings_ : json, "format",
        {ct::kPacked, "int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized",
         "mxfp4-pack-quantized", "nvfp4-pack-quantized", ct::kMixed, "dense", "fakequant"},
        ct::kMixed);
    const std::string format = string_at(json, "format", "");
    return {name, scheme, format == ct::kMixed ? "" : format};
  }

  // The library's precedence: ignore, then a full name, then the pattern that sorts first, then the
  // class.
  [[nodiscard]] const Group* resolve(const Module& module) const {
    const auto ignores = [&](const std::string& name) { return ignore_.has_name(name); };
    if (ignore_.find(module.name) != nullptr || std::ranges::any_of(kLinearClasses, ignores)) {
      return nullptr;
    }
    std::vector<std::string> names = {module.name};
    if (is_stack(module.name) && !targets_.has_name(module.name)) {
      names.insert(names.begin(), unstacked(module));
    }
    for (const std::string& name : names) {
      auto target = targets_.place_of_match(name);
      const std::string alias = name_in_memory(name);
      if (!target && alias != name) target = targets_.place_of_match(alias);
      if (target) return &groups_[group_of_target_[*target]];
    }
    for (const std::string& name : kLinearClasses) {
      const auto target = targets_.has_name(name) ? targets_.place_of_match(name) : std::nullopt;
      if (target) return &groups_[group_of_target_[*target]];
    }
    return nullptr;
  }

  static std::string unstacked(const Module& module) {
    return name_before_stacking(module.name, module.slice, module.first_row > 0);
  }

  // Whether floats are right although a group has the module. Tools skip a draft layer without a
  // word, and the packer ignores all the experts in the name of some.
  [[nodiscard]] bool may_be_float(const Module& module) const {
    if (!is_quantized_ || is_draft(module.name, folder().shape)) return true;
    if (ignore_.find(name_in_memory(module.name)) != nullptr) return true;
    return is_stack(module.name) &&
           (ignore_.has_name(parent_of(module.name)) || ignore_.find(unstacked(module)) != nullptr);
  }

  // How float weights beside scales become codes. A model that was not compressed is saved so.
  [[nodiscard]] Packing packing_of_floats() const {
    const std::size_t status = choice_at(
        settings_, "quantization_status",
        {"compressed", "decompressed", "initialized", "calibration", "frozen"}, "initialized");
    return status < 2 ? Packing::Dequantized : Packing::Unrounded;
  }

  [[nodiscard]] StoredMatrix open(const Module& module) const override {
    const std::string config = folder().config_path.string();
    const Group* group = in_context(config, [&] { return resolve(module); });
    const bool declared = group != nullptr && group->scheme.is_quantized();
    const bool has_packed = store().contains(module.tensor("weight_packed"));
    const bool lacks_packed = declared && !store().contains(module.weight(store())) &&
                              (group->format.empty() ? member(settings_, "format") == ct::kPacked
                                                     : group->format == ct::kPacked);
    const StoredTensor& weight = store().at(
        has_packed || lacks_packed ? module.tensor("weight_packed") : module.weight(store()));
    const bool is_float =
        std::ranges::any_of(kFloatTypes, [&](DType dtype) { return weight.is(dtype); });
    if (!declared) {
      if (is_float) return open_unquantized(store(), module);
      fail(weight.where(), ": found quantized ", weight.type,
           " weights, expected float ones: config.json ignores this module or gives it no scheme");
    }
    if (is_float && !store().contains(module.tensor("weight_scale"))) {
      if (in_context(config, [&] { return may_be_float(module); })) {
        return open_unquantized(store(), module);
      }
      fail(weight.where(), ": found ", weight.type, " weights without scales, expected ",
           group->scheme.describe(), " as ", group->name, " declares");
    }
    if (group->scheme.weights == WeightType::Fp4) {
      const bool is_nv = group->scheme.has_tensor_scale();
      return open_fp4(store(), module,
                      {.codes = module.tensor("weight_packed"),
                       .scales = module.tensor("weight_scale"),
                       .tensor_scale = is_nv ? module.tensor("weight_global_scale") : "",
                       .divides = true,
                       .input_scale = module.tensor("input_global_scale")});
    }
    if (is_float && !has_packed) {
      return open_as(group->scheme, module, weight,
                     in_context(config, [&] { return packing_of_floats(); }));
    }
    if (!group->format.empty() && has_packed != (group->format == ct::kPacked)) {
      fail(weight.where(), ": found ", has_packed ? "packed" : "unpacked", " weights, expected ",
           group->format, " as ", group->name, " declares");
    }
    if (has_packed && group->scheme.weights == WeightType::Fp8) {
      fail(weight.where(), ": found packed integers, expected FP8 as ", group->name, " declares");
    }
    return open_as(group->scheme, module, weight,
                   has_packed ? Packing::Int32Offset : Packing::None);
  }

  [[nodiscard]] StoredMatrix open_as(const Scheme& scheme, Module module,
                                     const StoredTensor& weight, Packing packing) const {
    module.may_be_joined = is_stack(module.name) && module.slice_rows == 2 * module.rows;
    const std::string shape = module.tensor("weight_shape");
    const bool has_shape = packing == Packing::Int32Offset || store().contains(shape);
    StoredMatrix matrix = open_quantized(store(), module,
                                         {.scheme = scheme,
                                          .packing = packing,
                                          .codes = weight.name,
                                          .scales = module.tensor("weight_scale"),
                                          .zero_points = module.tensor("weight_zero_point"),
                                          .groups = module.tensor("weight_g_idx"),
                                          .input_scale = module.tensor("input_scale"),
                                          .shape = has_shape ? shape : ""});
    // Old files and uncompressed ones keep tensors that say nothing: zeros, and groups of -1.
    for (const auto& [suffix, idle] : {std::pair{"weight_zero_point", std::byte{0}},
                                       {"input_zero_point", std::byte{0}},
                                       {"weight_g_idx", std::byte{0xFF}}}) {
      const std::string name = module.tensor(suffix);
      if (store().contains(name) && std::ranges::count(matrix.tensors, name) == 0 &&
          holds_only(store().at(name), idle, module)) {
        matrix.tensors.push_back(name);
      }
    }
    return matrix;
  }

  const Json& settings_;
  bool is_quantized_;
  std::vector<std::string> notes_;
  PatternSet ignore_;
  PatternSet targets_;
  std::vector<Group> groups_;
  std::vector<std::size_t> group_of_target_;
};

}  // namespace

std::unique_ptr<Reader> open_compressed_tensors(const Folder& folder, const Json& settings) {
  return std::make_unique<CompressedTensorsReader>(folder, settings);
}

}  // namespace moeq

#include "model/shape.hpp"

#include <algorithm>
#include <charconv>
#include <set>

#include "core/error.hpp"
#include "layout/layout.hpp"

namespace moeq {
namespace {

constexpr int kMaxExpertsOfAllLayers = 131072;

// For the families whose tensors tell. The first of each that fits counts.
const std::vector<std::string> kExpertsKeys = {"n_routed_experts", "num_local_experts",
                                               "moe_num_experts", "num_experts"};
const std::vector<std::string> kSizeKeys = {"moe_intermediate_size", "expert_ffn_hidden_size",
                                            "intermediate_size"};
constexpr std::array kLayersPrefixes = {"model.layers.",
                                        "model.language_model.layers.",
                                        "language_model.model.layers.",
                                        "language_model.model.blocks.",
                                        "language_model.layers.",
                                        "backbone.layers.",
                                        "layers."};
constexpr std::array kMoeSuffixes = {
    ".mlp", ".block_sparse_moe", ".feed_forward", ".ffn", ".moe", ".mixer", ""};

const Json& text_config(const Json& config, const Family& family) {
  const Json& nested = member(config, "text_config");
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): its one caller holds the config.
  return !family.architecture && nested.is_object() ? nested : config;
}

std::string first_key(const Json& config, const std::vector<std::string>& keys) {
  const auto present = std::ranges::find_if(keys, [&](const std::string& key) {
    return !member(config, key).is_null() && !member(config, key).is_array();
  });
  return present == keys.end() ? keys[0] : *present;
}

int layer_count(const Json& config, const Family& family) {
  const std::string key = first_key(config, {"num_hidden_layers", "num_layers"});
  for (const char* list : {"layers_block_type", "layer_types"}) {
    const Json& types = member(config, list);
    if (family.lists_layers && types.is_array()) {
      return static_cast<int>(integer_at({{list, types.size()}}, list, 1, kMaxLayers));
    }
  }
  return static_cast<int>(integer_at(config, key, 1, kMaxLayers));
}

int expert_count(const Json& config, const Family& family) {
  if (!family.architecture) {
    return static_cast<int>(integer_at(config, first_key(config, kExpertsKeys), 1, kMaxExperts));
  }
  const std::string key = first_key(config, family.architecture->experts_keys);
  const int64_t count = integer_at(config, key, 1, kMaxExperts);
  for (const std::string& other : family.architecture->experts_keys) {
    if (integer_at(config, other, 1, kMaxExperts, count) != count) {
      fail(other, ": found ", excerpt(member(config, other)), ", expected ", count, " as in ", key);
    }
  }
  return static_cast<int>(count);
}

// `moe` is a layer's module, and its dot.
bool holds_experts(const std::string& tensor, const std::string& moe) {
  if (!tensor.starts_with(moe)) return false;
  const std::string_view rest = std::string_view(tensor).substr(moe.size());
  return rest.starts_with("experts.") || rest.starts_with("input_linear.") ||
         (moe.ends_with(".moe.") && rest.starts_with("gate_proj."));
}

}  // namespace

ModelShape::ModelShape(const Json& config) : family(&family_of(config)) {
  const Json& text = text_config(config, *family);
  const std::optional<Architecture>& known = family->architecture;
  layers = layer_count(text, *family);
  experts = expert_count(text, *family);
  hidden = integer_at(text,
                      member(text, "moe_latent_size").is_null() ? "hidden_size" : "moe_latent_size",
                      1, kMaxColumns);
  intermediate =
      integer_at(text, known ? known->size_key : first_key(text, kSizeKeys), 1, kMaxColumns);
  for (int layer = 0; layer < layers; ++layer) {
    functions.push_back(family->function(text, layer));
    if (known && known->is_sparse(text, layer, layers)) sparse_layers.push_back(layer);
  }
  if (!known) return;
  moe_suffix = concat(".", known->moe);
  projections = known->projections;
  require_within_limits();
}

void ModelShape::locate_experts(const std::vector<std::string>& tensors) {
  if (family->architecture) return;
  for (const char* prefix : kLayersPrefixes) {
    layers_prefix = prefix;
    for (const char* suffix : kMoeSuffixes) {
      moe_suffix = suffix;
      std::set<int> found;
      for (const std::string& name : tensors) {
        const int layer = layer_of(name);
        if (layer < 0 || layer >= layers || found.contains(layer)) continue;
        if (holds_experts(name, moe_name(layer) + ".")) found.insert(layer);
      }
      if (found.empty()) continue;
      sparse_layers.assign(found.begin(), found.end());
      const std::string first = expert_name(sparse_layers[0], 0) + ".w1.";
      if (std::ranges::any_of(tensors, [&](auto& name) { return name.starts_with(first); })) {
        projections = kMixtralProjections;
      }
      require_within_limits();
      return;
    }
  }
  fail("found no tensor of an expert, expected names such as model.layers.0.mlp.experts.0");
}

void ModelShape::require_within_limits() const {
  if (sparse_layers.empty()) fail("found only dense layers, expected at least one with experts");
  if (std::ssize(sparse_layers) * experts > kMaxExpertsOfAllLayers) {
    fail("found ", sparse_layers.size(), " layers of ", experts, " experts, expected at most ",
         kMaxExpertsOfAllLayers, " experts in all");
  }
}

void ModelShape::require_architecture(const std::string& purpose) const {
  if (family->architecture) return;
  std::string names;
  for (const Family& other : families()) {
    if (other.architecture) names += concat(names.empty() ? "" : ", ", other.model_type);
  }
  fail("model_type: found ", family->model_type, ", expected one of ", names, " for ", purpose);
}

bool ModelShape::is_sparse(int layer) const {
  return std::ranges::binary_search(sparse_layers, layer);
}

int64_t ModelShape::expert_weights() const {
  const int matrices = functions.at(sparse_layers.at(0)).has_gate ? 3 : 2;
  return std::ssize(sparse_layers) * experts * matrices * hidden * intermediate;
}

void ModelShape::require_sparse(int layer) const {
  if (!is_sparse(layer)) {
    fail("found no experts in layer ", layer, ", expected one of the layers ",
         excerpt(sparse_layers));
  }
}

std::string ModelShape::moe_name(int layer) const { return layer_name(layer) + moe_suffix; }

std::string ModelShape::expert_name(int layer, int expert) const {
  return concat(moe_name(layer), ".experts.", expert);
}

std::string ModelShape::layer_name(int layer) const { return concat(layers_prefix, layer); }

int ModelShape::layer_of(const std::string& name) const {
  int layer = -1;
  if (name.starts_with(layers_prefix)) {
    std::from_chars(name.data() + layers_prefix.size(), name.data() + name.size(), layer);
  }
  return layer;
}

void replace_first(std::string& name, std::string_view from, std::string_view to) {
  if (const auto at = name.find(from); at != std::string::npos) name.replace(at, from.size(), to);
}

std::string common_name(std::string name) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kSpellings = {
      {{".block_sparse_moe.", ".mlp."},
       {".router.layer.", ".router."},
       {".gate.moe_statics.", ".moe_statics."}}};
  for (const auto& [other, common] : kSpellings) replace_first(name, other, common);
  return name;
}

bool is_draft(const std::string& name, const ModelShape& shape) {
  if (!shape.family->architecture) return is_named_as_draft(name, shape);
  if (const int layer = shape.layer_of(name); layer >= 0) return layer >= shape.layers;
  return std::ranges::none_of(std::array{"lm_head.", "model.embed_tokens.", "model.norm."},
                              [&](const char* module) { return (name + ".").starts_with(module); });
}

bool is_named_as_draft(const std::string& name, const ModelShape& shape) {
  return shape.layer_of(name) >= shape.layers ||
         std::ranges::any_of(std::array{"mtp", "nextn", "draft"}, [&](const char* word) {
           return name.starts_with(word) || name.starts_with(concat("model.", word)) ||
                  name.starts_with(concat("ernie.", word));
         });
}

bool declares_draft_layers(const Json& config) {
  return std::ranges::any_of(
      std::array{"num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"},
      [&](const char* key) { return member(config, key).is_number() && member(config, key) > 0; });
}

bool is_cache_scale(const std::string& name) {
  static const std::set<std::string> kLeaves = {"k_scale",      "v_scale",      "q_scale",
                                                "k_zero_point", "v_zero_point", "q_zero_point",
                                                "kv_scale",     "prob_scale"};
  return name.find(".self_attn.") != std::string::npos && kLeaves.contains(leaf_of(name));
}

bool is_linear_module(const std::string& module) {
  const std::string leaf = leaf_of(module);
  return leaf == "lm_head" || leaf.find("_proj") != std::string::npos ||
         std::ranges::find(kMixtralProjections, leaf) != kMixtralProjections.end();
}

bool is_dense_layer(const std::string& module, const ModelShape& shape) {
  static const std::set<std::string> kUsual = {
      "q_proj",    "k_proj",  "v_proj",   "o_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa",
      "gate_proj", "up_proj", "down_proj"};
  const int layer = shape.layer_of(module);
  return layer >= 0 && layer < shape.layers &&
         (shape.family->architecture ? is_linear_module(module) : kUsual.contains(leaf_of(module)));
}

}  // namespace moeq

#include "model/family.hpp"

#include <algorithm>
#include <charconv>
#include <set>

#include "core/error.hpp"
#include "layout/layout.hpp"

namespace moeq {
namespace {

constexpr int kMaxLayers = 4096;
constexpr int kMaxExpertsOfAllLayers = 131072;
constexpr std::string_view kLayersPrefix = "model.layers.";

// The fallbacks below are those of transformers' configuration classes.

bool every_layer(const Json& /*config*/, int /*layer*/, int /*layers*/) { return true; }

bool qwen_layers(const Json& config, int layer, int /*layers*/) {
  const auto dense = integers_at(config, "mlp_only_layers", 0, kMaxLayers);
  return std::ranges::find(dense, layer) == dense.end() &&
         (layer + 1) % integer_at(config, "decoder_sparse_step", 1, kMaxLayers, 1) == 0;
}

template <int kFallback>
bool after_dense_layers(const Json& config, int layer, int /*layers*/) {
  return layer >= integer_at(config, "first_k_dense_replace", 0, kMaxLayers, kFallback);
}

bool ernie_layers(const Json& config, int layer, int layers) {
  const int64_t last = integer_at(config, "moe_layer_end_index", -1, kMaxLayers, -1);
  return layer >= integer_at(config, "moe_layer_start_index", 0, kMaxLayers, 1) &&
         layer <= (last < 0 ? layers : last) &&
         (layer + 1) % integer_at(config, "moe_layer_interval", 1, kMaxLayers, 1) == 0;
}

const std::vector<Family>& families() {
  // clang-format off
  static const std::vector<Family> table = {
      {"qwen3_moe", "mlp", "gate", kPlainProjections, {"num_experts", "num_local_experts"},
       "moe_intermediate_size", qwen_layers},
      {"ernie4_5_moe", "mlp", "gate", kPlainProjections, {"moe_num_experts", "num_experts"},
       "moe_intermediate_size", ernie_layers},
      {"deepseek_v3", "mlp", "gate", kPlainProjections, {"n_routed_experts", "num_local_experts"},
       "moe_intermediate_size", after_dense_layers<3>},
      {"glm4_moe", "mlp", "gate", kPlainProjections, {"n_routed_experts", "num_local_experts"},
       "moe_intermediate_size", after_dense_layers<1>},
      {"olmoe", "mlp", "gate", kPlainProjections, {"num_experts", "num_local_experts"},
       "intermediate_size", every_layer},
      {"mixtral", "block_sparse_moe", "gate", kMixtralProjections,
       {"num_local_experts", "num_experts"}, "intermediate_size", every_layer},
      {"granitemoe", "block_sparse_moe", "router", kPlainProjections, {"num_local_experts"},
       "intermediate_size", every_layer},
  };
  // clang-format on
  return table;
}

const Family& family_of(const Json& config) {
  std::vector<std::string> names;
  for (const Family& family : families()) names.emplace_back(family.model_type);
  return families()[choice_at(config, "model_type", names)];
}

int expert_count(const Json& config, const Family& family) {
  const auto present = std::ranges::find_if(
      family.experts_keys, [&](const std::string& key) { return !member(config, key).is_null(); });
  const std::string& key = present == family.experts_keys.end() ? family.experts_keys[0] : *present;
  const int64_t count = integer_at(config, key, 1, kMaxExperts);
  for (const std::string& other : family.experts_keys) {
    if (integer_at(config, other, 1, kMaxExperts, count) != count) {
      fail(other, ": found ", excerpt(member(config, other)), ", expected ", count, " as in ", key);
    }
  }
  return static_cast<int>(count);
}

void require_plain_swiglu(const Json& config) {
  choice_at(config, "hidden_act", {"silu", "swish"}, "silu");
  for (const char* key : {"swiglu_limit", "swiglu_alpha", "swiglu_clamp"}) {
    if (!member(config, key).is_null()) {
      fail(key, ": found ", excerpt(member(config, key)),
           ", expected none: the experts compute plain SwiGLU");
    }
  }
}

}  // namespace

ModelShape::ModelShape(const Json& config)
    : family(&family_of(config)),
      layers(static_cast<int>(integer_at(config, "num_hidden_layers", 1, kMaxLayers))),
      experts(expert_count(config, *family)),
      hidden(integer_at(config, "hidden_size", 1, kMaxColumns)),
      intermediate(integer_at(config, family->size_key, 1, kMaxColumns)) {
  require_plain_swiglu(config);
  for (int layer = 0; layer < layers; ++layer) {
    if (family->is_sparse(config, layer, layers)) sparse_layers.push_back(layer);
  }
  if (sparse_layers.empty()) fail("found only dense layers, expected at least one with experts");
  if (std::ssize(sparse_layers) * experts > kMaxExpertsOfAllLayers) {
    fail("found ", sparse_layers.size(), " layers of ", experts, " experts, expected at most ",
         kMaxExpertsOfAllLayers, " experts in all");
  }
}

bool ModelShape::is_sparse(int layer) const {
  return std::ranges::binary_search(sparse_layers, layer);
}

void ModelShape::require_sparse(int layer) const {
  if (!is_sparse(layer)) {
    fail("found no experts in layer ", layer, ", expected one of the layers ",
         excerpt(sparse_layers));
  }
}

std::string ModelShape::moe_name(int layer) const {
  return concat(layer_name(layer), ".", family->moe);
}

std::string ModelShape::expert_name(int layer, int expert) const {
  return concat(moe_name(layer), ".experts.", expert);
}

std::string layer_name(int layer) { return concat(kLayersPrefix, layer); }

int layer_of(const std::string& name) {
  int layer = -1;
  if (name.starts_with(kLayersPrefix)) {
    std::from_chars(name.data() + kLayersPrefix.size(), name.data() + name.size(), layer);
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
  if (const int layer = layer_of(name); layer >= 0) return layer >= shape.layers;
  return std::ranges::none_of(std::array{"lm_head.", "model.embed_tokens.", "model.norm."},
                              [&](const char* module) { return (name + ".").starts_with(module); });
}

bool is_named_as_draft(const std::string& name, const ModelShape& shape) {
  return layer_of(name) >= shape.layers ||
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

}  // namespace moeq

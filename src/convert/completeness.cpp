#include "convert/completeness.hpp"

#include <algorithm>

#include "formats/table.hpp"

namespace moeq {
namespace {

const std::vector<std::string>& code_tensors() {
  static const std::vector<std::string> leaves = of_all_formats(&Format::code_tensors);
  return leaves;
}

bool holds_codes(const std::string& leaf) { return std::ranges::count(code_tensors(), leaf) > 0; }

// Without it the model would choose other experts.
void require_routing_bias(const Folder& folder, int layer) {
  const char* key = folder.shape.is_ernie() ? "moe_use_aux_free" : "topk_method";
  const Json& value = member(folder.config, key);
  if (value != true && value != "noaux_tc") return;
  const std::string moe = folder.shape.moe_name(layer);
  const std::array owners = {".gate", ".moe_statics", ".gate.moe_statics"};
  const auto name = [&](const char* owner) { return moe + owner + ".e_score_correction_bias"; };
  if (std::ranges::none_of(owners,
                           [&](auto* owner) { return folder.store.contains(name(owner)); })) {
    fail(folder.store.folder().string(), ": the tensor ",
         name(owners[folder.shape.is_ernie() ? 1 : 0]), " is missing, though ", key, " is ",
         excerpt(value), " in config.json");
  }
}

}  // namespace

bool holds_matrix(const StoredTensor& tensor) {
  const std::string leaf = leaf_of(tensor.name);
  return holds_codes(leaf) || (leaf == "weight" && tensor.shape.size() == 2);
}

// A checkpoint may hold experts alone. But one with attention is a whole model, and where that
// lacks a module, transformers would fill it with random numbers.
void require_usual_modules(const Folder& folder) {
  const TensorStore& store = folder.store;
  const auto has = [&](const std::string& module) {
    return !store.names_starting_with(module + ".").empty();
  };
  const auto require = [&](const std::string& prefix, const std::vector<std::string>& choices) {
    const auto has_weight = [&](const std::string& choice) {
      return std::ranges::any_of(code_tensors(),
                                 [&](const std::string& leaf) {
                                   return store.contains(concat(prefix, choice, ".", leaf));
                                 }) ||
             store.contains(prefix + choice + ".weight");
    };
    if (std::ranges::none_of(choices, has_weight)) {
      fail(store.folder().string(), ": the tensor ", prefix, choices[0], ".weight is missing");
    }
  };
  const std::optional<Architecture>& known = folder.shape.family->architecture;
  if (!known || !has(folder.shape.layer_name(0) + ".self_attn")) return;
  const bool has_shared_experts = std::ranges::any_of(folder.shape.sparse_layers, [&](int layer) {
    return has(folder.shape.layer_name(layer) + ".mlp.shared_experts");
  });
  require("", {"model.embed_tokens"});
  require("", {"model.norm"});
  if (member(folder.config, "tie_word_embeddings") == false) require("", {"lm_head"});
  for (int layer = 0; layer < folder.shape.layers; ++layer) {
    const std::string prefix = folder.shape.layer_name(layer) + ".";
    require(prefix, {"input_layernorm"});
    require(prefix, {"post_attention_layernorm"});
    require(prefix + "self_attn.", {"q_proj", "q_b_proj"});
    require(prefix + "self_attn.", {"k_proj", "kv_a_proj_with_mqa"});
    require(prefix + "self_attn.", {"v_proj", "kv_b_proj"});
    require(prefix + "self_attn.", {"o_proj"});
    if (folder.shape.is_sparse(layer)) {
      const std::string router = concat(known->moe, ".", known->router);
      require(prefix, {router, router + ".layer", "mlp.gate"});
      require_routing_bias(folder, layer);
      for (const char* projection : kPlainProjections) {
        if (has_shared_experts) require(prefix + "mlp.shared_experts.", {projection});
      }
    } else {
      for (const char* projection : kPlainProjections) require(prefix + "mlp.", {projection});
    }
  }
}

void refuse_stray_quantization(const StoredTensor& tensor, const ModelShape& shape) {
  const std::string leaf = leaf_of(tensor.name);
  const int layer = shape.layer_of(tensor.name);
  // Laguna keeps its router's bias among them.
  if (layer >= 0 && layer < shape.layers && tensor.name.find(".experts.") != std::string::npos &&
      (shape.family->architecture || leaf != "e_score_correction_bias")) {
    fail(tensor.where(),
         ": found this tensor, which belongs to none of the experts that config.json declares");
  }
  if (leaf.starts_with("weight_") || holds_codes(leaf) || leaf == "input_scale" ||
      leaf.ends_with("_scale_inv")) {
    fail(tensor.where(), ": moeq does not apply this tensor; expected quantization in linear ",
         "layers only, and not in routers or embeddings");
  }
}

}  // namespace moeq

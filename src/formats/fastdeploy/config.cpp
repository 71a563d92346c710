#include "formats/fastdeploy/config.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace moeq::fastdeploy {
namespace {

constexpr const char* kHead = "lm_head.weight";
constexpr std::string_view kRoutingBias = "moe_statics.e_score_correction_bias";

void set_if_absent(Json& config, const std::string& key, const Json& value) {
  if (member(config, key).is_null()) config[key] = value;
}

// Only one of the two programs heeds each of these.
void require_plain(const Json& settings, const std::string& key, const Json& plain) {
  const Json& found = member(settings, key);
  if (!found.is_null() && found != plain) {
    fail(key, ": found ", excerpt(found), ", expected ", excerpt(plain),
         ": FastDeploy and transformers would not compute the same");
  }
}

// transformers takes rope_scaling as an older name of rope_parameters, and prefers it.
const Json& rotary_settings(const Json& config) {
  return member(config,
                member(config, "rope_scaling").empty() ? "rope_parameters" : "rope_scaling");
}

void require_plain_rotary(const Json& config) {
  const Json& rotary = rotary_settings(config);
  require_plain(rotary, rotary.contains("rope_type") ? "rope_type" : "type", "default");
  require_plain(config, "partial_rotary_factor", 1);
}

}  // namespace

void translate_config(Json& config, const ModelShape& shape, const TensorStore& store) {
  require_plain_rotary(config);
  const Json theta = member(rotary_settings(config), "rope_theta");
  if (!theta.is_null()) config["rope_theta"] = theta;

  const int first = shape.sparse_layers.front();
  if (first + std::ssize(shape.sparse_layers) != shape.layers) {
    fail("found experts in the layers ", excerpt(shape.sparse_layers),
         ", expected them in every layer from ", first,
         " on: FastDeploy heeds neither moe_layer_interval nor moe_layer_end_index");
  }
  config["moe_layer_start_index"] = first;
  config["moe_num_experts"] = shape.experts;
  if (const Json top_k = member(config, "num_experts_per_tok"); !top_k.is_null())
    config["moe_k"] = top_k;

  // transformers uses the tensors that are there, and FastDeploy those that the config asks for.
  const std::vector<std::string> names =
      store.names_starting_with(concat("model.layers.", first, "."));
  config["moe_use_aux_free"] = std::ranges::any_of(
      names, [](const std::string& name) { return name.ends_with(kRoutingBias); });
  if (store.contains(kHead)) config["tie_word_embeddings"] = false;

  if (config.contains("num_key_value_heads"))
    set_if_absent(config, "num_key_value_heads", member(config, "num_attention_heads"));
  const Json defaults_of_transformers = {{"dtype", string_at(config, "torch_dtype", "bfloat16")},
                                         {"hidden_act", "silu"},
                                         {"intermediate_size", 12288},
                                         {"max_position_embeddings", 131072},
                                         {"moe_k", 6},
                                         {"moe_num_shared_experts", 2},
                                         {"num_attention_heads", 20},
                                         {"num_key_value_heads", 4},
                                         {"rms_norm_eps", 1e-5},
                                         {"rope_theta", 500000.0},
                                         {"tie_word_embeddings", true},
                                         {"vocab_size", 103424}};
  for (const auto& item : defaults_of_transformers.items())
    set_if_absent(config, item.key(), item.value());
  config["architectures"] = {"Ernie4_5_MoeForCausalLM"};
  if (member(config, "head_dim").is_null()) config.erase("head_dim");

  // To FastDeploy, either of the first two means transformers' layout of the tensors.
  for (const char* key : {"torch_dtype", "transformers_version", "rope_parameters", "rope_scaling",
                          "remove_tail_layer"}) {
    config.erase(key);
  }
}

void translate_back(Json& config, std::map<std::string, StoredTensor>& tensors) {
  // Such a config is in transformers' dialect, whatever the layout of the tensors.
  if (config.contains("transformers_version") || config.contains("rope_parameters")) return;
  // So is that of an export by moeq's first release, which has checksums and no other record.
  if (const StoredTensor& any = tensors.begin()->second;
      any.guard != nullptr && !any.metadata->contains(kHadamardKey)) {
    return;
  }

  require_plain_rotary(config);
  if (member(config, "remove_tail_layer") != 0) require_plain(config, "remove_tail_layer", false);
  config.erase("rope_scaling");
  set_if_absent(config, "rope_theta", 10000.0);
  if (config.contains("moe_k")) config.erase("num_experts_per_tok");
  if (config.contains("num_attention_heads") &&
      integer_at(config, "num_key_value_heads", -1, INT32_MAX, -1) < 0) {
    config["num_key_value_heads"] = config["num_attention_heads"];
  }

  // Where the tensors contradict a default of FastDeploy's, only transformers' can be meant.
  const auto has = [&](std::string_view part) {
    return std::ranges::any_of(
        tensors, [&](const auto& entry) { return entry.first.find(part) != std::string::npos; });
  };
  if (has("model.layers.0.mlp.experts.")) set_if_absent(config, "moe_layer_start_index", 0);
  if (!has(".shared_experts.")) set_if_absent(config, "moe_num_shared_experts", 0);
  if (tensors.contains(kHead)) set_if_absent(config, "tie_word_embeddings", false);

  if (boolean_at(config, "tie_word_embeddings", false)) tensors.erase(kHead);
  if (!boolean_at(config, "moe_use_aux_free", false))
    std::erase_if(tensors, [](const auto& entry) { return entry.first.ends_with(kRoutingBias); });
}

}  // namespace moeq::fastdeploy

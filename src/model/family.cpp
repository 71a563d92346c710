#include "model/family.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace moeq {
namespace {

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

float limit_at(const Json& config, const std::string& key, float fallback) {
  const float limit = float_at(config, key, fallback);
  if (limit <= 0) fail(key, ": found ", limit, ", expected a positive limit");
  return limit;
}

void require_silu(const Json& config) {
  choice_at(config, "hidden_act", {"silu", "swish"}, "silu");
}

ExpertFunction swiglu(const Json& config, int /*layer*/) {
  require_silu(config);
  for (const char* key : {"swiglu_limit", "swiglu_alpha", "swiglu_clamp"}) {
    if (!member(config, key).is_null()) {
      fail(key, ": found ", excerpt(member(config, key)),
           ", expected none: the experts compute plain SwiGLU");
    }
  }
  return {};
}

ExpertFunction clamped_before(const Json& config, int /*layer*/) {
  require_silu(config);
  const float limit = limit_at(config, "swiglu_limit", 10);
  return {.gate_limit = limit, .up_limit = limit};
}

// Each layer has its own limit, and none if that is zero or null.
ExpertFunction clamped_after(const Json& config, int layer) {
  require_silu(config);
  const char* key = config.contains("swiglu_limits") ? "swiglu_limits" : "expert_swiglu_limit_list";
  const Json& limits = member(config, key);
  if (limits.empty()) return {};
  if (!limits.is_array() || layer >= std::ssize(limits)) {
    fail(key, ": found ", excerpt(limits), ", expected a number for each layer");
  }
  if (limits[layer].is_null() || limits[layer] == 0) return {};
  const float limit = limit_at({{key, limits[layer]}}, key, 0);
  return {.activated_limit = limit, .up_limit = limit};
}

// Whatever hidden_act says.
template <bool kHasBiases>
ExpertFunction as_gpt_oss(const Json& config, int /*layer*/) {
  const float limit = limit_at(config, "swiglu_limit", 7);
  return {.alpha = float_at(config, "swiglu_alpha", 1.702F),
          .gate_limit = limit,
          .up_limit = limit,
          .up_offset = 1,
          .has_biases = kHasBiases};
}

ExpertFunction geglu(const Json& config, int /*layer*/) {
  choice_at(config, "hidden_activation", {"gelu_pytorch_tanh"}, "gelu_pytorch_tanh");
  return {.activation = Activation::GeluTanh};
}

ExpertFunction squared_relu(const Json& config, int /*layer*/) {
  choice_at(config, "mlp_hidden_act", {"relu2"}, "relu2");
  return kSquaredRelu;
}

ExpertFunction weighted_input(const Json& config, int layer) {
  ExpertFunction function = swiglu(config, layer);
  function.weighs_input = true;
  return function;
}

// clang-format off
constexpr std::array kPlainFamilies = {
    "afmoe", "axk1", "axk2", "beam", "cohere2_moe", "deepseek_v2", "deepseek_v32", "dots1",
    "exaone_moe", "flex_olmo", "flint", "glm4_moe_lite", "glm4v_moe", "glm_moe_dsa",
    "granitemoe_swa", "granitemoehybrid", "granitemoeshared", "hunyuan_v1_moe", "hy_v3",
    "inkling_text", "jamba", "kimi_k25", "kimi_linear", "kolibri1", "laguna", "lara_mini",
    "lfm2_moe", "longcat_flash", "mellum", "mimo_v2_flash", "minicpm5_moe", "minimax",
    "minimax_m2", "mistral4", "mistral_large4", "phimoe", "qwen2_moe", "qwen3_5_moe",
    "qwen3_5_moe_text", "qwen3_next", "qwen4_moe", "solar_open", "zaya"};

std::vector<Family> all_families() {
  const auto known = [](const char* model_type, Architecture architecture) {
    return Family{model_type, swiglu, Fusion::Plain, std::move(architecture)};
  };
  std::vector<Family> table = {
      known("qwen3_moe", {"mlp", "gate", kPlainProjections, {"num_experts", "num_local_experts"},
                          "moe_intermediate_size", qwen_layers}),
      known("ernie4_5_moe", {"mlp", "gate", kPlainProjections, {"moe_num_experts", "num_experts"},
                             "moe_intermediate_size", ernie_layers}),
      known("deepseek_v3", {"mlp", "gate", kPlainProjections,
                            {"n_routed_experts", "num_local_experts"}, "moe_intermediate_size",
                            after_dense_layers<3>}),
      known("glm4_moe", {"mlp", "gate", kPlainProjections,
                         {"n_routed_experts", "num_local_experts"}, "moe_intermediate_size",
                         after_dense_layers<1>}),
      known("olmoe", {"mlp", "gate", kPlainProjections, {"num_experts", "num_local_experts"},
                      "intermediate_size", every_layer}),
      known("mixtral", {"block_sparse_moe", "gate", kMixtralProjections,
                        {"num_local_experts", "num_experts"}, "intermediate_size", every_layer}),
      known("granitemoe", {"block_sparse_moe", "router", kPlainProjections, {"num_local_experts"},
                           "intermediate_size", every_layer}),
      {"aria_text", swiglu, Fusion::Transposed},
      {"qwen3_vl_moe", swiglu, Fusion::Either},
      {"deepseek_v4", clamped_before},
      {"glm5_next", clamped_before},
      {"hy_v4", clamped_before},
      {"bailing_hybrid", clamped_after},
      {"step3p7", clamped_after},
      {"minimax_m3_vl", as_gpt_oss<false>},
      {"gpt_oss", as_gpt_oss<true>, Fusion::Interleaved},
      {"gemma4", geglu},
      {"gemma4_text", geglu},
      {.model_type = "nemotron_h", .function = squared_relu, .lists_layers = true},
      {"llama4", weighted_input, Fusion::Transposed},
      {"llama4_text", weighted_input, Fusion::Transposed},
  };
  for (const char* model_type : kPlainFamilies) table.push_back({model_type, swiglu});
  return table;
}
// clang-format on

}  // namespace

const std::vector<Family>& families() {
  static const std::vector<Family> table = all_families();
  return table;
}

const Family& family_of(const Json& config) {
  const Json& model_type = member(config, "model_type");
  for (const Family& family : families()) {
    if (model_type == family.model_type) return family;
  }
  fail("model_type: found ", excerpt(model_type), ", expected one of the ", families().size(),
       " families in docs/checkpoints.md, such as qwen3_moe. A new one is often one row in ",
       "src/model/family.cpp; docs/architecture.md has the steps");
}

}  // namespace moeq

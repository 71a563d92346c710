#include "formats/fastdeploy/mix_quant.hpp"

#include "core/error.hpp"
#include "quant/recipe.hpp"

namespace moeq {

MixQuant MixQuant::parse(const Json& json) {
  const Json& settings =
      json.contains("quantization_config") ? object_at(json, "quantization_config") : json;
  require_known_keys(settings,
                     {"quantization", "moe_quant_type", "dense_quant_type", "hadamard_block_size",
                      "is_quantized", "is_moe_quantized", "moe_dynamic_quant", "is_permuted",
                      "kv_cache_quant_type", "image_moe_quant_type"});
  choice_at(settings, "quantization", {"mix_quant"});
  // A null one is FastDeploy's way to ask for quantizing at load.
  if (const Json& cache = member(settings, "kv_cache_quant_type"); !cache.is_null()) {
    fail("kv_cache_quant_type: found ", excerpt(cache),
         ", expected null: moeq does not quantize the KV cache");
  }
  const auto flag = [&](const char* key, bool fallback) {
    return boolean_at(settings, key, boolean_at(json, key, fallback));
  };
  MixQuant result{
      .dense = string_at(settings, "dense_quant_type", ""),
      .dense_is_stored = boolean_at(json, "is_quantized", false) || flag("is_quantized", false),
      .is_dynamic = flag("moe_dynamic_quant", false),
      .is_permuted = flag("is_permuted", true),
      .hadamard_block =
          static_cast<int>(integer_at(settings, "hadamard_block_size", 1, kMaxHadamardBlock, 128))};
  result.experts_are_stored = result.dense_is_stored || flag("is_moe_quantized", false);
  // FastDeploy has other types, whose names mean other things to us.
  const auto require_type = [](const char* key, const std::string& found, const char* expected) {
    if (in_context(key, [&] { return Recipe::named(found).scheme; }) !=
        Recipe::named(expected).scheme) {
      fail(key, ": found ", excerpt(found), ", expected ", expected);
    }
  };
  require_type("moe_quant_type", string_at(settings, "moe_quant_type"), "w4afp8");
  if (!result.dense.empty()) require_type("dense_quant_type", result.dense, "block_wise_fp8");
  return result;
}

void MixQuant::write_to(Json& config) const {
  Json settings = {{"quantization", "mix_quant"},
                   {"moe_quant_type", "w4afp8"},
                   {"hadamard_block_size", hadamard_block}};
  if (!dense.empty()) settings["dense_quant_type"] = "block_wise_fp8";
  // FastDeploy heeds only the first of these flags that it finds.
  if (dense_is_stored) {
    config["is_quantized"] = true;
  } else {
    settings["is_moe_quantized"] = true;
  }
  settings["is_permuted"] = is_permuted;
  if (is_dynamic) settings["moe_dynamic_quant"] = true;
  config["quantization_config"] = settings;
}

}  // namespace moeq

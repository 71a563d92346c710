#include "checkpoint/mix_quant.hpp"

#include "core/error.hpp"
#include "core/scheme.hpp"

namespace moeq {

Quantization parse_mix_quant(const Json& json) {
  const Json& settings =
      json.contains("quantization_config") ? object_at(json, "quantization_config") : json;
  require_known_keys(settings,
                     {"quantization", "moe_quant_type", "dense_quant_type", "hadamard_block_size",
                      "is_quantized", "is_moe_quantized", "moe_dynamic_quant", "is_permuted"});
  choice_at(settings, "quantization", {"mix_quant"});
  for (const char* key : {"is_quantized", "is_moe_quantized"}) {
    if (boolean_at(settings, key, false) || boolean_at(json, key, false)) {
      fail(key,
           ": found true, expected false: moeq does not read FastDeploy's quantized checkpoints");
    }
  }
  // As in FastDeploy, the other two flags mean nothing for weights that are quantized at load.
  return {.scheme = string_at(settings, "moe_quant_type"),
          .dense = string_at(settings, "dense_quant_type", ""),
          .hadamard_block = static_cast<int>(
              integer_at(settings, "hadamard_block_size", 1, kMaxHadamardBlock, 128))};
}

}  // namespace moeq

#pragma once

#include "checkpoint/json.hpp"
#include "moeq/types.hpp"

namespace moeq {

// FastDeploy's `mix_quant` settings, or a config that holds them, as a request to quantize float
// weights.
Quantization parse_mix_quant(const Json& json);

}  // namespace moeq

// FastDeploy's `mix_quant` settings, with their flags resolved.
#pragma once

#include <string>

#include "io/json.hpp"

namespace moeq {

struct MixQuant {
  // From the settings, or from a config that holds them and may have flags of its own.
  static MixQuant parse(const Json& json);

  // Puts them into the config of a checkpoint with stored experts, spelt so that FastDeploy
  // resolves them as they are meant.
  void write_to(Json& config) const;

  std::string dense;                // Empty if the dense layers are not quantized.
  bool experts_are_stored = false;  // Quantized ahead of time, and not at load.
  bool dense_is_stored = false;
  bool is_dynamic = false;  // These two concern stored experts only.
  bool is_permuted = true;
  int hadamard_block = 128;
};

}  // namespace moeq

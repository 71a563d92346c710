// The table of model families.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "core/expert_function.hpp"
#include "io/json.hpp"

namespace moeq {

inline constexpr int kMaxLayers = 4096;

using ProjectionNames = std::array<const char*, 3>;
inline constexpr ProjectionNames kPlainProjections = {"gate_proj", "up_proj", "down_proj"};
inline constexpr ProjectionNames kMixtralProjections = {"w1", "w3", "w2"};

// How a float tensor with all of a layer's experts has each of them.
enum class Fusion : std::uint8_t {
  Plain,        // [outputs, inputs], gate before up.
  Transposed,   // [inputs, outputs]
  Either,       // The shapes tell.
  Interleaved,  // Transposed, and gate has the even outputs. So it has in quantized tensors.
};

// The whole model around the experts: Llama's decoder layers, under Llama's names. Where that is
// known, a checkpoint can be checked for missing tensors, exported, and run a layer at a time.
struct Architecture {
  const char* moe;     // The name of a layer's module with the router and the experts.
  const char* router;  // The router's name in that module.
  ProjectionNames projections;
  std::vector<std::string> experts_keys;  // Any one of them.
  const char* size_key;
  bool (*is_sparse)(const Json& config, int layer, int layers);
};

struct Family {
  const char* model_type;
  // From the config of the text model. Neither names nor shapes tell it, which is why an unknown
  // family is refused even if its tensors would fit.
  ExpertFunction (*function)(const Json& config, int layer);
  Fusion fusion = Fusion::Plain;
  std::optional<Architecture> architecture{};  // Without it, the tensors tell where experts are.
  bool lists_layers = false;  // Its config does, and transformers then ignores their number.
};

const std::vector<Family>& families();
const Family& family_of(const Json& config);

}  // namespace moeq

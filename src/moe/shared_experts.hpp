// A shared expert as further experts of its layer.
#pragma once

#include "convert/model.hpp"
#include "layout/layer_layout.hpp"

namespace moeq {

// The parts of the SwiGLU MLP `module`, whose outputs add up to its own. Empty unless they can join
// these experts, and compute what the checkpoint declares.
std::vector<StoredBlock> cut_into_experts(const Model& model, const std::string& module,
                                          const LayerLayout& routed);

}  // namespace moeq

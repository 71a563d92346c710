// A layer's layout as a string, which is how a PyTorch operator and a state dict carry it.
#pragma once

#include <string>

#include "layout/layer_layout.hpp"

namespace moeq {

std::string serialize(const LayerLayout& layout);
LayerLayout parse_layer_layout(const std::string& text);

}  // namespace moeq

// Writing a loaded model as a packed checkpoint.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "io/file.hpp"
#include "layout/layer_layout.hpp"

namespace moeq {

struct HeldLayer {
  LayerLayout layout;
  TensorView blocks;  // On any device.
};

// By the name of a linear layer, or of a layer's expert 0.
using HeldLayers = std::map<std::string, HeldLayer>;

// `floats` is a checkpoint with all but the held layers. In the place of each it has a mark: the
// tensor NAME.weight, of uint8 and the shape [0, 0].
void save_checkpoint(const Path& floats, const HeldLayers& layers, const Path& target,
                     std::optional<int64_t> shard_bytes);

}  // namespace moeq

#pragma once

#include "formats/common/format.hpp"

namespace moeq {

void plan_compressed_tensors(const ModelBlocks& model, const Inventory& inventory,
                             const Request& request, Export& result);

}  // namespace moeq

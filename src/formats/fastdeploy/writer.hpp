#pragma once

#include "formats/common/export.hpp"
#include "formats/fastdeploy/mix_quant.hpp"

namespace moeq {

// Of `settings` it takes is_permuted, and a dense type that is to be applied at load.
void plan_fastdeploy(const ModelBlocks& model, const Inventory& inventory, MixQuant settings,
                     Export& result);

}  // namespace moeq

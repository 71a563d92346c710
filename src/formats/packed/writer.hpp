#pragma once

#include "formats/common/format.hpp"

namespace moeq::packed {

void plan(const ModelBlocks& model, const Inventory& inventory, const Request& request,
          Export& result);

}  // namespace moeq::packed

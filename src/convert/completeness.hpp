// Checks that a checkpoint is one whole model: no tensor is missing, and none would be passed over.
#pragma once

#include "formats/common/folder.hpp"

namespace moeq {

// Whether a tensor is the weights of some module, in any format.
bool holds_matrix(const StoredTensor& tensor);

void require_usual_modules(const Folder& folder);

// For a tensor that no expert or linear layer is made from.
void refuse_stray_quantization(const StoredTensor& tensor, const ModelShape& shape);

}  // namespace moeq

#pragma once

#include "formats/common/reader.hpp"
#include "formats/fastdeploy/mix_quant.hpp"

namespace moeq {

// The tensors tell what is stored quantized. The settings tell the rest, and must agree with them.
std::unique_ptr<Reader> open_fastdeploy(const Folder& folder, const MixQuant& settings,
                                        bool are_requested);

// Whether the experts are in FastDeploy's quantized form.
bool has_fastdeploy_experts(const Folder& folder);

}  // namespace moeq

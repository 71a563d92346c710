// Unquantized checkpoints: bf16, fp16 or fp32.
#pragma once

#include "formats/common/format.hpp"

namespace moeq {

Format floats_format();

std::unique_ptr<Reader> open_floats(const Folder& folder);

}  // namespace moeq

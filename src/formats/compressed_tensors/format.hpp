// compressed-tensors, which LLM Compressor writes and vLLM, SGLang and transformers read.
#pragma once

#include "formats/common/format.hpp"

namespace moeq {

Format compressed_tensors_format();

}  // namespace moeq

// Native block FP8, as DeepSeek-V3 and Qwen3's FP8 releases have it.
#pragma once

#include "formats/common/format.hpp"

namespace moeq {

Format block_fp8_format();

}  // namespace moeq

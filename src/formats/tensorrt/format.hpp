// The w4afp8 of TensorRT-LLM and SGLang: int4 routed experts with static FP8 activations, and
// native block FP8 for the rest.
#pragma once

#include "formats/common/format.hpp"

namespace moeq {

Format tensorrt_format();

}  // namespace moeq

#pragma once

#include "checkpoint/reader.hpp"

namespace moeq {

// Native block FP8, as DeepSeek-V3 and Qwen3's FP8 releases have it.
std::unique_ptr<Reader> open_block_fp8(const Folder& folder, const Json& settings);

// The w4afp8 of TensorRT-LLM and SGLang: int4 routed experts with static FP8 activations, and
// native block FP8 for the rest.
std::unique_ptr<Reader> open_tensorrt_w4afp8(const Folder& folder, const Json& settings);

}  // namespace moeq

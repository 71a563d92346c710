#pragma once

#include "formats/common/format.hpp"

namespace moeq {

// NVIDIA ModelOpt's NVFP4 and per-tensor FP8.
Format modelopt_format();

}  // namespace moeq

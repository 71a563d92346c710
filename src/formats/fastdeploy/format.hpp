// FastDeploy's mix_quant: Paddle-style ERNIE-4.5 checkpoints, and settings that ask for quantizing.
#pragma once

#include "formats/common/format.hpp"

namespace moeq {

Format fastdeploy_format();

}  // namespace moeq

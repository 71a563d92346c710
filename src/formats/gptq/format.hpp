// GPTQ and AWQ, and AutoRound, which writes the tensors of either.
#pragma once

#include "formats/common/format.hpp"

namespace moeq {

Format gptq_format();
Format awq_format();
Format auto_round_format();

}  // namespace moeq

#pragma once

#include "formats/common/format.hpp"

namespace moeq {

// gpt-oss as it is published.
Format mxfp4_format();

}  // namespace moeq

// moeq's own format, in every version. docs/packed-format.md describes it.
#pragma once

#include "formats/common/format.hpp"

namespace moeq {

Format packed_format();

}  // namespace moeq

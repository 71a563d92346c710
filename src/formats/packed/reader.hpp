#pragma once

#include "formats/common/reader.hpp"
#include "layout/v1.hpp"

namespace moeq::packed {

std::unique_ptr<Reader> open(const Folder& folder, const Json& settings);

}  // namespace moeq::packed

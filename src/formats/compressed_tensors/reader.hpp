#pragma once

#include "formats/common/reader.hpp"

namespace moeq {

std::unique_ptr<Reader> open_compressed_tensors(const Folder& folder, const Json& settings);

}  // namespace moeq

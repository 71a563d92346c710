#pragma once

#include "checkpoint/reader.hpp"

namespace moeq {

std::unique_ptr<Reader> open_packed(const Folder& folder, const Json& settings);

}  // namespace moeq

// Json sorts an object's keys. Where their order in the file has a meaning, this finds it again.
#pragma once

#include "io/json.hpp"

namespace moeq {

// `object` lies within `root`, which was parsed from `text`.
std::vector<std::string> keys_as_written(std::string text, const Json& root, const Json& object);

}  // namespace moeq

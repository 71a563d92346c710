// Writing a model in some format.
#pragma once

#include <string>
#include <vector>

#include "convert/plan.hpp"

namespace moeq {

// Returns the warnings that `warn` was not told of.
std::vector<std::string> write_checkpoint(const WriteRequest& request);

}  // namespace moeq

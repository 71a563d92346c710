#pragma once

#include "checkpoint/model.hpp"

namespace moeq {

// What `moeq inspect` shows: each layer's schemes and sizes, and what runs them. It reads no
// weights.
Json inspect(const Model& model);

}  // namespace moeq

#pragma once

#include <nanobind/nanobind.h>

namespace moeq {

void bind_matrices(nanobind::module_& module);

}  // namespace moeq

#pragma once

#include <nanobind/nanobind.h>

namespace moeq {

void bind_parallel(nanobind::module_& module);

}  // namespace moeq

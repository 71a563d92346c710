#pragma once

#include <nanobind/nanobind.h>

namespace moeq {

void bind_cache(nanobind::module_& module);

}  // namespace moeq

#pragma once

#include <nanobind/nanobind.h>

namespace moeq {

void bind_writing(nanobind::module_& module);

}  // namespace moeq

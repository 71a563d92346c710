#pragma once

#include <nanobind/nanobind.h>

#include <utility>
#include <vector>

#include "layout/layer_layout.hpp"

namespace moeq {

// As (offset, kind), which are the rows of a table's tensor.
using AddressPairs = std::vector<std::pair<int64_t, int64_t>>;
AddressPairs pairs_of(const std::vector<ExpertAddress>& addresses);

void bind_parallel(nanobind::module_& module);

}  // namespace moeq

// Tensor parallelism: each rank has some hidden units of every expert, and their outputs are
// summed.
#pragma once

#include "formats/common/reader.hpp"
#include "layout/layer_layout.hpp"
#include "quant/matrix_views.hpp"

namespace moeq {

void require_valid(Shard shard);

// Whole tiles, groups and Hadamard blocks of every kind of expert, as evenly as those allow. There
// may be none.
IndexRange hidden_units_of(const LayerLayout& layout, int rank, int ranks);

// For an act-order down, the units count in the order of its groups.
StoredBlock shard_of(StoredBlock expert, IndexRange units);

}  // namespace moeq

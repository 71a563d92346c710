// What `moeq verify` does: reads a whole checkpoint, and measures how far it is from its source.
#pragma once

#include "convert/model.hpp"
#include "io/shard_writer.hpp"

namespace moeq {

// Refuses a checkpoint with a tensor that is damaged, missing, stray or not finite. With a source,
// the result has the relative error of every matrix and tensor, and the limit for its type.
// `progress` counts steps of about one layer.
Json verify(const Model& model, const Model* source, const Progress& progress);

}  // namespace moeq

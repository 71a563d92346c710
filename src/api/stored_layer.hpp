#pragma once

#include "moe/loading.hpp"
#include "moeq/moeq.hpp"

namespace moeq {

struct StoredLayer::State {
  std::shared_ptr<const Model> model;  // Which the source reads from.
  LayerSource source;
  bool is_empty = false;  // A shard without hidden units. The source then only gives the sizes.
};

}  // namespace moeq

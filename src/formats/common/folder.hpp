// A checkpoint's folder, before it is known what format it has.
#pragma once

#include <string>
#include <vector>

#include "core/error.hpp"
#include "io/tensor_store.hpp"
#include "model/shape.hpp"

namespace moeq {

struct Folder {
  explicit Folder(const Path& path);

  // The config, the index and the shards.
  [[nodiscard]] std::vector<const SourceFile*> files() const;

  // The quantization settings in the config or in its text_config; null if there are none.
  [[nodiscard]] const Json& settings() const;
  // What the scales of a quantized KV cache mean; or null.
  [[nodiscard]] const Json& kv_cache_scheme() const {
    return member(settings(), "kv_cache_scheme");
  }

  // Of a tensor that is no part of a quantized module. Some routers have a table of expert ids.
  static DType dtype_of(const StoredTensor& tensor) {
    return leaf_of(tensor.name) == "tid2eid" ? tensor.require_dtype({DType::Int64, DType::Int32})
                                             : tensor.require_dtype(kFloatTypes);
  }

  // Calls work(settings), whose refusals then name the file and the key.
  template <class Work>
  auto with_settings(const Work& work) const {
    const Json* object = in_context(config_path.string(), [&] { return &settings_object(); });
    return in_context(concat(config_path.string(), ": ", settings_key),
                      [&] { return work(*object); });
  }

  Path config_path;
  SourceFile config_file;
  std::string config_text;
  Json config;
  ModelShape shape;
  TensorStore store;
  std::string settings_key = "quantization_config";

 private:
  [[nodiscard]] const Json& settings_parent() const;
  [[nodiscard]] const Json& settings_object() const {
    return object_at(settings_parent(), settings_key);
  }
};

}  // namespace moeq

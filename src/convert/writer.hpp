// Writing a model in some format.
#pragma once

#include <string>
#include <vector>

#include "convert/model.hpp"
#include "io/shard_writer.hpp"

namespace moeq {

struct WriteRequest {
  Path source;
  Path target;
  std::optional<Quantization> quantization;  // Without it, every number is kept.
  std::string format;
  Progress progress;
  std::optional<Calibration> calibration;        // Starts once all is planned.
  std::function<void(const std::string&)> warn;  // Is told of all that is known before the work.
};

// Returns the warnings that `warn` was not told of.
std::vector<std::string> write_checkpoint(const WriteRequest& request);

}  // namespace moeq

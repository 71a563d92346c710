// What writing a model would give, from its headers alone.
#pragma once

#include <string>

#include "convert/model.hpp"
#include "formats/common/format.hpp"
#include "io/shard_writer.hpp"

namespace moeq {

struct WritePlan;

struct WriteRequest {
  Path source;
  Path target;
  std::optional<Quantization> quantization;  // Without it, every number is kept.
  std::string format;
  Progress progress;
  std::optional<Calibration> calibration;
  std::function<void(const std::string&)> warn;  // Is told of all that is known before the work.
  std::optional<int64_t> shard_bytes;
  // From the text of the source's model card, the new one. Without this, the source's is copied.
  std::function<std::string(const WritePlan&, const std::string&)> make_card;
  OpenReader open_reader;
};

// Making it refuses whatever is wrong, or the format cannot hold.
struct WritePlan {
  explicit WritePlan(const WriteRequest& request);

  [[nodiscard]] int64_t tensor_bytes() const;
  // Of the experts' blocks, and for each of their weights.
  [[nodiscard]] int64_t expert_bytes() const;
  [[nodiscard]] double bits_per_weight() const;

  const Target& target;  // First, so that a wrong format is named before the source is opened.
  Model model;
  Export planned;
};

}  // namespace moeq

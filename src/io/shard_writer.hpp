// Writes tensors into safetensors shards, with an index if there are several.
#pragma once

#include <functional>
#include <vector>

#include "io/journal.hpp"
#include "io/safetensors.hpp"

namespace moeq {

// (bytes done, bytes in all). It may throw, which stops the work.
using Progress = std::function<void(int64_t, int64_t)>;

// (index among the item's tensors, first byte, bytes). Safe to call from many threads.
using TensorSink = std::function<void(std::size_t, int64_t, std::span<const std::byte>)>;

// An entry of the file's metadata that follows from a tensor's bytes. Its length must not.
struct TensorNote {
  std::string key;
  std::size_t length = 0;
  std::function<std::string(std::span<const std::byte>)> make;
};

// Tensors that are made together. All sizes are known before any is made, so that the headers can
// go first and nothing has to be held. Several items may be made at once.
struct WriteItem {
  std::vector<TensorInfo> tensors;
  std::function<void(const TensorSink&)> produce;
  std::optional<TensorNote> note;  // Of the first tensor.
};

// A tensor as it is. A wrong checksum, NaN and Inf are refused on the way.
WriteItem copy_of(const StoredTensor& tensor);

struct ShardOptions {
  int64_t shard_bytes = int64_t{4} << 30;
  bool always_index = false;
  Journal* journal = nullptr;  // Items that it has from an earlier run are not made again.
  std::map<std::string, std::string> metadata;  // For every shard.
};

// Every tensor starts at a multiple of its element size, and one whose size is a multiple of 512
// bytes at a multiple of 512. Each gets a checksum in its file's metadata.
class ShardWriter {
 public:
  // Refuses a disk without room for the items, which must outlive it.
  ShardWriter(Path folder, std::span<const WriteItem> items, Progress progress,
              ShardOptions options = {});
  ShardWriter(const ShardWriter&) = delete;
  ShardWriter& operator=(const ShardWriter&) = delete;
  ~ShardWriter();

  // Whether an earlier run has written the items that `write_until` would make.
  [[nodiscard]] bool has_all_until(std::size_t end);
  void write_until(std::size_t end);
  // The remaining items, and the index.
  void finish();

 private:
  struct Shard;

  Shard& opened_shard_of(std::size_t item);

  Path folder_;
  std::span<const WriteItem> items_;
  Progress progress_;
  ShardOptions options_;
  std::vector<Shard> shards_;
  Json weight_map_;
  std::size_t next_item_ = 0;
  int64_t done_bytes_ = 0;
  int64_t total_bytes_ = 0;
};

}  // namespace moeq

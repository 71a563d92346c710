// What every checkpoint format provides. A new format is one Reader.
#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/family.hpp"
#include "checkpoint/mix_quant.hpp"
#include "checkpoint/tensor_store.hpp"
#include "core/buffer.hpp"
#include "layout/pack.hpp"

namespace moeq {

// An expert or a dense linear layer. Its tensors are checked, but not read yet.
struct StoredBlock {
  [[nodiscard]] BlockLayout layout() const {
    return packed != nullptr ? packed_layout : layout_of(matrices);
  }

  // Copies the block if it is stored packed, and packs it otherwise.
  void read_packed(std::byte* block) const;

  BlockSource matrices;
  std::vector<std::string> tensors;  // That it is made from.
  const StoredTensor* packed = nullptr;
  BlockLayout packed_layout;
};

// A block's bytes from first to last, for a target that takes them in pieces. The read that reaches
// the end throws if the checksum is wrong. The block must outlive the stream.
class BlockStream {
 public:
  explicit BlockStream(const StoredBlock& block);

  void read(std::span<std::byte> piece);

 private:
  std::optional<TensorStream> stored_;
  Buffer whole_;  // In its place, for a block that must be packed, or checked as a whole.
  int64_t position_ = 0;
};

struct Folder {
  explicit Folder(const Path& path);

  // The config, the index and the shards.
  [[nodiscard]] std::vector<const SourceFile*> files() const;

  Path config_path;
  SourceFile config_file;
  std::string config_text;
  Json config;
  ModelShape shape;
  TensorStore store;
  std::optional<MixQuant> mix_quant;  // If the config has such settings.
  Json kv_cache_scheme;  // What the cache's scales mean, as compressed-tensors says it; or null.
};

class Reader {
 public:
  Reader() = default;
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  virtual ~Reader() = default;

  [[nodiscard]] virtual std::string format() const = 0;
  [[nodiscard]] virtual StoredBlock expert(int layer, int expert) const = 0;
  [[nodiscard]] virtual StoredBlock linear(const std::string& module) const = 0;

  // Tensors of the format itself, which are no part of the model.
  [[nodiscard]] virtual std::vector<std::string> own_tensors() const { return {}; }

  // Refuses what the checkpoint declares outside its linear layers, and moeq does not apply.
  virtual void require_whole_model() const {}

  // The patterns in the config that match none of these modules.
  [[nodiscard]] virtual std::vector<std::string> unmatched_patterns(
      const std::set<std::string>& /*modules*/) const {
    return {};
  }
};

// The folder must outlive the reader.
std::unique_ptr<Reader> open_reader(const Folder& folder);

}  // namespace moeq

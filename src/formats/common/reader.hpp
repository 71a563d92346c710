// What reading a checkpoint of any format gives.
#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "core/buffer.hpp"
#include "formats/common/folder.hpp"
#include "layout/pack.hpp"

namespace moeq {

// An expert or a dense linear layer. Its tensors are checked, but not read yet.
struct StoredBlock {
  [[nodiscard]] BlockLayout layout() const {
    return packed != nullptr || copy_packed ? packed_layout : layout_of(matrices, function);
  }

  // Copies the block if it is stored packed, and packs it otherwise.
  void read_packed(std::byte* block) const;

  // For a block whose matrices are no longer the stored ones.
  void forget_packing() {
    packed = nullptr;
    read_sections = nullptr;
  }

  BlockSource matrices;
  std::vector<std::string> tensors;  // That it is made from.
  ExpertFunction function;
  std::function<std::vector<float>()> read_biases;  // In the block's order, if it has any.
  const StoredTensor* packed = nullptr;
  BlockLayout packed_layout;
  // (first section, the shard's layout, target). If set, a shard is read without unpacking.
  std::function<void(int64_t, const BlockLayout&, std::byte*)> read_sections;
  // In the place of `packed`, for a block that is a part of a stored one.
  std::function<void(std::byte*)> copy_packed;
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

// As `inspect` names a checkpoint without a quantized tensor, whatever its settings say.
inline constexpr const char* kFloatFormat = "float";

class Reader {
 public:
  Reader() = default;
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  virtual ~Reader() = default;

  [[nodiscard]] virtual std::string format() const = 0;
  [[nodiscard]] virtual std::optional<int> format_version() const { return std::nullopt; }

  // Where moeq departs from what the checkpoint declares, to lose less.
  [[nodiscard]] virtual std::vector<std::string> notes() const { return {}; }

  [[nodiscard]] virtual bool has_float_experts() const { return false; }
  // Whether the request that it was opened with says only how the experts are stored.
  [[nodiscard]] virtual bool is_described_by_request() const { return false; }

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

}  // namespace moeq

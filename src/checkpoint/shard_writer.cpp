#include "checkpoint/shard_writer.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <iomanip>
#include <numeric>

#include "checkpoint/json.hpp"
#include "core/crc32c.hpp"
#include "core/error.hpp"

namespace moeq {
namespace {

constexpr int64_t kChunkBytes = int64_t{4} << 20;
constexpr int64_t kHeaderAlignment = 4096;

int64_t bytes_of(const WriteItem& item) {
  int64_t bytes = 0;
  for (const TensorInfo& tensor : item.tensors) bytes += tensor.bytes;
  return bytes;
}

// Calls use(first byte, bytes) on each piece, and returns the checksum of all.
template <class Use>
std::uint32_t stream(const StoredTensor& tensor, const Use& use) {
  std::vector<std::byte> buffer(std::min(tensor.bytes, kChunkBytes));
  std::uint32_t checksum = 0;
  for (int64_t first = 0; first < tensor.bytes; first += kChunkBytes) {
    const auto chunk = std::span(buffer).first(std::min(kChunkBytes, tensor.bytes - first));
    tensor.read(first, chunk);
    checksum = crc32c(chunk, checksum);
    use(first, chunk);
  }
  return checksum;
}

class Shard {
 public:
  Shard(const Path& path, std::span<const WriteItem> items)
      : file_(std::make_shared<const File>(File::create(path))), items_(items) {
    for (const WriteItem& item : items) {
      for (const TensorInfo& info : item.tensors) {
        StoredTensor& tensor = tensors_.emplace_back();
        static_cast<TensorInfo&>(tensor) = info;
        tensor.file = file_;
      }
    }
    // The format allows no padding between tensors. Those whose sizes have the most factors of two
    // go first, which aligns each as well as its own size is.
    std::vector<StoredTensor*> order(tensors_.size());
    std::iota(order.begin(), order.end(), tensors_.data());
    std::ranges::stable_sort(order, std::greater{}, [](const StoredTensor* tensor) {
      return std::countr_zero(static_cast<std::uint64_t>(tensor->bytes) | 512);
    });
    int64_t end = 0;
    for (StoredTensor* tensor : order) tensor->offset = std::exchange(end, end + tensor->bytes);
    start_ = std::ssize(header());
    for (StoredTensor& tensor : tensors_) tensor.offset += start_;
  }

  void write(const std::function<void(int64_t)>& advance) {
    std::span<StoredTensor> remaining(tensors_);
    for (const WriteItem& item : items_) {
      const auto tensors = remaining.first(item.tensors.size());
      remaining = remaining.subspan(tensors.size());
      std::atomic<int64_t> written = 0;
      item.produce([&](std::size_t index, int64_t first, std::span<const std::byte> bytes) {
        file_->write(tensors[index].offset + first, bytes);
        written += std::ssize(bytes);
      });
      if (written != bytes_of(item)) {
        fail(tensors.front().where(), ": wrote ", written.load(), " bytes, expected ",
             bytes_of(item));
      }
      // Pieces arrive in any order, so the checksum is of what is read back, while it is in the
      // cache.
      for (StoredTensor& tensor : tensors) tensor.checksum = stream(tensor, [](auto...) {});
      advance(written);
    }
    const std::string text = header();
    file_->write(0, std::as_bytes(std::span(text)));
    file_->sync();
  }

 private:
  // Its length does not depend on the checksums.
  [[nodiscard]] std::string header() const {
    Json json = {{"__metadata__", {{"format", "pt"}}}};
    for (const StoredTensor& tensor : tensors_) {
      const int64_t begin = tensor.offset - start_;
      json[tensor.name] = {{"dtype", tensor.type},
                           {"shape", tensor.shape},
                           {"data_offsets", {begin, begin + tensor.bytes}}};
      json["__metadata__"][kChecksumPrefix + tensor.name] =
          concat(std::hex, std::setw(8), std::setfill('0'), tensor.checksum.value_or(0));
    }
    std::string text = json.dump();
    text.resize(round_up(8 + std::ssize(text), kHeaderAlignment) - 8, ' ');
    const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{text.size()});
    return std::string(length.begin(), length.end()) + text;
  }

  std::shared_ptr<const File> file_;
  std::span<const WriteItem> items_;
  std::vector<StoredTensor> tensors_;
  int64_t start_ = 0;
};

}  // namespace

WriteItem copy_of(const StoredTensor& tensor) {
  return {{static_cast<const TensorInfo&>(tensor)}, [tensor](const TensorSink& sink) {
            tensor.require_checksum(
                stream(tensor, [&](int64_t first, auto bytes) { sink(0, first, bytes); }));
          }};
}

void write_shards(const Path& folder, const std::vector<WriteItem>& items, const Progress& progress,
                  const ShardOptions& options) {
  std::vector<std::span<const WriteItem>> shards;
  int64_t total = 0;
  int64_t in_shard = 0;
  for (const WriteItem& item : items) {
    if (shards.empty() || (in_shard > 0 && in_shard + bytes_of(item) > options.shard_bytes)) {
      shards.emplace_back(&item, 0);
      in_shard = 0;
    }
    shards.back() = {shards.back().data(), shards.back().size() + 1};
    in_shard += bytes_of(item);
    total += bytes_of(item);
  }
  if (const auto free = std::filesystem::space(folder).available; free < std::uintmax_t(total)) {
    fail(folder.parent_path().string(), ": found ", free, " bytes free on the disk, expected ",
         total);
  }

  const bool has_index = shards.size() > 1 || options.always_index;
  Json weight_map;
  int64_t done = 0;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const std::string name = !has_index
                                 ? kSingleFile
                                 : concat("model-", std::setfill('0'), std::setw(5), i + 1, "-of-",
                                          std::setw(5), shards.size(), ".safetensors");
    for (const WriteItem& item : shards[i]) {
      for (const TensorInfo& tensor : item.tensors) {
        if (weight_map.contains(tensor.name)) fail(tensor.name, ": would be written twice");
        weight_map[tensor.name] = name;
      }
    }
    Shard(folder / name, shards[i]).write([&](int64_t bytes) {
      done += bytes;
      if (progress) progress(done, total);
    });
  }
  if (has_index) {
    write_text(folder / kIndexFile,
               json_text({{"metadata", {{"total_size", total}}}, {"weight_map", weight_map}}));
  }
}

}  // namespace moeq

#include "io/shard_writer.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/buffer.hpp"
#include "core/crc32c.hpp"
#include "core/error.hpp"
#include "core/parallel.hpp"
#include "io/json.hpp"
#include "quant/activations.hpp"

namespace moeq {
namespace {

constexpr int64_t kChunkBytes = int64_t{1} << 20;
constexpr int64_t kHeaderAlignment = 4096;
constexpr int64_t kRoundBytesPerThread = int64_t{32} << 20;
constexpr int64_t kMaxRoundBytes = int64_t{384} << 20;
// Smaller tensors wait for the end, and go to the disk together with their neighbours.
constexpr int64_t kLeastSyncBytes = int64_t{256} << 10;

int64_t bytes_of(const WriteItem& item) {
  int64_t bytes = 0;
  for (const TensorInfo& tensor : item.tensors) bytes += tensor.bytes;
  return bytes;
}

// Calls use(first byte, room) for each piece of so many bytes.
template <class Use>
void in_chunks(int64_t bytes, const Use& use) {
  const Buffer buffer = host_buffer(std::min(bytes, kChunkBytes));
  for (int64_t first = 0; first < bytes; first += kChunkBytes) {
    use(first, std::span(buffer.get(), std::min(kChunkBytes, bytes - first)));
  }
}

// Only the types of a model's float weights are looked into.
bool all_finite(const StoredTensor& tensor, std::span<const std::byte> bytes) {
  const auto dtype = std::ranges::find_if(kFloatTypes, [&](DType each) { return tensor.is(each); });
  if (dtype == kFloatTypes.end()) return true;
  const int64_t size = dtype_bytes(*dtype);
  std::array<float, 2048> room{};
  while (!bytes.empty()) {
    const auto values = std::span(room).first(std::min(room.size(), bytes.size() / size));
    widen(bytes.data(), *dtype, values);
    if (!std::isfinite(largest_magnitude(values))) return false;
    bytes = bytes.subspan(values.size() * size);
  }
  return true;
}

}  // namespace

struct PlacedTensor : TensorInfo {
  int64_t offset = 0;
  std::optional<std::uint32_t> checksum;  // Once all its bytes are written.
};

class ShardFile {
 public:
  ShardFile(const Path& path, std::span<const WriteItem> items, const ShardOptions& options)
      : file_(File::reopen(path)), items_(items), options_(options), notes_(items.size()) {
    for (const WriteItem& item : items) {
      first_tensors_.push_back(tensors_.size());
      for (const TensorInfo& info : item.tensors) tensors_.push_back({info});
    }
    first_tensors_.push_back(tensors_.size());
    // The format allows no padding between tensors. Those whose sizes have the most factors of two
    // go first, which aligns each as well as its own size is.
    std::vector<PlacedTensor*> order(tensors_.size());
    std::iota(order.begin(), order.end(), tensors_.data());
    std::ranges::stable_sort(order, std::greater{}, [](const PlacedTensor* tensor) {
      return std::countr_zero(static_cast<std::uint64_t>(tensor->bytes) | 512);
    });
    int64_t end = 0;
    for (PlacedTensor* tensor : order) tensor->offset = std::exchange(end, end + tensor->bytes);
    start_ = std::ssize(header());
    for (PlacedTensor& tensor : tensors_) tensor.offset += start_;
  }

  // Items go in rounds, after each of which the calling thread reports. Where a round has work for
  // all threads, each takes whole items, so that one reads or writes while the others compute.
  // Otherwise they share each item. Either way no more than a round is in memory.
  void write(std::size_t first_item, std::size_t end_item,
             const std::function<void(int64_t)>& advance) {
    const int64_t threads = thread_count();
    const int64_t limit = std::min(threads * kRoundBytesPerThread, kMaxRoundBytes);
    for (std::size_t first = first_item, end = first; first < end_item; first = end) {
      int64_t bytes = 0;
      int64_t largest = 0;
      for (; end < end_item; ++end) {
        const int64_t next = bytes_of(items_[end]);
        if (end > first && bytes + next > limit) break;
        bytes += next;
        largest = std::max(largest, next);
      }
      try {
        if (bytes >= threads * largest) {
          parallel_for(static_cast<int64_t>(end - first),
                       [&](int64_t i) { write_item(first + i); });
        } else {
          for (std::size_t index = first; index < end; ++index) write_item(index);
        }
      } catch (const FileError&) {
        record(first, end);
        throw;
      }
      record(first, end);
      advance(bytes);
    }
  }

  // Whether an earlier run has written all its tensors, in which case they get their checksums.
  [[nodiscard]] bool recover(std::size_t index) {
    const auto tensors = tensors_of(index, index + 1);
    const auto is_intact = [&](const PlacedTensor& tensor) {
      if (tensor.checksum) return true;
      const auto checksum = options_.journal->earlier_checksum(tensor.name);
      return checksum && tensor.offset + tensor.bytes <= file_.size() &&
             checksum_in_file(tensor) == *checksum;
    };
    if (options_.journal == nullptr || !std::ranges::all_of(tensors, is_intact)) return false;
    for (PlacedTensor& tensor : tensors)
      tensor.checksum = options_.journal->earlier_checksum(tensor.name);
    return true;
  }

  void finish() {
    const std::string text = header();
    file_.write(0, std::as_bytes(std::span(text)));
    file_.sync();
  }

 private:
  std::span<PlacedTensor> tensors_of(std::size_t first_item, std::size_t end_item) {
    return std::span(tensors_).first(first_tensors_[end_item]).subspan(first_tensors_[first_item]);
  }

  // Those of these items' tensors that are written.
  void record(std::size_t first_item, std::size_t end_item) {
    if (options_.journal == nullptr) return;
    std::map<std::string, std::uint32_t> checksums;
    for (const PlacedTensor& tensor : tensors_of(first_item, end_item)) {
      if (tensor.checksum) checksums.emplace(tensor.name, *tensor.checksum);
    }
    options_.journal->add(checksums);
  }

  [[nodiscard]] std::uint32_t checksum_in_file(const PlacedTensor& tensor) const {
    std::uint32_t checksum = 0;
    in_chunks(tensor.bytes, [&](int64_t first, std::span<std::byte> chunk) {
      file_.read(tensor.offset + first, chunk);
      checksum = crc32c(chunk, checksum);
    });
    return checksum;
  }

  void write_item(std::size_t index) {
    const WriteItem& item = items_[index];
    const auto tensors = tensors_of(index, index + 1);
    if (recover(index)) return complete_note(index);
    std::atomic<int64_t> written = 0;
    // They count only once the item is made, since its source's checksum comes last.
    std::vector<std::optional<std::uint32_t>> checksums(tensors.size());
    item.produce([&](std::size_t place, int64_t first, std::span<const std::byte> bytes) {
      const PlacedTensor& tensor = tensors[place];
      file_.write(tensor.offset + first, bytes);
      if (std::ssize(bytes) == tensor.bytes) checksums[place] = crc32c(bytes);
      if (item.note && place == 0 && checksums[0]) notes_[index] = item.note->make(bytes);
      written += std::ssize(bytes);
    });
    if (written != bytes_of(item)) {
      fail(file_.path().string(), ": ", tensors.front().name, ": wrote ", written.load(),
           " bytes, expected ", bytes_of(item));
    }
    for (std::size_t place = 0; place < tensors.size(); ++place) {
      PlacedTensor& tensor = tensors[place];
      // Pieces arrive in any order, so their checksum is of what is read back, while it is in the
      // cache.
      tensor.checksum = checksums[place] ? checksums[place] : checksum_in_file(tensor);
      if (tensor.bytes >= kLeastSyncBytes) file_.start_sync(tensor.offset, tensor.bytes);
    }
    complete_note(index);
  }

  // From the file, unless its tensor has just passed by in one piece.
  void complete_note(std::size_t index) {
    const std::optional<TensorNote>& note = items_[index].note;
    if (!note || !notes_[index].empty()) return;
    const PlacedTensor& tensor = tensors_[first_tensors_[index]];
    std::vector<std::byte> bytes(tensor.bytes);
    file_.read(tensor.offset, bytes);
    notes_[index] = note->make(bytes);
  }

  // Its length does not depend on the checksums.
  [[nodiscard]] std::string header() const {
    Json json = {{"__metadata__", options_.metadata}};
    json["__metadata__"]["format"] = "pt";
    for (const PlacedTensor& tensor : tensors_) {
      const int64_t begin = tensor.offset - start_;
      json[tensor.name] = {{"dtype", tensor.type},
                           {"shape", tensor.shape},
                           {"data_offsets", {begin, begin + tensor.bytes}}};
      json["__metadata__"][kChecksumPrefix + tensor.name] =
          checksum_text(tensor.checksum.value_or(0));
    }
    for (std::size_t index = 0; index < items_.size(); ++index) {
      if (const std::optional<TensorNote>& note = items_[index].note) {
        std::string value = notes_[index];
        value.resize(note->length, '0');
        json["__metadata__"][note->key] = value;
      }
    }
    std::string text = json.dump();
    text.resize(round_up(8 + std::ssize(text), kHeaderAlignment) - 8, ' ');
    const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{text.size()});
    return std::string(length.begin(), length.end()) + text;
  }

  File file_;
  std::span<const WriteItem> items_;
  const ShardOptions& options_;
  std::vector<std::string> notes_;  // Of each item, once it is written.
  std::vector<PlacedTensor> tensors_;
  std::vector<std::size_t> first_tensors_;  // Of each item, and the end.
  int64_t start_ = 0;
};

WriteItem copy_of(const StoredTensor& tensor) {
  return {{static_cast<const TensorInfo&>(tensor)}, [tensor](const TensorSink& sink) {
            bool finite = true;
            TensorStream stream(tensor);
            in_chunks(tensor.bytes, [&](int64_t first, std::span<std::byte> chunk) {
              stream.read(chunk);
              finite = finite && (tensor.is_bound() || all_finite(tensor, chunk));
              sink(0, first, chunk);
            });
            if (!finite) fail(tensor.where(), ": found NaN or Inf, expected finite values");
          }};
}

struct ShardWriter::Shard {
  std::size_t first = 0;  // Of the items.
  std::size_t end = 0;
  std::string name;
  std::unique_ptr<ShardFile> file;  // Only while it is written, since descriptors are few.
};

ShardWriter::ShardWriter(Path folder, std::span<const WriteItem> items, Progress progress,
                         ShardOptions options)
    : folder_(std::move(folder)),
      items_(items),
      progress_(std::move(progress)),
      options_(std::move(options)) {
  int64_t in_shard = 0;
  int64_t needed = 0;
  for (std::size_t index = 0; index < items.size(); ++index) {
    const int64_t bytes = bytes_of(items[index]);
    if (shards_.empty() || (in_shard > 0 && in_shard + bytes > options_.shard_bytes)) {
      shards_.push_back({.first = index});
      in_shard = 0;
    }
    shards_.back().end = index + 1;
    in_shard += bytes;
    total_bytes_ += bytes;
    for (const TensorInfo& tensor : items[index].tensors) {
      if (options_.journal == nullptr || !options_.journal->earlier_checksum(tensor.name)) {
        needed += tensor.bytes;
      }
    }
  }
  if (const auto free = std::filesystem::space(folder_).available; free < std::uintmax_t(needed)) {
    fail(folder_.parent_path().string(), ": found ", free, " bytes free on the disk, expected ",
         needed);
  }
  options_.always_index = options_.always_index || shards_.size() > 1;
  for (std::size_t number = 1; Shard& shard : shards_) {
    shard.name = !options_.always_index ? kSingleFile
                                        : concat("model-", padded(number++, 5), "-of-",
                                                 padded(shards_.size(), 5), ".safetensors");
    for (const WriteItem& item : items.first(shard.end).subspan(shard.first)) {
      for (const TensorInfo& tensor : item.tensors) {
        if (weight_map_.contains(tensor.name)) fail(tensor.name, ": would be written twice");
        weight_map_[tensor.name] = shard.name;
      }
    }
  }
}

ShardWriter::~ShardWriter() = default;

ShardWriter::Shard& ShardWriter::opened_shard_of(std::size_t item) {
  Shard& shard = *std::ranges::upper_bound(shards_, item, {}, &Shard::end);
  if (!shard.file) {
    shard.file = std::make_unique<ShardFile>(
        folder_ / shard.name, items_.first(shard.end).subspan(shard.first), options_);
  }
  return shard;
}

bool ShardWriter::has_all_until(std::size_t end) {
  for (std::size_t item = next_item_; item < end; ++item) {
    const Shard& shard = opened_shard_of(item);
    if (!shard.file->recover(item - shard.first)) return false;
  }
  return true;
}

void ShardWriter::write_until(std::size_t end) {
  while (next_item_ < end) {
    Shard& shard = opened_shard_of(next_item_);
    const std::size_t stop = std::min(end, shard.end);
    shard.file->write(next_item_ - shard.first, stop - shard.first, [&](int64_t bytes) {
      done_bytes_ += bytes;
      if (progress_) progress_(done_bytes_, total_bytes_);
    });
    next_item_ = stop;
    if (stop == shard.end) std::exchange(shard.file, nullptr)->finish();
  }
}

void ShardWriter::finish() {
  write_until(items_.size());
  if (!options_.always_index) return;
  write_text(folder_ / kIndexFile, json_text({{"metadata", {{"total_size", total_bytes_}}},
                                              {"weight_map", weight_map_}}));
}

}  // namespace moeq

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
  void write(const std::function<void(int64_t)>& advance) {
    const bool in_order = options_.in_order;
    const int64_t threads = thread_count();
    const int64_t limit = in_order ? 0 : std::min(threads * kRoundBytesPerThread, kMaxRoundBytes);
    for (std::size_t first = 0, end = 0; first < items_.size(); first = end) {
      int64_t bytes = 0;
      int64_t largest = 0;
      for (; end < items_.size(); ++end) {
        const int64_t next = bytes_of(items_[end]);
        if (end > first && bytes + next > limit) break;
        bytes += next;
        largest = std::max(largest, next);
      }
      try {
        if (!in_order && bytes >= threads * largest) {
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

  // Whether an earlier run has written them all, in which case they get their checksums.
  [[nodiscard]] bool recover(std::span<PlacedTensor> tensors) const {
    const auto is_intact = [&](const PlacedTensor& tensor) {
      const auto checksum = options_.journal->earlier_checksum(tensor.name);
      return checksum && tensor.offset + tensor.bytes <= file_.size() &&
             checksum_in_file(tensor) == *checksum;
    };
    if (options_.journal == nullptr || !std::ranges::all_of(tensors, is_intact)) return false;
    for (PlacedTensor& tensor : tensors)
      tensor.checksum = options_.journal->earlier_checksum(tensor.name);
    return true;
  }

  void write_item(std::size_t index) {
    const WriteItem& item = items_[index];
    const auto tensors = tensors_of(index, index + 1);
    if (recover(tensors)) return complete_note(index);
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

}  // namespace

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

void write_shards(const Path& folder, const std::vector<WriteItem>& items, const Progress& progress,
                  const ShardOptions& options) {
  std::vector<std::span<const WriteItem>> shards;
  int64_t total = 0;
  int64_t in_shard = 0;
  int64_t needed = 0;
  for (const WriteItem& item : items) {
    if (shards.empty() || (in_shard > 0 && in_shard + bytes_of(item) > options.shard_bytes)) {
      shards.emplace_back(&item, 0);
      in_shard = 0;
    }
    shards.back() = {shards.back().data(), shards.back().size() + 1};
    in_shard += bytes_of(item);
    total += bytes_of(item);
    for (const TensorInfo& tensor : item.tensors) {
      if (options.journal == nullptr || !options.journal->earlier_checksum(tensor.name)) {
        needed += tensor.bytes;
      }
    }
  }
  if (const auto free = std::filesystem::space(folder).available; free < std::uintmax_t(needed)) {
    fail(folder.parent_path().string(), ": found ", free, " bytes free on the disk, expected ",
         needed);
  }

  const bool has_index = shards.size() > 1 || options.always_index;
  Json weight_map;
  int64_t done = 0;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const std::string name = !has_index ? kSingleFile
                                        : concat("model-", padded(i + 1, 5), "-of-",
                                                 padded(shards.size(), 5), ".safetensors");
    for (const WriteItem& item : shards[i]) {
      for (const TensorInfo& tensor : item.tensors) {
        if (weight_map.contains(tensor.name)) fail(tensor.name, ": would be written twice");
        weight_map[tensor.name] = name;
      }
    }
    ShardFile(folder / name, shards[i], options).write([&](int64_t bytes) {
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

#include "io/safetensors.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <charconv>
#include <cstring>
#include <mutex>
#include <numeric>

#include "core/crc32c.hpp"
#include "core/error.hpp"
#include "core/parallel.hpp"
#include "io/json.hpp"

namespace moeq {
namespace {

static_assert(std::endian::native == std::endian::little, "the files' bytes are used as they are");

constexpr int64_t kMaxTensorBits = int64_t{1} << 50;
constexpr const char* kMetadata = "__metadata__";
// A part this large is still in the cache when its checksum is taken.
constexpr int64_t kPartBytes = 768 << 10;

const char* type_of(DType dtype) {
  constexpr std::array kNames = {"BF16", "F16", "F32", "F8_E4M3", "I8", "U8", "I32", "I64"};
  return kNames.at(static_cast<std::size_t>(dtype));
}

int64_t bits_of(const std::string& type) {
  static const std::map<std::string, int> kBits = {
      {"F4", 4},          {"F6_E2M3", 6},    {"F6_E3M2", 6}, {"BOOL", 8},    {"U8", 8},
      {"I8", 8},          {"F8_E4M3", 8},    {"F8_E5M2", 8}, {"F8_E8M0", 8}, {"I16", 16},
      {"U16", 16},        {"F16", 16},       {"BF16", 16},   {"I32", 32},    {"U32", 32},
      {"F32", 32},        {"I64", 64},       {"U64", 64},    {"F64", 64},    {"C64", 64},
      {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}};
  const auto found = kBits.find(type);
  if (found == kBits.end())
    fail("found the dtype ", excerpt(type), ", expected one of safetensors'");
  return found->second;
}

void parse_entry(const Json& entry, StoredTensor& tensor) {
  tensor.type = string_at(entry, "dtype");
  if (!member(entry, "shape").is_array()) fail("found no shape, expected a list of sizes");
  tensor.shape = integers_at(entry, "shape", 0, kMaxTensorBits);
  int64_t bits = bits_of(tensor.type);
  for (const int64_t size : tensor.shape) {
    if (size != 0 && bits > kMaxTensorBits / size) {
      fail("found the shape ", excerpt(tensor.shape), ", expected a tensor under 128 TiB");
    }
    bits *= size;
  }
  if (bits % 8 != 0) {
    fail("found ", tensor.type, " ", excerpt(tensor.shape), ", expected a whole number of bytes");
  }
  tensor.bytes = bits / 8;
  const auto offsets = integers_at(entry, "data_offsets", 0, kMaxTensorBits);
  if (offsets.size() != 2 || offsets[1] - offsets[0] != tensor.bytes) {
    fail("found the offsets ", excerpt(offsets), ", expected a range of ", tensor.bytes,
         " bytes for ", tensor.type, " ", excerpt(tensor.shape));
  }
  tensor.offset += offsets[0];
}

std::optional<std::uint32_t> parse_checksum(const Json& metadata, const std::string& name) {
  const std::string key = kChecksumPrefix + name;
  if (member(metadata, key).is_null()) return std::nullopt;
  const std::string text = string_at(metadata, key);
  std::uint32_t value = 0;
  if (text.size() != 8 ||
      std::from_chars(text.data(), text.data() + 8, value, 16).ptr != text.data() + 8) {
    fail("found the checksum ", excerpt(text), ", expected 8 hexadecimal digits");
  }
  return value;
}

int64_t header_bytes(const SourceFile& file) {
  std::array<char, 8> start{};
  file.read(0, std::as_writable_bytes(std::span(start)));
  const std::string where = file.path().string();
  if (std::string_view(start.data(), start.size()) == "version ") {
    fail(where, ": found a Git LFS pointer, expected the weights; run `git lfs pull`");
  }
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), sizeof(length));
  if (length > kMaxJsonBytes) {
    fail(where, ": not a safetensors file: found a header of ", length, " bytes, expected at most ",
         kMaxJsonBytes);
  }
  return static_cast<int64_t>(length);
}

// What the safetensors library refuses must not pass `moeq verify`, and then fail in transformers.
Json parse_header(const std::string& text) {
  if (text.starts_with("\xEF\xBB\xBF"))
    fail("found a byte-order mark, expected a header of plain JSON");
  // The parser would take it for the end.
  if (text.find('\0') != text.npos) fail("found a zero byte, expected a header padded with spaces");
  Json header = parse_json_object(text);
  if (!member(header, kMetadata).is_null()) {
    const Json& metadata = object_at(header, kMetadata);
    for (const auto& item : metadata.items()) {
      if (!item.value().is_string()) {
        fail(kMetadata, ": ", excerpt(item.key()), ": found ", excerpt(item.value()),
             ", expected a string");
      }
    }
  }
  return header;
}

void require_exact_cover(const std::map<std::string, StoredTensor>& tensors, int64_t start,
                         const SourceFile& file, bool has_values) {
  std::vector<const StoredTensor*> by_offset;
  by_offset.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) by_offset.push_back(&tensor);
  std::ranges::sort(by_offset, {},
                    [](auto* tensor) { return std::pair(tensor->offset, tensor->bytes); });
  int64_t end = start;
  for (const StoredTensor* tensor : by_offset) {
    if (tensor->offset != end) {
      fail(tensor->where(), ": ",
           tensor->offset < end ? "overlaps another tensor" : "follows a gap",
           ": found it at byte ", tensor->offset, ", expected ", end);
    }
    end += tensor->bytes;
  }
  if (has_values && file.size() != end) {
    fail(file.path().string(), ": ", file.size() < end ? "truncated" : "too long", ": found ",
         file.size(), " bytes, expected ", end);
  }
}

void require_values(const StoredTensor& tensor) {
  if (tensor.has_values) return;
  throw ValuesNeeded(printable(concat(tensor.where(), ": found ", kHeadersOnlyFile,
                                      " beside it, expected a folder with whole files")));
}

std::map<std::string, std::string> without_checksums(const Json& metadata) {
  std::map<std::string, std::string> result;
  for (const auto& item : metadata.items()) {
    if (!item.key().starts_with(kChecksumPrefix)) result.emplace(item.key(), item.value());
  }
  return result;
}

}  // namespace

// Where a tensor with a checksum lies, and whether that has been found right.
class ChecksumGuard {
 public:
  ChecksumGuard(int64_t offset, int64_t bytes, std::uint32_t expected)
      : offset_(offset), bytes_(bytes), expected_(expected) {}

  void require(const StoredTensor& view, std::uint32_t found) {
    if (found != expected_) {
      fail(view.where(), ": damaged: found the checksum ", checksum_text(found), ", expected ",
           checksum_text(expected_));
    }
    is_checked_ = true;
  }

  void check_once(const StoredTensor& view) {
    const std::scoped_lock lock(mutex_);
    if (is_checked_) return;
    std::vector<std::byte> room(std::min(kPartBytes, bytes_));
    std::uint32_t checksum = 0;
    for (int64_t first = 0; first < bytes_; first += kPartBytes) {
      const std::span part = std::span(room).first(std::min(kPartBytes, bytes_ - first));
      view.file->read(offset_ + first, part);
      checksum = crc32c(part, checksum);
    }
    require(view, checksum);
  }

 private:
  int64_t offset_;
  int64_t bytes_;
  std::uint32_t expected_;
  std::mutex mutex_;
  std::atomic<bool> is_checked_ = false;
};

std::string checksum_text(std::uint32_t checksum) { return padded(checksum, 8, 16); }

void check_tensor_name(const std::string& name) {
  if (name.size() > kMaxTensorNameLength) {
    fail("found the tensor ", excerpt(name), ", expected a name of at most ", kMaxTensorNameLength,
         " characters");
  }
}

TensorInfo::TensorInfo(std::string name, DType dtype, Shape shape)
    : name(std::move(name)),
      type(type_of(dtype)),
      shape(std::move(shape)),
      bytes(std::accumulate(this->shape.begin(), this->shape.end(), dtype_bytes(dtype),
                            std::multiplies{})) {}

std::string StoredTensor::where() const {
  return concat(file->path().string(), ": ", stored_name.empty() ? name : stored_name);
}

bool StoredTensor::is(DType dtype) const { return type == type_of(dtype); }

DType StoredTensor::require_dtype(const std::vector<DType>& allowed) const {
  std::string names;
  for (const DType dtype : allowed) {
    if (is(dtype)) return dtype;
    names += concat(names.empty() ? "" : " or ", type_of(dtype));
  }
  fail(where(), ": found the dtype ", type, ", expected ", names);
}

void StoredTensor::require_shape(const Shape& expected) const {
  if (shape != expected) {
    fail(where(), ": found the shape ", shape_text(shape), ", expected ", shape_text(expected),
         stored_columns > 0 ? ", both transposed" : "");
  }
}

void StoredTensor::require_intact() const {
  require_values(*this);
  if (guard != nullptr) guard->check_once(*this);
}

void StoredTensor::read(int64_t first_byte, std::span<std::byte> target) const {
  if (checksum && first_byte == 0 && std::ssize(target) == bytes) {
    TensorStream(*this).read(target);
    return;
  }
  require_intact();
  peek(first_byte, target);
}

void StoredTensor::read_whole(std::span<std::byte> target) const {
  if (!checksum) require_intact();
  // Large enough for a transpose's strips to be long.
  const int64_t piece_bytes = stored_columns == 0 ? 5 * kPartBytes : int64_t{32} << 20;
  std::vector<std::uint32_t> checksums(ceil_div(bytes, piece_bytes));
  const auto piece = [&](int64_t index) {
    return target.subspan(index * piece_bytes,
                          std::min(piece_bytes, bytes - (index * piece_bytes)));
  };
  parallel_for(std::ssize(checksums), [&](int64_t index) {
    peek(index * piece_bytes, piece(index));
    if (checksum) checksums[index] = crc32c(piece(index));
  });
  if (!checksum) return;
  std::uint32_t found = 0;
  for (int64_t index = 0; index < std::ssize(checksums); ++index) {
    found = crc32c_of_both(found, checksums[index], std::ssize(piece(index)));
  }
  guard->require(*this, found);
}

void StoredTensor::peek(int64_t first_byte, std::span<std::byte> target) const {
  require_values(*this);
  if (first_byte + std::ssize(target) > bytes) {
    fail(where(), ": found ", bytes, " bytes, expected at least ", first_byte + std::ssize(target));
  }
  if (stored_columns == 0 || target.empty()) {
    file->read(offset + first_byte, target);
    return;
  }
  // The rows that the range touches are a strip of the file's columns.
  const int64_t size = bits_of(type) / 8;
  const int64_t row_bytes = shape[1] * size;
  const int64_t first_row = first_byte / row_bytes;
  const int64_t rows = ceil_div(first_byte + std::ssize(target), row_bytes) - first_row;
  std::vector<std::byte> strip(rows * row_bytes);
  file->read(offset + (first_row * size), strip, shape[1], stored_columns * size);
  std::vector<std::byte> whole_rows(strip.size());
  transpose(strip.data(), shape[1], rows, size, whole_rows.data(), shape[1]);
  std::copy_n(whole_rows.begin() + (first_byte % row_bytes), target.size(), target.begin());
}

StoredTensor StoredTensor::transposed(int64_t first, int64_t count) const {
  if (shape.empty() || shape.size() > 2 || bytes == 0 || bits_of(type) % 8 != 0) {
    fail(where(), ": found ", type, " ", shape_text(shape), ", expected a matrix or a vector");
  }
  StoredTensor view = *this;
  view.checksum.reset();
  view.offset += first * bits_of(type) / 8;
  view.bytes = bytes / shape.back() * count;
  view.shape = shape.size() == 1 ? Shape{count} : Shape{count, shape[0]};
  view.stored_columns = shape.size() == 1 ? 0 : shape[1];
  return view;
}

std::vector<float> StoredTensor::read_floats(int64_t first, int64_t count) const {
  const DType dtype = require_dtype(kFloatTypes);
  const auto raw = read_elements<std::byte>(first * dtype_bytes(dtype), count * dtype_bytes(dtype));
  std::vector<float> values(count);
  widen(raw.data(), dtype, values);
  return values;
}

float StoredTensor::read_scale(int64_t index) const {
  require_dtype(kFloatTypes);
  return has_values ? read_floats(index, 1)[0] : 1;
}

void TensorStream::read(std::span<std::byte> piece) {
  if (!tensor_.checksum) {
    tensor_.read(std::exchange(position_, position_ + std::ssize(piece)), piece);
    return;
  }
  while (!piece.empty()) {
    const std::span part = piece.first(std::min(kPartBytes, std::ssize(piece)));
    tensor_.peek(position_, part);
    checksum_ = crc32c(part, checksum_);
    position_ += std::ssize(part);
    piece = piece.subspan(part.size());
  }
  if (position_ == tensor_.bytes) tensor_.guard->require(tensor_, checksum_);
}

bool are_equal(const StoredTensor& first, const StoredTensor& second) {
  if (first.type != second.type || first.shape != second.shape) return false;
  for (int64_t start = 0; first.has_values && start < first.bytes; start += kPartBytes) {
    const int64_t count = std::min(kPartBytes, first.bytes - start);
    if (first.read_elements<char>(start, count) != second.read_elements<char>(start, count)) {
      return false;
    }
  }
  return true;
}

SafetensorsFile read_safetensors(const Path& path) {
  const auto file = std::make_shared<const SourceFile>(path);
  std::string text(header_bytes(*file), '\0');
  file->read(8, std::as_writable_bytes(std::span(text)));
  const int64_t start = 8 + std::ssize(text);
  const Json header = in_context(path.string(), [&] { return parse_header(text); });
  const auto metadata = std::make_shared<const std::map<std::string, std::string>>(
      without_checksums(member(header, kMetadata)));
  const bool has_values = !exists(path.parent_path() / kHeadersOnlyFile);

  std::map<std::string, StoredTensor> tensors;
  for (const auto& item : header.items()) {
    if (item.key() == kMetadata) continue;
    in_context(path.string(), [&] { check_tensor_name(item.key()); });
    StoredTensor& tensor = tensors[item.key()];
    tensor.name = item.key();
    tensor.file = file;
    tensor.metadata = metadata;
    tensor.offset = start;
    tensor.has_values = has_values;
    in_context(tensor.where(), [&] {
      parse_entry(item.value(), tensor);
      tensor.checksum = parse_checksum(member(header, kMetadata), tensor.name);
    });
    if (tensor.checksum) {
      tensor.guard = std::make_shared<ChecksumGuard>(tensor.offset, tensor.bytes, *tensor.checksum);
    }
  }
  require_exact_cover(tensors, start, *file, has_values);
  return {file, std::move(tensors)};
}

}  // namespace moeq

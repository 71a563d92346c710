// The safetensors container: an 8-byte length, a JSON header of that length, and the tensors'
// bytes.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/tensor.hpp"
#include "io/source_file.hpp"

namespace moeq {

inline constexpr const char* kSingleFile = "model.safetensors";
inline constexpr const char* kIndexFile = "model.safetensors.index.json";
// In a folder that has a file of this name, every shard ends with its header. That is enough to
// judge a model before its weights are downloaded.
inline constexpr const char* kHeadersOnlyFile = ".moeq-headers-only";
inline constexpr const char* kChecksumPrefix = "crc32c:";
inline constexpr std::size_t kMaxTensorNameLength = 512;
inline constexpr std::size_t kMaxTensors = 1'000'000;  // Of a checkpoint.

std::string checksum_text(std::uint32_t checksum);
void check_tensor_name(const std::string& name);

struct TensorInfo {
  TensorInfo() = default;
  TensorInfo(std::string name, DType dtype, Shape shape);

  std::string name;
  std::string type;  // As the format spells it. Tensors that are only copied may have any.
  Shape shape;
  int64_t bytes = 0;
};

// From reading a tensor of which only the header is there. It is no refusal of the checkpoint.
class ValuesNeeded : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class ChecksumGuard;

// A tensor in an open file.
struct StoredTensor : TensorInfo {
  // "file: tensor", for messages.
  [[nodiscard]] std::string where() const;

  [[nodiscard]] bool is(DType dtype) const;
  // Whether it is one end of a range, which is infinite where that is open.
  [[nodiscard]] bool is_bound() const {
    return shape.empty() && (name.ends_with("_min") || name.ends_with("_max"));
  }
  // Returns the tensor's dtype, and refuses one that is not listed.
  DType require_dtype(const std::vector<DType>& allowed) const;  // NOLINT(*-nodiscard)
  void require_shape(const Shape& expected) const;
  // Reads the whole tensor once, if the file has a checksum of it.
  void require_intact() const;

  // The first read of any part requires that.
  void read(int64_t first_byte, std::span<std::byte> target) const;
  // All of it, on all cores.
  void read_whole(std::span<std::byte> target) const;
  // Without that check, for a few bytes that only describe what a later read will check.
  void peek(int64_t first_byte, std::span<std::byte> target) const;
  template <class T>
  [[nodiscard]] std::vector<T> read_elements(int64_t first, int64_t count) const {
    std::vector<T> values(count);
    read(first * int64_t{sizeof(T)}, std::as_writable_bytes(std::span(values)));
    return values;
  }
  // Of a bf16, fp16 or fp32 tensor.
  [[nodiscard]] std::vector<float> read_floats(int64_t first, int64_t count) const;
  // One that a reader takes when it opens a module. It is 1 where there are no values.
  [[nodiscard]] float read_scale(int64_t index) const;

  // The transpose of some of this matrix's columns, or a range of this vector.
  [[nodiscard]] StoredTensor transposed(int64_t first, int64_t count) const;

  std::shared_ptr<const SourceFile> file;
  // The file's, without the checksums.
  std::shared_ptr<const std::map<std::string, std::string>> metadata;
  int64_t stored_columns = 0;  // Of the matrix in the file, if this is a transpose.
  std::string stored_name;     // In the file, if that is not `name`.
  int64_t offset = 0;
  bool has_values = true;
  std::optional<std::uint32_t> checksum;  // Unless this is a part or a transpose.
  std::shared_ptr<ChecksumGuard> guard;   // Of the tensor in the file, which its views share.
};

// A tensor's bytes from first to last, each read once. The read that reaches the end throws if the
// checksum is wrong. The tensor must outlive the stream.
class TensorStream {
 public:
  explicit TensorStream(const StoredTensor& tensor) : tensor_(tensor) {}

  void read(std::span<std::byte> piece);

 private:
  const StoredTensor& tensor_;
  int64_t position_ = 0;
  std::uint32_t checksum_ = 0;
};

// In type, shape and every byte.
bool are_equal(const StoredTensor& first, const StoredTensor& second);

inline const std::vector<DType> kFloatTypes = {DType::BFloat16, DType::Float16, DType::Float32};

struct SafetensorsFile {
  std::shared_ptr<const SourceFile> file;
  std::map<std::string, StoredTensor> tensors;
};

// Checks that the tensors fill the file exactly, unless the folder has only headers.
SafetensorsFile read_safetensors(const Path& path);

}  // namespace moeq

#include "checkpoint/reader.hpp"

#include <algorithm>

#include "checkpoint/block_fp8_reader.hpp"
#include "checkpoint/compressed_tensors_reader.hpp"
#include "checkpoint/fastdeploy_reader.hpp"
#include "checkpoint/module_reader.hpp"
#include "checkpoint/packed_reader.hpp"
#include "checkpoint/paddle_names.hpp"
#include "core/crc32c.hpp"
#include "core/error.hpp"

namespace moeq {
namespace {

Path config_in(const Path& folder) {
  if (!is_directory(folder)) {
    fail(folder.string(), ": found ", exists(folder) ? "a file" : "nothing",
         ", expected a folder with config.json and safetensors files");
  }
  return folder / "config.json";
}

// TensorRT-LLM keeps its settings in a file of their own.
std::unique_ptr<Reader> open_without_settings(const Folder& folder) {
  if (has_fastdeploy_experts(folder)) {
    fail(folder.config_path.string(),
         ": found FastDeploy's quantized experts but no quantization_config, ",
         "expected mix_quant settings: only they tell the Hadamard block");
  }
  const Path path = folder.store.folder() / "hf_quant_config.json";
  if (!exists(path)) return std::make_unique<ModuleReader>(folder);
  const Json json = read_json_object(path);
  return in_context(path.string(), [&] {
    choice_at(object_at(json, "quantization"), "quant_algo", {"MIXED_PRECISION"});
    return open_tensorrt_w4afp8(folder, object_at(json, "quantization"));
  });
}

// Goes on from the checksum of the bytes before `first`, and returns the new one.
std::uint32_t read_checked(const StoredTensor& tensor, int64_t first, std::span<std::byte> target,
                           std::uint32_t checksum) {
  // In parts, so that each is still in the cache when its checksum is taken.
  constexpr std::size_t kPartBytes = 240 << 10;
  while (!target.empty()) {
    const std::span part = target.first(std::min(kPartBytes, target.size()));
    tensor.read(first, part);
    checksum = crc32c(part, checksum);
    first += std::ssize(part);
    target = target.subspan(part.size());
  }
  if (first == tensor.bytes) tensor.require_checksum(checksum);
  return checksum;
}

}  // namespace

void StoredBlock::read_packed(std::byte* block) const {
  if (packed == nullptr) {
    pack_block(matrices, layout(), block);
    return;
  }
  read_checked(*packed, 0, {block, block + packed->bytes}, 0);
  in_context(packed->where(), [&] { check_block(packed_layout, block); });
}

BlockStream::BlockStream(const StoredBlock& block) : block_(block) {
  const BlockLayout layout = block.layout();
  const auto has_order = [](const MatrixLayout& matrix) { return matrix.scheme.reordered; };
  if (block.packed == nullptr || std::ranges::any_of(layout.matrices, has_order)) {
    whole_ = host_buffer(layout.bytes);
    block.read_packed(whole_.get());
  }
}

void BlockStream::read(std::span<std::byte> piece) {
  if (whole_ != nullptr) {
    std::copy_n(whole_.get() + position_, piece.size(), piece.begin());
  } else {
    checksum_ = read_checked(*block_.packed, position_, piece, checksum_);
  }
  position_ += std::ssize(piece);
}

Folder::Folder(const Path& path)
    : config_path(config_in(path)),
      config(read_json_object(config_path)),
      shape(in_context(config_path.string(), [&] { return ModelShape(config); })),
      store(path) {
  // transformers would load that file's tensors beside the experts of another.
  in_context(config_path.string(), [&] {
    const char* file = exists(path / kSingleFile) ? kSingleFile : kIndexFile;
    choice_at(config, "transformers_weights", {file}, file);
  });
  show_under_torch_names(store, config, shape);
  if (member(config, "quantization_config").contains("quantization")) {
    mix_quant = in_context(config_path.string(), [&] { return MixQuant::parse(config); });
  }
}

std::unique_ptr<Reader> open_reader(const Folder& folder) {
  if (folder.mix_quant) return open_fastdeploy(folder, *folder.mix_quant);
  const Json* parent = &folder.config;
  std::string key = "quantization_config";
  if (member(*parent, key).is_null()) parent = &member(folder.config, "text_config");
  if (member(*parent, key).is_null()) {
    parent = &folder.config;
    key = "compression_config";
  }
  if (member(*parent, key).is_null()) return open_without_settings(folder);

  const std::string where = folder.config_path.string();
  const Json& settings = *in_context(where, [&] { return &object_at(*parent, key); });
  return in_context(concat(where, ": ", key), [&] {
    constexpr std::array kOpeners = {open_packed, open_compressed_tensors, open_block_fp8,
                                     open_tensorrt_w4afp8};
    // The oldest compressed-tensors files do not name their method.
    const auto fallback = settings.contains("config_groups")
                              ? std::optional<std::string>("compressed-tensors")
                              : std::nullopt;
    const auto method = choice_at(settings, "quant_method",
                                  {"moeq", "compressed-tensors", "fp8", "w4afp8"}, fallback);
    return kOpeners.at(method)(folder, settings);
  });
}

}  // namespace moeq

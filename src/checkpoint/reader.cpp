#include "checkpoint/reader.hpp"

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

}  // namespace

void StoredBlock::read_packed(std::byte* block) const {
  if (packed == nullptr) {
    pack_block(matrices, layout(), block);
    return;
  }
  // In pieces, so that each is still in the cache when its checksum is taken.
  constexpr int64_t kPieceBytes = 256 << 10;
  std::uint32_t checksum = 0;
  for (int64_t first = 0; first < packed->bytes; first += kPieceBytes) {
    const std::span piece(block + first, std::min(kPieceBytes, packed->bytes - first));
    packed->read(first, piece);
    checksum = crc32c(piece, checksum);
  }
  packed->require_checksum(checksum);
  in_context(packed->where(), [&] { check_block(packed_layout, block); });
}

Folder::Folder(const Path& path)
    : config_path(config_in(path)),
      config(read_json_object(config_path)),
      shape(in_context(config_path.string(), [&] { return ModelShape(config); })),
      store(path) {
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

#include "checkpoint/reader.hpp"

#include <algorithm>

#include "checkpoint/block_fp8_reader.hpp"
#include "checkpoint/compressed_tensors_reader.hpp"
#include "checkpoint/fastdeploy_reader.hpp"
#include "checkpoint/module_reader.hpp"
#include "checkpoint/packed_reader.hpp"
#include "checkpoint/paddle_names.hpp"
#include "core/error.hpp"

namespace moeq {
namespace {

Path config_in(const Path& folder) {
  if (!is_directory(folder)) {
    fail(folder.string(), ": found ", exists(folder) ? "a file" : "nothing",
         ", expected a folder with config.json and safetensors files");
  }
  // transformers would apply it. Settings without weights are what merging one leaves behind.
  const Path config = folder / "config.json";
  for (const std::string name :
       {"adapter_model.safetensors", "adapter_model.bin", "adapter_config.json"}) {
    if (!is_present(folder / name) || (name.ends_with(".json") && is_present(config))) continue;
    fail((folder / name).string(), ": found an adapter, which moeq does not apply; expected it ",
         "merged into the weights, as by PEFT's merge_and_unload, or moved out of the folder");
  }
  return config;
}

// The object that holds the quantization settings, and their key in it.
std::pair<const Json*, const char*> find_settings(const Json& config) {
  for (const Json* parent : {&config, &member(config, "text_config")}) {
    if (!member(*parent, "quantization_config").is_null()) return {parent, "quantization_config"};
  }
  return {&config, "compression_config"};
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
  packed->read(0, {block, block + packed->bytes});
  in_context(packed->where(), [&] { check_block(packed_layout, block); });
}

BlockStream::BlockStream(const StoredBlock& block) {
  const BlockLayout layout = block.layout();
  const auto has_order = [](const MatrixLayout& matrix) { return matrix.scheme.reordered; };
  if (block.packed == nullptr || std::ranges::any_of(layout.matrices, has_order)) {
    whole_ = host_buffer(layout.bytes);
    block.read_packed(whole_.get());
  } else {
    stored_.emplace(*block.packed);
  }
}

void BlockStream::read(std::span<std::byte> piece) {
  if (stored_) {
    stored_->read(piece);
  } else {
    std::copy_n(whole_.get() + position_, piece.size(), piece.begin());
  }
  position_ += std::ssize(piece);
}

Folder::Folder(const Path& path)
    : config_path(config_in(path)),
      config_file(config_path),
      config_text(read_text(config_path, kMaxJsonBytes)),
      config(in_context(config_path.string(), [&] { return parse_json_object(config_text); })),
      shape(in_context(config_path.string(), [&] { return ModelShape(config); })),
      store(path) {
  // transformers would load that file's tensors beside the experts of another.
  in_context(config_path.string(), [&] {
    const char* file = exists(path / kSingleFile) ? kSingleFile : kIndexFile;
    choice_at(config, "transformers_weights", {file}, file);
  });
  const auto is_of_draft = [&](const std::string& name) { return is_named_as_draft(name, shape); };
  store.forget_absent_shards(is_of_draft);
  if (declares_draft_layers(config)) store.adopt_other_files(is_of_draft);
  // These were read before the shards were opened.
  config_file.require_unchanged();
  store.files().front()->require_unchanged();

  const auto [parent, key] = find_settings(config);
  kv_cache_scheme = member(member(*parent, key), "kv_cache_scheme");
  show_under_torch_names(store, config, shape);
  if (member(config, "quantization_config").contains("quantization")) {
    mix_quant = in_context(config_path.string(), [&] { return MixQuant::parse(config); });
  }
}

std::vector<const SourceFile*> Folder::files() const {
  std::vector<const SourceFile*> all = {&config_file};
  for (const auto& file : store.files()) all.push_back(file.get());
  return all;
}

std::unique_ptr<Reader> open_reader(const Folder& folder) {
  if (folder.mix_quant) return open_fastdeploy(folder, *folder.mix_quant);
  const auto [parent, key] = find_settings(folder.config);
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

#include "formats/common/folder.hpp"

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

}  // namespace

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
  in_context(path.string(), [&] { shape.locate_experts(store.names_starting_with("")); });
  const auto is_of_draft = [&](const std::string& name) { return is_named_as_draft(name, shape); };
  store.forget_absent_shards(is_of_draft);
  if (declares_draft_layers(config)) store.adopt_other_files(is_of_draft);
  // These were read before the shards were opened.
  config_file.require_unchanged();
  store.files().front()->require_unchanged();
}

std::vector<const SourceFile*> Folder::files() const {
  std::vector<const SourceFile*> all = {&config_file};
  for (const auto& file : store.files()) all.push_back(file.get());
  return all;
}

const Json& Folder::settings_parent() const {
  return member(config, settings_key).is_null() ? member(config, "text_config") : config;
}

const Json& Folder::settings() const { return member(settings_parent(), settings_key); }

}  // namespace moeq

#include "checkpoint/writer.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace moeq {
namespace {

// The tokenizer, the chat template, the licence and so on: all but weights and what describes them.
bool is_side_file(const std::string& name) {
  constexpr std::array kWeightEndings = {".safetensors", ".index.json", ".bin",     ".pt",
                                         ".pth",         ".ckpt",       ".gguf",    ".h5",
                                         ".msgpack",     ".onnx",       ".pdparams"};
  return !name.starts_with('.') && name != "config.json" && name != "hf_quant_config.json" &&
         name != "quant_cfg.json" &&
         std::ranges::none_of(kWeightEndings, [&](const char* end) { return name.ends_with(end); });
}

// Links, as the Hub's cache has them, become files.
void copy_side_files(const Path& source, const Path& target) {
  for (const auto& entry : std::filesystem::directory_iterator(source)) {
    const Path name = entry.path().filename();
    if (entry.is_directory() && !entry.is_symlink() && name == "additional_chat_templates") {
      create_directory(target / name);
      copy_side_files(entry, target / name);
    } else if (entry.is_regular_file() && is_side_file(name)) {
      copy_file(entry, target / name);
      permissions(target / name, std::filesystem::perms::owner_write,
                  std::filesystem::perm_options::add);
      File::open(target / name).sync();
    }
  }
}

// Whatever the user left to us is chosen so that the format can hold it.
void fit_to_compressed_tensors(Quantizer& quantizer) {
  if (!quantizer.hadamard_is_given) quantizer.experts.hadamard_block = 1;
  if (quantizer.experts.rounding != Rounding::Search) return;
  quantizer.experts.rounding = Rounding::SearchPositive;
  if (quantizer.dense) quantizer.dense->rounding = Rounding::SearchPositive;
}

}  // namespace

std::vector<std::string> write_checkpoint(const Path& source, const Path& target,
                                          const std::optional<Quantization>& quantization,
                                          const std::string& format, const Progress& progress) try {
  const bool packed =
      choice_at({{"format", format}}, "format", {"moeq", "compressed-tensors"}) == 0;
  std::optional<Quantizer> quantizer(quantization);
  if (quantizer && !packed) fit_to_compressed_tensors(*quantizer);
  const Model model(source, quantizer);
  if (!quantizer && model.format() == "float") {
    fail(source.string(),
         ": found a float checkpoint, expected a quantized one; use `moeq quantize`");
  }
  const Inventory inventory = model.inventory();
  Export planned =
      packed ? plan_packed(model, inventory) : plan_compressed_tensors(model, inventory);
  for (const std::string& name : inventory.tensors) {
    planned.items.push_back(copy_of(model.folder().store.at(name)));
  }
  for (const std::string& pattern :
       quantizer ? model.unmatched_patterns() : std::vector<std::string>()) {
    planned.warnings->insert(concat("the pattern ", excerpt(pattern), " matches no module"));
  }

  Json config = model.folder().config;
  config.erase("compression_config");
  if (member(config, "text_config").is_object()) config["text_config"].erase("quantization_config");
  config["quantization_config"] = planned.quantization_config;

  StagedFolder staged(target);
  copy_side_files(source, staged.path());
  write_shards(staged.path(), planned.items, progress);
  // Last, so that what a killed run leaves is no checkpoint to anyone.
  write_text(staged.path() / "config.json", json_text(config));
  staged.commit();
  return {planned.warnings->begin(), planned.warnings->end()};
} catch (const std::filesystem::filesystem_error& error) {
  fail((error.path2().empty() ? error.path1() : error.path2()).string(), ": ",
       error.code().message());
}

}  // namespace moeq

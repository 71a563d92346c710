#include "checkpoint/writer.hpp"

#include <algorithm>

#include "checkpoint/side_files.hpp"
#include "checkpoint/staged_folder.hpp"
#include "core/crc32c.hpp"
#include "core/error.hpp"

namespace moeq {
namespace {

// Of settings that the new config.json replaces.
constexpr std::array kSettingsFiles = {"hf_quant_config.json", "quant_cfg.json"};

// A draft layer that is quantized in a way that moeq does not read would lose its meaning.
Inventory inventory_to_write(const Model& model) {
  Inventory inventory = model.inventory();
  if (!inventory.draft_refusal.empty()) fail(inventory.draft_refusal);
  return inventory;
}

void fit_to_compressed_tensors(Quantizer& quantizer) {
  if (!quantizer.hadamard_is_given) quantizer.experts.hadamard_block = 1;
  quantizer.narrow_search(Rounding::SearchPositive);
}

// Returns the settings that the tensors will not tell.
MixQuant fit_to_fastdeploy(Model& model, const WriteRequest& request) {
  if (!model.shape().is_ernie()) {
    fail(model.folder().config_path.string(), ": found the family ",
         model.shape().family->model_type,
         ", expected ernie4_5_moe: FastDeploy has no quantized layout for others");
  }
  MixQuant settings{.is_permuted = request.format == "fastdeploy"};
  std::optional<Quantizer>& quantizer = model.quantizer();
  if (!quantizer) return settings;
  if (const std::optional<MixQuant>& asked = quantizer->settings) {
    if (request.quantization && !asked->is_permuted) settings.is_permuted = false;
    if (!asked->dense_is_stored && !quantizer->dense_is_given) {
      settings.dense = asked->dense;
      quantizer->dense.reset();
    }
  }
  if (quantizer->experts.rounding == Rounding::MinMax) {
    fail(
        "found a rounding that uses the code -8, expected search or fastdeploy: the format holds "
        "only -7 to 7");
  }
  quantizer->narrow_search(Rounding::SearchSymmetric);
  Recipe& experts = quantizer->experts;
  const int64_t size = model.shape().intermediate;
  if (!quantizer->hadamard_is_given)
    experts.hadamard_block = static_cast<int>(std::min<int64_t>(size & -size, 512));
  if (settings.is_permuted && experts.scheme.scaling == ActivationScaling::Static)
    experts.scheme.group_size = 0;
  return settings;
}

void plan(Model& model, const WriteRequest& request, Export& result) {
  result.config = model.folder().config;
  // Both describe how the source is stored.
  result.config.erase("compression_config");
  result.config.erase("experts_implementation");
  if (member(result.config, "text_config").is_object())
    result.config["text_config"].erase("quantization_config");
  MixQuant::remove_from(result.config);
  if (request.format.starts_with("fastdeploy")) {
    const MixQuant settings = fit_to_fastdeploy(model, request);
    plan_fastdeploy(model, inventory_to_write(model), settings, result);
    return;
  }
  const bool packed = request.format == "moeq";
  if (auto& quantizer = model.quantizer(); quantizer && !packed)
    fit_to_compressed_tensors(*quantizer);
  const Inventory inventory = inventory_to_write(model);
  (packed ? plan_packed : plan_compressed_tensors)(model, inventory, result);
  for (const std::string& name : inventory.tensors)
    result.items.push_back(copy_of(model.folder().store.at(name)));
}

SideFiles side_files_of(const Folder& folder) {
  std::set<std::string> used(kSettingsFiles.begin(), kSettingsFiles.end());
  for (const SourceFile* file : folder.files()) used.insert(file->path().filename());
  return {folder.store.folder(), folder.config, used};
}

// Of what the output will lack, though someone may expect it there.
void warn_of_omissions(const Folder& folder, const SideFiles& side_files, const Path& target,
                       std::set<std::string>& warnings) {
  std::string names;
  for (const std::string& name : side_files.left_behind) {
    const bool is_output =
        name.ends_with(".moeq-partial") || canonical(side_files.source) / name == target;
    if (!is_output) names += concat(names.empty() ? "" : ", ", name);
  }
  if (!names.empty()) {
    warnings.insert(printable(concat("not copied from ", side_files.source.string(),
                                     ", as unknown files or links out of it: ", names)));
  }
  const auto is_of_draft = [&](const StoredTensor& tensor) {
    return is_draft(tensor.name, folder.shape);
  };
  if (declares_draft_layers(folder.config) && !folder.store.has_any(is_of_draft)) {
    warnings.insert(
        printable(concat(folder.config_path.string(),
                         " declares draft layers, but the source has none to carry over")));
  }
}

std::uint32_t checksum_of(const std::string& text) {
  return crc32c(std::as_bytes(std::span(text)));
}

// All that decides the bytes, and nothing else: a source may be moved, or hold a growing log.
Json job_of(const WriteRequest& request, const Folder& folder, const SideFiles& side_files) {
  Json job = {{"version", MOEQ_VERSION},
              {"format", request.format},
              {"config", checksum_of(folder.config_text)}};
  for (const auto& file : folder.store.files()) {
    const auto& [size, modified, changed] = file->stamp();
    job["files"][file->path().filename().string()] = {size, modified, changed};
  }
  std::set<std::string> others(kSettingsFiles.begin(), kSettingsFiles.end());
  // The tokenizer decides what calibration sees.
  if (request.calibration) others.insert(side_files.of_model.begin(), side_files.of_model.end());
  for (const std::string& name : others) {
    const Path path = request.source / name;
    if (exists(path)) job["files"][name] = checksum_of(read_text(path, kMaxJsonBytes));
  }
  if (const std::optional<Quantization>& asked = request.quantization) {
    const auto& [scheme, dense, hadamard_block, ignore, rounding, config] = *asked;
    job["quantization"] = {scheme, dense, hadamard_block.value_or(0), ignore, rounding, config};
  }
  if (request.calibration) {
    job["calibration"] = {request.calibration->inputs, request.calibration->static_scales};
  }
  return job;
}

std::string describe(const std::filesystem::filesystem_error& error) {
  return concat((error.path2().empty() ? error.path1() : error.path2()).string(), ": ",
                error.code().message());
}

// Runs `work`. If that fails, what is finished stays for the next run, and the error says so.
void keeping_finished_work(StagedFolder& staged, const Journal& journal,
                           const std::function<void()>& work) {
  const auto keep = [&] {
    if (!journal.has_work()) return std::string();
    staged.keep();
    return concat(". What is finished stays in ", staged.path().string(),
                  ", for the same command to go on from");
  };
  try {
    work();
  } catch (const Error& error) {
    fail(error.what(), keep());
  } catch (const std::filesystem::filesystem_error& error) {
    fail(describe(error), keep());
  } catch (...) {
    keep();
    throw;
  }
}

}  // namespace

std::vector<std::string> write_checkpoint(const WriteRequest& request) try {
  choice_at({{"format", request.format}}, "format",
            {"moeq", "compressed-tensors", "fastdeploy", "fastdeploy-unpermuted"});
  Model model(request.source, request.quantization, request.calibration);
  if (!request.quantization && model.format() == "float") {
    fail(request.source.string(),
         ": found a float checkpoint, expected a quantized one; use `moeq quantize`");
  }
  Export planned;
  plan(model, request, planned);

  const Folder& folder = model.folder();
  const SideFiles side_files = side_files_of(folder);
  const Json job = job_of(request, folder, side_files);

  StagedFolder staged(request.target);
  std::set<std::string> known = std::exchange(planned.warnings, {});
  warn_of_omissions(folder, side_files, staged.target(), known);
  // Until the journal has been read, the folder may hold an earlier run's work.
  staged.keep();
  Journal journal(staged.path(), job, planned.warnings);
  staged.keep(false);
  if (journal.replaces_another_job()) {
    known.insert("started afresh, since the interrupted run had another source or other options");
  }
  planned.shards.in_order = request.calibration.has_value();
  planned.shards.journal = &journal;
  keeping_finished_work(staged, journal, [&] {
    if (request.warn) std::ranges::for_each(std::exchange(known, {}), request.warn);
    model.start_calibrating();
    side_files.copy_to(staged.path());
    write_shards(staged.path(), planned.items, request.progress, planned.shards);
    model.finish_calibrating();
    // A shard that was read early may have been replaced since, by a copy that is still under way.
    for (const SourceFile* file : folder.files()) file->require_unchanged();
    // Last, so that what a killed run leaves is no checkpoint to anyone.
    write_text(staged.path() / "config.json", json_text(planned.config));
    staged.commit("config.json");
  });
  known.merge(planned.warnings);
  return {known.begin(), known.end()};
} catch (const std::filesystem::filesystem_error& error) {
  fail(describe(error));
}

}  // namespace moeq

#include "convert/writer.hpp"

#include <algorithm>

#include "core/crc32c.hpp"
#include "core/error.hpp"
#include "formats/table.hpp"
#include "io/staged_folder.hpp"
#include "model/side_files.hpp"

namespace moeq {
namespace {

std::set<std::string> settings_files() {
  const std::vector<std::string> names = of_all_formats(&Format::settings_files);
  return {names.begin(), names.end()};
}

SideFiles side_files_of(const Folder& folder) {
  std::set<std::string> used = settings_files();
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
              {"shard_bytes", request.shard_bytes.value_or(0)},
              {"config", checksum_of(folder.config_text)}};
  for (const auto& file : folder.store.files()) {
    const auto& [size, modified, changed] = file->stamp();
    job["files"][file->path().filename().string()] = {size, modified, changed};
  }
  std::set<std::string> others = settings_files();
  // The tokenizer decides what calibration sees.
  if (request.calibration) others.insert(side_files.of_model.begin(), side_files.of_model.end());
  for (const std::string& name : others) {
    const Path path = request.source / name;
    if (exists(path)) job["files"][name] = checksum_of(read_text(path, kMaxJsonBytes));
  }
  if (const std::optional<Quantization>& asked = request.quantization) {
    const auto& [scheme, dense, hadamard_block, ignore, rounding, config, group_size, exceptions] =
        *asked;
    job["quantization"] = {scheme,   dense,  hadamard_block.value_or(0), ignore,
                           rounding, config, group_size.value_or(0)};
    job["exceptions"] = checksum_of(json_text(exceptions));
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
  WritePlan plan(request);
  Model& model = plan.model;
  Export& planned = plan.planned;

  const Folder& folder = model.folder();
  const SideFiles side_files = side_files_of(folder);
  const Json job = job_of(request, folder, side_files);
  const std::string card = request.make_card ? request.make_card(plan, side_files.card()) : "";

  StagedFolder staged(request.target);
  std::set<std::string> known = std::exchange(planned.warnings, {});
  for (const int layer : folder.shape.sparse_layers) {
    const std::optional<std::string> warning = model.second_rounding(layer);
    if (!warning) continue;
    known.insert(*warning);
    break;
  }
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
    side_files.copy_to(staged.path(), card);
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

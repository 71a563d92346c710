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

}  // namespace

struct CheckpointWriter::Output {
  explicit Output(const Path& target) : staged(target) {}

  StagedFolder staged;
  std::optional<Journal> journal;
  std::optional<ShardWriter> shards;
};

CheckpointWriter::CheckpointWriter(const WriteRequest& request)
    : is_calibrated_(request.calibration.has_value()) {
  try {
    start(request);
  } catch (const std::filesystem::filesystem_error& error) {
    fail(describe(error));
  }
}

CheckpointWriter::~CheckpointWriter() = default;

void CheckpointWriter::start(const WriteRequest& request) {
  plan_ = std::make_unique<WritePlan>(request);
  Export& planned = plan_->planned;
  const Folder& folder = plan_->model.folder();
  const SideFiles side_files = side_files_of(folder);
  const Json job = job_of(request, folder, side_files);
  const std::string card = request.make_card ? request.make_card(*plan_, side_files.card()) : "";

  output_ = std::make_unique<Output>(request.target);
  StagedFolder& staged = output_->staged;
  std::set<std::string>& known = untold_warnings_;
  known = std::exchange(planned.warnings, {});
  for (const int layer : folder.shape.sparse_layers) {
    const std::optional<std::string> warning = plan_->model.second_rounding(layer);
    if (!warning) continue;
    known.insert(*warning);
    break;
  }
  warn_of_omissions(folder, side_files, staged.target(), known);
  // Until the journal has been read, the folder may hold an earlier run's work.
  staged.keep();
  planned.shards.journal = &output_->journal.emplace(staged.path(), job, planned.warnings);
  if (planned.shards.journal->replaces_another_job()) {
    known.insert("started afresh, since the interrupted run had another source or other options");
  }
  noting_kept_work([&](Output& output) {
    if (request.warn) std::ranges::for_each(std::exchange(known, {}), request.warn);
    side_files.copy_to(staged.path(), card);
    output.shards.emplace(staged.path(), planned.items, request.progress, planned.shards);
  });
}

std::shared_ptr<ExpertToRound> CheckpointWriter::next_expert() {
  if (!is_calibrated_) return nullptr;
  Model& model = plan_->model;
  const ModelShape& shape = model.shape();
  const std::vector<std::size_t>& ends = plan_->planned.ends_of_experts;
  noting_kept_work([&](Output& output) {
    if (const auto rounded = std::exchange(in_turn_, nullptr)) {
      model.set_calibrated({rounded->layer, rounded->expert, rounded->result()});
      output.shards->write_until(ends.at(turns_taken_++));
    }
    if (turns_taken_ == shape.sparse_layers.size() * shape.experts) return;
    in_turn_ =
        std::make_shared<ExpertToRound>(model, shape.sparse_layers[turns_taken_ / shape.experts],
                                        static_cast<int>(turns_taken_ % shape.experts),
                                        output.shards->has_all_until(ends.at(turns_taken_)));
  });
  return in_turn_;
}

std::vector<std::string> CheckpointWriter::finish() {
  Export& planned = plan_->planned;
  if (is_calibrated_ && turns_taken_ != planned.ends_of_experts.size()) {
    fail("found ", turns_taken_, " calibrated experts, expected ", planned.ends_of_experts.size());
  }
  noting_kept_work([&](Output& output) {
    output.shards->finish();
    // A shard that was read early may have been replaced since, by a copy that is still under way.
    for (const SourceFile* file : plan_->model.folder().files()) file->require_unchanged();
    // Last, so that what a killed run leaves is no checkpoint to anyone.
    write_text(output.staged.path() / "config.json", json_text(planned.config));
    output.staged.commit("config.json");
  });
  output_->staged.keep(false);
  close();
  untold_warnings_.merge(planned.warnings);
  return {untold_warnings_.begin(), untold_warnings_.end()};
}

void CheckpointWriter::close() { output_.reset(); }

std::string CheckpointWriter::note_of_kept_work() const {
  if (!output_ || !output_->journal || !output_->journal->has_work()) return {};
  return concat(". What is finished stays in ", output_->staged.path().string(),
                ", for the same command to go on from");
}

// The caller may stop after any step, so each settles whether the folder stays.
void CheckpointWriter::noting_kept_work(const std::function<void(Output&)>& step) {
  if (!output_) fail("found a closed writer, expected an open one");
  const auto settle = [&] {
    std::string note = note_of_kept_work();
    output_->staged.keep(!note.empty());
    return note;
  };
  try {
    step(*output_);
  } catch (const Error& error) {
    fail(error.what(), settle());
  } catch (const std::filesystem::filesystem_error& error) {
    fail(describe(error), settle());
  } catch (...) {
    settle();
    throw;
  }
  settle();
}

}  // namespace moeq

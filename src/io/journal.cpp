#include "io/journal.hpp"

#include "core/error.hpp"

namespace moeq {
namespace {

constexpr int64_t kMaxJournalBytes = int64_t{1} << 30;

std::string line_of(const Json& json) {
  return json.dump(-1, ' ', true, Json::error_handler_t::replace) + "\n";
}

}  // namespace

Journal::Journal(const Path& folder, const Json& job, std::set<std::string>& warnings)
    : warnings_(warnings) {
  const Path path = folder / ".journal";
  const std::string first_line = line_of(job);
  const std::string text = exists(path) ? read_text(path, kMaxJournalBytes) : "";
  if (text.starts_with(first_line)) {
    end_ = std::ssize(first_line);
    read_rounds(text);
  } else {
    replaces_another_job_ = !text.empty();
  }
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const bool is_useful = entry.path() == path || entry.path().extension() == ".safetensors";
    if (!resumes() || !is_useful) remove_all(entry);
  }
  file_ = std::make_unique<File>(File::reopen(path));
  if (resumes()) return;
  end_ = 0;
  append(first_line);
}

// A line that a crash has cut short or damaged ends the journal, and is written over.
void Journal::read_rounds(std::string_view text) try {
  for (auto end = text.find('\n', end_); end != text.npos; end = text.find('\n', end_)) {
    const Json round = parse_json_object(std::string(text.substr(end_, end - end_)));
    const Json& checksums = object_at(round, "checksums");
    for (const auto& item : checksums.items()) {
      earlier_[item.key()] = integer_at(checksums, item.key(), 0, UINT32_MAX);
    }
    for (const std::string& warning : strings_at(round, "warnings")) {
      warnings_.insert(printable(warning));
    }
    end_ = static_cast<int64_t>(end) + 1;
  }
} catch (const Error&) {  // NOLINT(bugprone-empty-catch)
}

std::optional<std::uint32_t> Journal::earlier_checksum(const std::string& tensor) const {
  const auto found = earlier_.find(tensor);
  return found == earlier_.end() ? std::nullopt : std::optional(found->second);
}

void Journal::add(const std::map<std::string, std::uint32_t>& checksums) {
  if (checksums.empty()) return;
  append(line_of({{"checksums", checksums}, {"warnings", warnings_}}));
  has_added_ = true;
}

void Journal::append(const std::string& line) {
  file_->write(end_, std::as_bytes(std::span(line)));
  end_ += std::ssize(line);
}

}  // namespace moeq

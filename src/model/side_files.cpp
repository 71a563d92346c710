#include "model/side_files.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <regex>
#include <sstream>

#include "core/error.hpp"

namespace moeq {
namespace {

constexpr const char* kTemplates = "additional_chat_templates";
constexpr const char* kCard = "README.md";
constexpr const char* kFirstCard = "README_SOURCE.md";
constexpr const char* kTokenizerConfig = "tokenizer_config.json";

constexpr std::array kOfModel = {"tokenizer.json",
                                 "tokenizer.[0-9]*.json",
                                 kTokenizerConfig,
                                 "tokenizer.model",
                                 "tokenizer.model.v[0-9]",
                                 "special_tokens_map.json",
                                 "added_tokens.json",
                                 "vocab.json",
                                 "vocab.txt",
                                 "merges.txt",
                                 "*.tiktoken",
                                 "tiktoken.model",
                                 "spiece.model",
                                 "sentencepiece.bpe.model",
                                 "tekken.json",
                                 "chat_template.json",
                                 "*.jinja",
                                 "generation_config.json",
                                 "preprocessor_config.json",
                                 "processor_config.json",
                                 "video_preprocessor_config.json"};
// In any letter case, and with no ending, ".md" or ".txt".
constexpr std::array kDocuments = {
    "readme", "readme[-_.]??", "licen[cs]e", "licen[cs]e[-_]*", "*[-_]licen[cs]e",
    "notice", "copying",       "use_policy", "usage_policy",    "readme_source"};

template <class Patterns>
bool matches_any(const Patterns& patterns, const std::string& name) {
  return std::ranges::any_of(patterns, [&](const char* pattern) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): only with a changing environment
    return ::fnmatch(pattern, name.c_str(), FNM_PERIOD) == 0;
  });
}

bool is_document(const Path& name) {
  const std::string ending = lower_case(name.extension());
  return (ending.empty() || ending == ".md" || ending == ".txt") &&
         matches_any(kDocuments, lower_case(name.stem()));
}

bool is_card(const std::string& name) { return lower_case(name) == lower_case(kCard); }

bool is_within(const Path& path, const Path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

// In the Hub's cache, CACHE/REPOSITORY/snapshots/COMMIT has links into CACHE/REPOSITORY/blobs,
// whose entries may be links into CACHE/blobs.
bool is_hub_blob(const Path& file, const Path& source) {
  for (Path folder = source; folder.has_relative_path(); folder = folder.parent_path()) {
    const Path repository = folder.parent_path();
    if (folder.filename() == "snapshots" &&
        repository.filename().string().starts_with("models--")) {
      return is_within(file, repository / "blobs") ||
             is_within(file, repository.parent_path() / "blobs");
    }
  }
  return false;
}

// A link may have any name, so what it leads to must be as harmless as a side file.
bool may_copy(const Path& source, const Path& name) {
  std::error_code broken;
  const Path file = canonical(source / name, broken);
  if (broken || !is_regular_file(file)) return false;
  const Path root = canonical(source);
  if (file == root / name || is_hub_blob(file, root)) return true;
  return is_within(file, root) && (matches_any(kOfModel, file.filename()) ||
                                   is_document(file.filename()) || file.extension() == ".py");
}

// "module.Class". With "--" in it, the module is another repository's.
void add_named_modules(const Json& auto_map, std::vector<std::string>& modules) {
  if (auto_map.is_structured()) {
    for (const Json& entry : auto_map) add_named_modules(entry, modules);
  } else if (auto_map.is_string()) {
    const auto& name = auto_map.get_ref<const std::string&>();
    if (name.find("--") == name.npos) modules.push_back(name.substr(0, name.rfind('.')));
  }
}

// transformers loads a module together with those that it imports as `from .module import`.
void add_imported_modules(const std::string& code, std::vector<std::string>& modules) {
  static const std::regex kImport(R"(\s*from\s+\.(?:\s+import\s+)?(\w+))");
  constexpr std::size_t kLongestImport = 300;
  std::istringstream lines(code);
  for (std::string line; std::getline(lines, line);) {
    line.resize(std::min(line.size(), kLongestImport));
    if (std::smatch match;
        std::regex_search(line, match, kImport, std::regex_constants::match_continuous)) {
      modules.push_back(match[1]);
    }
  }
}

std::set<std::string> code_files(const Path& source, const Json& config) {
  std::vector<std::string> modules;
  add_named_modules(member(config, "auto_map"), modules);
  if (may_copy(source, kTokenizerConfig)) {
    // A tokenizer that does not parse names nothing, and is no reason to refuse the weights.
    const std::string text = read_text(source / kTokenizerConfig, kMaxJsonBytes);
    add_named_modules(member(Json::parse(text, nullptr, false), "auto_map"), modules);
  }
  std::set<std::string> files;
  while (!modules.empty()) {
    const std::string name = modules.back() + ".py";
    modules.pop_back();
    if (Path(name).filename() != name || name.starts_with('.') || !may_copy(source, name)) continue;
    if (files.insert(name).second) {
      add_imported_modules(read_text(source / name, kMaxJsonBytes), modules);
    }
  }
  return files;
}

}  // namespace

SideFiles::SideFiles(const Path& source, const Json& config, const std::set<std::string>& used)
    : source(source), of_model(code_files(source, config)) {
  const auto sort = [&](const Path& name) {
    const bool is_of_model = matches_any(kOfModel, name.filename());
    if ((is_of_model || is_document(name)) && may_copy(source, name)) {
      (is_of_model ? of_model : documents).insert(name);
    } else if (!used.contains(name) && !of_model.contains(name)) {
      left_behind.insert(name);
    }
  };
  for (const auto& entry : std::filesystem::directory_iterator(source)) {
    const std::string name = entry.path().filename();
    // Git's and the Hub's own, which every download has.
    if (name == ".git" || name == ".gitattributes" || name == ".cache") continue;
    if (name == kTemplates && !entry.is_symlink() && entry.is_directory()) {
      for (const auto& inner : std::filesystem::directory_iterator(entry)) {
        sort(Path(name) / inner.path().filename());
      }
    } else {
      sort(name);
    }
  }
}

std::string SideFiles::card() const {
  const auto name = std::ranges::find_if(documents, is_card);
  return name == documents.end() ? "" : read_text(source / *name, kMaxJsonBytes);
}

void SideFiles::copy_to(const Path& target, const std::string& new_card) const {
  if (!new_card.empty()) write_text(target / kCard, new_card);
  for (const auto* names : {&of_model, &documents}) {
    for (const std::string& name : *names) {
      const bool is_replaced = !new_card.empty() && is_card(name);
      const Path copy = target / (is_replaced ? kFirstCard : name);
      if (is_replaced && (documents.contains(kFirstCard) || exists(copy))) continue;
      create_directories(copy.parent_path());
      copy_file(source / name, copy);
      permissions(copy, std::filesystem::perms::owner_write, std::filesystem::perm_options::add);
      File::open(copy).sync();
    }
  }
}

}  // namespace moeq

// Every format, and all that the rest of the library asks of them.
#pragma once

#include "formats/common/format.hpp"

namespace moeq {

const std::vector<Format>& formats();

// With its tensors and its config as transformers would spell them.
std::unique_ptr<const Folder> open_folder(const Path& path);

// The folder must outlive the reader.
std::unique_ptr<Reader> open_reader(const Folder& folder, const Request& request);

// Of a format's own settings, if the request or else the folder has any. `folder` may be null.
std::optional<RecipeDefaults> find_recipe_defaults(const Quantization& request,
                                                   const Folder* folder);

std::vector<std::string> target_names();
const Target& target_named(const std::string& name);

// One of the lists of a Format, joined over all.
std::vector<std::string> of_all_formats(std::vector<std::string> Format::* list);

}  // namespace moeq

// One row of the table of formats. Members that a format has no use for stay empty.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/common/export.hpp"
#include "formats/common/recipes.hpp"

namespace moeq {

// What the user asked for, beside the folder.
struct Request {
  std::optional<Quantization> quantization;  // Without it, every number is kept.
  bool calibrates = false;
};

inline constexpr double kBestBits = 4.2;

// A way to write a format, by its name in `--format`.
struct Target {
  std::string name;
  // Refuses a model that the format cannot hold, and fits `recipes` to it. They are null if nothing
  // is quantized.
  void (*constrain)(const Folder&, const Request&, Recipes* recipes) = nullptr;
  void (*plan)(const ModelBlocks&, const Inventory&, const Request&, Export&) = nullptr;
  bool mixes_schemes_in_a_layer = false;  // And whoever reads the format runs that.
  std::string best_scheme = "w4afp8";     // The most accurate one that it holds within kBestBits.
};

struct Format {
  // Shows the format's own spellings of tensors and of the config as transformers'. It is called on
  // every folder, before any is recognized.
  void (*translate)(Folder&) = nullptr;

  // A checkpoint is of this format if its settings have this quant_method, or if it passes the
  // test.
  std::string method;
  bool (*recognizes)(const Folder&) = nullptr;
  // The folder must outlive the reader.
  std::unique_ptr<Reader> (*open)(const Folder&, const Request&) = nullptr;

  // For a format whose settings ask for quantizing: those in the request, or else in the folder.
  std::optional<RecipeDefaults> (*recipe_defaults)(const Quantization&, const Folder*) = nullptr;

  // The last part of the names of its tensors of codes, other than "weight".
  std::vector<std::string> code_tensors;
  // What says how a checkpoint is stored, and so does not come along into another.
  std::vector<std::string> config_keys;
  std::vector<std::string> settings_files;

  std::vector<Target> targets;
};

}  // namespace moeq

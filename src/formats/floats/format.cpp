#include "formats/floats/format.hpp"

#include "formats/common/module_reader.hpp"

namespace moeq {
namespace {

class FloatReader final : public ModuleReader {
 public:
  using ModuleReader::ModuleReader;

  [[nodiscard]] std::string format() const override { return kFloatFormat; }
  [[nodiscard]] bool has_float_experts() const override { return true; }

 private:
  [[nodiscard]] StoredMatrix open(const Module& module) const override {
    return open_unquantized(store(), module);
  }
};

}  // namespace

std::unique_ptr<Reader> open_floats(const Folder& folder) {
  return std::make_unique<FloatReader>(folder);
}

Format floats_format() {
  return {.recognizes = [](const Folder& folder) { return folder.settings().is_null(); },
          .open = [](const Folder& folder, const Request&) { return open_floats(folder); }};
}

}  // namespace moeq

#include "formats/mxfp4/format.hpp"

#include "formats/common/fp4_matrix.hpp"
#include "formats/common/module_reader.hpp"
#include "formats/floats/format.hpp"

namespace moeq {
namespace {

class Mxfp4Reader final : public ModuleReader {
 public:
  using ModuleReader::ModuleReader;

  [[nodiscard]] std::string format() const override { return "mxfp4"; }

 private:
  [[nodiscard]] StoredMatrix open(const Module& module) const override {
    const Fp4Storage storage{.codes = module.name + "_blocks", .scales = module.name + "_scales"};
    if (!store().contains(storage.codes)) return open_unquantized(store(), module);
    // Unlike the floats, they have a row for each output.
    Module of_codes = module;
    of_codes.is_transposed = false;
    return open_fp4(store(), of_codes, storage);
  }
};

std::unique_ptr<Reader> open_mxfp4(const Folder& folder, const Request& /*request*/) {
  const auto has_codes = [](const StoredTensor& tensor) {
    return tensor.name.ends_with("_blocks");
  };
  if (!folder.store.has_any(has_codes)) return open_floats(folder);
  return std::make_unique<Mxfp4Reader>(folder);
}

}  // namespace

Format mxfp4_format() { return {.method = "mxfp4", .open = open_mxfp4}; }

}  // namespace moeq

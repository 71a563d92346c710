#include "formats/packed/format.hpp"

#include "formats/packed/reader.hpp"
#include "formats/packed/writer.hpp"

namespace moeq {
namespace {

std::unique_ptr<Reader> open_packed(const Folder& folder, const Request& /*request*/) {
  return folder.with_settings([&](const Json& settings) { return packed::open(folder, settings); });
}

}  // namespace

Format packed_format() {
  return {.method = "moeq",
          .open = open_packed,
          .code_tensors = {"packed"},
          .targets = {{.name = "moeq",
                       .plan = packed::plan,
                       .mixes_schemes_in_a_layer = true,
                       .best_scheme = "w4a8-fine"}}};
}

}  // namespace moeq

#include "formats/packed/format.hpp"

#include "formats/packed/v1_reader.hpp"
#include "formats/packed/v1_writer.hpp"

namespace moeq {
namespace {

// A released version is never changed or dropped. The next one gets files of its own, and a case.
std::unique_ptr<Reader> open_version(const Folder& folder, const Json& settings) {
  const int64_t version = integer_at(settings, "format_version", 1, INT32_MAX);
  switch (version) {
    case v1::kVersion: return v1::open(folder, settings);
    default:
      fail("format_version: found ", version, ", expected ", v1::kVersion,
           ": a newer moeq wrote this checkpoint");
  }
}

std::unique_ptr<Reader> open(const Folder& folder, const Request& /*request*/) {
  return folder.with_settings([&](const Json& settings) { return open_version(folder, settings); });
}

}  // namespace

Format packed_format() {
  return {.method = "moeq",
          .open = open,
          .code_tensors = {"packed"},
          .targets = {{.name = "moeq", .plan = v1::plan}}};
}

}  // namespace moeq

// Most changes to the bytes of JSON only reach the parser, so most mutations change a value.
#include <algorithm>
#include <random>

#include "io/json.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

namespace moeq {
namespace {

void collect(Json& json, int depth, std::vector<Json*>& values) {
  values.push_back(&json);
  if (!json.is_structured() || depth == kMaxJsonDepth) return;
  for (Json& child : json) collect(child, depth + 1, values);
}

std::string mutated(std::string text) {
  const std::size_t size = text.size();
  text.resize(size + 32);
  text.resize(LLVMFuzzerMutate(reinterpret_cast<std::uint8_t*>(text.data()), size, text.size()));
  return text;
}

void change_a_value(Json& root, std::minstd_rand& random) {
  static const Json kEdges = Json::parse(R"([null, true, false, "", [], {}, 0, -1, 1, 2, 3, 16, 32,
    63, 64, 127, 128, 129, 256, 1024, 32768, 1048576, 2147483647, 2147483648, 4294967296, 0.5, 1e300,
    9223372036854775807, -9223372036854775808, 18446744073709551615, [0], [1], [1, 1], [128, 128]])");
  // A config is a small part of a checkpoint's description, and has most of its choices.
  Json& part = root.contains("config") && random() % 3 != 0 ? root["config"] : root;
  std::vector<Json*> values;
  collect(part, 0, values);
  Json& value = *values[random() % values.size()];
  const auto choice = random() % 8;
  if (choice == 0) {
    value = Json(*values[random() % values.size()]);
  } else if (choice > 2 && value.is_string()) {
    value = mutated(value);
  } else if (choice > 4 && value.is_number_integer()) {
    const auto number = value.get<std::uint64_t>();
    value = static_cast<int64_t>(std::array{number + 1, number / 2, number * 2}[random() % 3]);
  } else if (value.is_structured() && !value.empty()) {
    const auto entry = std::next(value.begin(), static_cast<int64_t>(random() % value.size()));
    if (choice % 2 == 0) {
      value.erase(entry);
    } else if (value.is_array()) {
      value.push_back(Json(*entry));
    } else {
      value[mutated(entry.key())] = Json(*entry);
    }
  } else {
    value = kEdges[random() % kEdges.size()];
  }
}

}  // namespace
}  // namespace moeq

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t most, unsigned seed) {
  using moeq::Json;
  std::minstd_rand random(seed);
  Json json = Json::parse(data, data + size, nullptr, false);
  if (!json.is_object() || random() % 8 == 0) return LLVMFuzzerMutate(data, size, most);
  moeq::change_a_value(json, random);
  const std::string text = json.dump(-1, ' ', false, Json::error_handler_t::replace);
  if (text.size() > most) return size;
  std::ranges::copy(text, data);
  return text.size();
}

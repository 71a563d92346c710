// The bounded parser, against the library's own.
#include "io/json.hpp"

#include <array>

#include "core/error.hpp"
#include "support/support.hpp"

namespace moeq::testing {
namespace {

// Of all that means something outside a string, or could seem to end one.
std::string random_string(Random& random) {
  constexpr std::array kPieces = {"\\", "\"", "NaN", "-Infinity", "[", "{", "]", ",", "a", "é"};
  std::string text;
  for (auto count = random() % 5; count > 0; --count) text += kPieces[random() % kPieces.size()];
  return text;
}

// Each step puts earlier values into a new one.
Json random_object(Random& random) {
  std::vector<Json> values = {nullptr, true, -7, UINT64_MAX, 0.25, random_string(random)};
  for (int step = 0; step < 12; ++step) {
    Json value = step % 2 == 0 ? Json::array() : Json::object();
    for (auto count = random() % 4; count > 0; --count) {
      Json& place = value.is_array() ? value.emplace_back() : value[random_string(random)];
      place = values[random() % values.size()];
    }
    values.push_back(std::move(value));
  }
  return values.back();
}

std::string refusal_of(const std::string& text) {
  try {
    return "took " + parse_json_object(text).dump();
  } catch (const Error& error) {
    return error.what();
  }
}

TEST(JsonTest, WhatTheLibraryWritesComesBack) {
  Random random(1);
  for (int round = 0; round < 500; ++round) {
    const std::string text = random_object(random).dump(round % 2 == 0 ? -1 : 1);
    EXPECT_EQ(parse_json_object(text).dump(), Json::parse(text).dump());
  }
}

TEST(JsonTest, KeysMayComeInAnyOrderButOnlyOnce) {
  const std::string text = R"({"b": {"b": 1, "a": 2}, "c": [{"a": 3}, {"a": 4}], "a": null)";
  EXPECT_EQ(parse_json_object(text + "}"), Json::parse(text + "}"));
  for (const std::string key : {"a", "b", "c"}) {
    EXPECT_EQ(refusal_of(concat(text, ", \"", key, "\": null}")),
              concat("found the key \"", key, "\" twice, expected it once"));
  }
}

TEST(JsonTest, PythonsNumbersAreWrittenBackAsTheyWere) {
  const std::string text = R"({
  "a\\": NaN,
  "b\" NaN": [
    -Infinity,
    Infinity
  ]
}
)";
  EXPECT_EQ(json_text(parse_json_object(text)), text);
}

TEST(JsonTest, TextThatIsCutAnywhereOrGoesOnIsRefused) {
  const std::string text = R"({"a\\": ["\"", NaN, {"b": 1.5}]})";
  for (std::size_t length = 0; length < text.size(); ++length) {
    EXPECT_TRUE(refusal_of(text.substr(0, length)).starts_with("not valid JSON")) << length;
  }
  EXPECT_TRUE(refusal_of(text + "{}").starts_with("not valid JSON"));
}

}  // namespace
}  // namespace moeq::testing

#include "io/json.hpp"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <string_view>

#include "core/error.hpp"

namespace moeq {
namespace {

// The parser has no such numbers, so they travel as strings that no config holds.
constexpr std::array<std::string_view, 3> kPythonNumbers = {"-Infinity", "Infinity", "NaN"};

std::string disguise(std::string_view number) { return concat("\"\\u0000", number, "\""); }

std::string undisguise(std::string_view text) {
  std::string result;
  for (auto at = text.find("\"\\u0000"); at != text.npos; at = text.find("\"\\u0000")) {
    const auto* number = std::ranges::find_if(
        kPythonNumbers, [&](auto word) { return text.substr(at).starts_with(disguise(word)); });
    const bool is_number = number != kPythonNumbers.end();
    result.append(text.substr(0, at)).append(is_number ? *number : text.substr(at, 1));
    text.remove_prefix(at + (is_number ? disguise(*number).size() : 1));
  }
  return result.append(text);
}

// The place of the quote that ends the string, or of the text's end.
std::size_t end_of_string(std::string_view text, std::size_t opening) {
  for (auto at = text.find('"', opening + 1); at != text.npos; at = text.find('"', at + 1)) {
    const std::size_t backslashes = at - 1 - text.find_last_not_of('\\', at - 1);
    if (backslashes % 2 == 0) return at;
  }
  return text.size();
}

// Disguises Python's numbers, and checks the depth and the size before the parser sees it.
std::string prepare(std::string_view text) {
  std::string result;
  std::size_t copied = 0;
  int depth = 0;
  int values = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    // One of these comes before every value.
    if ((c == ',' || c == '[' || c == '{') && ++values > kMaxJsonValues) {
      fail("found more than ", kMaxJsonValues, " JSON values, expected at most that");
    }
    if (c == '"') {
      i = end_of_string(text, i);
    } else if (c == '[' || c == '{') {
      if (++depth > kMaxJsonDepth) {
        fail("found JSON nested more than ", kMaxJsonDepth, " deep, expected at most that");
      }
    } else if (c == ']' || c == '}') {
      --depth;
    } else if (const auto* number = std::ranges::find_if(
                   kPythonNumbers,
                   [&](auto word) { return c == word[0] && text.substr(i).starts_with(word); });
               number != kPythonNumbers.end()) {
      result.append(text.substr(copied, i - copied)).append(disguise(*number));
      copied = i + number->size();
      i = copied - 1;
    }
  }
  result.append(text.substr(copied));
  return result;
}

// The library's own builder keeps the last of two equal keys without a word.
class TreeBuilder final : public Json::json_sax_t {
 public:
  TreeBuilder(Json& root, RepeatedKeys repeated) : next_(&root), repeated_(repeated) {}

  bool key(std::string& name) override {
    auto& members = open_.back()->get_ref<Json::object_t&>();
    const std::size_t count = members.size();
    // Most writers sort their keys.
    next_ = &members.try_emplace(members.end(), name)->second;
    if (members.size() == count && repeated_ == RepeatedKeys::Refuse) {
      fail("found the key ", excerpt(name), " twice, expected it once");
    }
    return true;
  }
  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    const std::string message = error.what();
    fail("not valid JSON: ", message.substr(message.find(']') + 2, 200));
  }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(std::uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return add(value); }
  bool string(std::string& value) override { return add(value); }
  bool binary(Json::binary_t& value) override { return add(value); }
  bool start_object(std::size_t /*size*/) override { return open(Json::value_t::object); }
  bool start_array(std::size_t /*size*/) override { return open(Json::value_t::array); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

 private:
  bool add(Json value) {
    if (!open_.empty() && open_.back()->is_array()) next_ = &open_.back()->emplace_back();
    *next_ = std::move(value);
    return true;
  }
  bool open(Json::value_t type) {
    add(type);
    open_.push_back(next_);
    return true;
  }
  bool close() {
    open_.pop_back();
    return true;
  }

  // An array grows only while it is the last of these, so that none of them moves.
  std::vector<Json*> open_;
  Json* next_;  // Where a value goes, unless that is an array's end.
  RepeatedKeys repeated_;
};

template <class... Expected>
[[noreturn]] void refuse(const std::string& key, const Json& found, const Expected&... expected) {
  fail(key, ": found ", found.is_null() ? "no value" : excerpt(found), ", expected ", expected...);
}

bool is_integer_between(const Json& value, int64_t low, int64_t high) {
  if (value.is_number_unsigned() && value.get<std::uint64_t>() > std::uint64_t(high)) return false;
  return value.is_number_integer() && value.get<int64_t>() >= low && value.get<int64_t>() <= high;
}

std::string listed(const std::vector<std::string>& words) {
  std::string text;
  for (const std::string& word : words) text += (text.empty() ? "" : ", ") + word;
  return text;
}

}  // namespace

Json parse_json_object(const std::string& text, RepeatedKeys repeated) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    fail("found UTF-16 text, expected UTF-8");
  }
  Json json;
  TreeBuilder builder(json, repeated);
  Json::sax_parse(prepare(text), &builder);
  if (!json.is_object()) fail("found ", excerpt(json), ", expected a JSON object");
  return json;
}

Json read_json_object(const Path& path) {
  const std::string text = read_text(path, kMaxJsonBytes);
  return in_context(path.string(), [&] { return parse_json_object(text); });
}

std::string json_text(const Json& json) {
  return undisguise(json.dump(2, ' ', false, Json::error_handler_t::replace)) + "\n";
}

std::string excerpt(const Json& json) {
  constexpr std::size_t kLength = 100;
  const std::string text = undisguise(json.dump(-1, ' ', true, Json::error_handler_t::replace));
  return text.size() <= kLength ? text : text.substr(0, kLength) + "...";
}

const Json& member(const Json& object, const std::string& key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

int64_t integer_at(const Json& object, const std::string& key, int64_t low, int64_t high,
                   std::optional<int64_t> fallback) {
  const Json& value = member(object, key);
  if (value.is_null() && fallback) return *fallback;
  if (!is_integer_between(value, low, high))
    refuse(key, value, "an integer from ", low, " to ", high);
  return value.get<int64_t>();
}

float float_at(const Json& object, const std::string& key, std::optional<float> fallback) {
  const Json& value = member(object, key);
  if (value.is_null() && fallback) return *fallback;
  if (!value.is_number() || std::abs(value.get<double>()) > FLT_MAX) {
    fail(key, ": found ", excerpt(value), ", expected a finite number");
  }
  return value.get<float>();
}

bool boolean_at(const Json& object, const std::string& key, std::optional<bool> fallback) {
  const Json& value = member(object, key);
  if (value.is_null() && fallback) return *fallback;
  if (!value.is_boolean()) refuse(key, value, "true or false, without quotes");
  return value.get<bool>();
}

std::string string_at(const Json& object, const std::string& key,
                      const std::optional<std::string>& fallback) {
  const Json& value = member(object, key);
  if (value.is_null() && fallback) return *fallback;
  if (!value.is_string()) refuse(key, value, "a string");
  return value.get<std::string>();
}

const Json& object_at(const Json& object, const std::string& key) {
  const Json& value = member(object, key);
  if (!value.is_object()) refuse(key, value, "an object");
  return value;
}

std::vector<std::string> strings_at(const Json& object, const std::string& key) {
  const Json& value = member(object, key);
  if (value.is_null()) return {};
  if (!value.is_array() || !std::ranges::all_of(value, &Json::is_string)) {
    refuse(key, value, "a list of strings");
  }
  return value.get<std::vector<std::string>>();
}

std::vector<int64_t> integers_at(const Json& object, const std::string& key, int64_t low,
                                 int64_t high) {
  const Json& value = member(object, key);
  if (value.is_null()) return {};
  const auto in_range = [&](const Json& element) { return is_integer_between(element, low, high); };
  if (!value.is_array() || value.size() > kMaxListOfIntegers ||
      !std::ranges::all_of(value, in_range)) {
    refuse(key, value, "a list of up to ", kMaxListOfIntegers, " integers from ", low, " to ",
           high);
  }
  return value.get<std::vector<int64_t>>();
}

std::size_t choice_at(const Json& object, const std::string& key,
                      const std::vector<std::string>& choices,
                      const std::optional<std::string>& fallback) {
  const std::string value = string_at(object, key, fallback);
  const auto found = std::ranges::find(choices, value);
  if (found == choices.end())
    refuse(key, value, choices.size() > 1 ? "one of " : "", listed(choices));
  return found - choices.begin();
}

void require_known_keys(const Json& object, const std::vector<std::string>& known) {
  for (const auto& item : object.items()) {
    if (std::ranges::find(known, item.key()) == known.end()) {
      fail("found the key ", excerpt(item.key()), ", expected only ", listed(known));
    }
  }
}

}  // namespace moeq

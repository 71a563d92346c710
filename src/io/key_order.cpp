#include "io/key_order.hpp"

#include <utility>

#include "core/error.hpp"

namespace moeq {
namespace {

// Follows the parser through the tree that it built before, but not into lists.
class KeyCollector {
 public:
  KeyCollector(const Json& root, const Json& wanted) : wanted_(&wanted), next_(&root) {}

  bool start_object(std::size_t /*size*/) {
    open_.push_back(std::exchange(next_, nullptr));
    return true;
  }
  bool start_array(std::size_t size) { return start_object(size); }
  bool end_object() {
    open_.pop_back();
    next_ = nullptr;
    return true;
  }
  bool end_array() { return end_object(); }
  bool key(const std::string& name) {
    if (open_.back() == wanted_) keys.push_back(name);
    next_ = open_.back() == nullptr ? nullptr : &member(*open_.back(), name);
    return true;
  }

  static bool null() { return true; }
  static bool boolean(bool /*value*/) { return true; }
  static bool number_integer(int64_t /*value*/) { return true; }
  static bool number_unsigned(std::uint64_t /*value*/) { return true; }
  static bool number_float(double /*value*/, const std::string& /*text*/) { return true; }
  static bool string(const std::string& /*value*/) { return true; }
  static bool binary(const Json::binary_t& /*value*/) { return true; }
  static bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                          const Json::exception& error) {
    fail("not valid JSON: ", error.what());
  }

  std::vector<std::string> keys;

 private:
  const Json* wanted_;
  const Json* next_;
  std::vector<const Json*> open_;
};

// The parser does not know Python's Infinity and NaN.
void replace_python_numbers(std::string& text) {
  bool is_in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') is_in_string = !is_in_string;
    if (text[i] == '\\') ++i;
    for (const std::string_view word : {"Infinity", "NaN"}) {
      if (!is_in_string && std::string_view(text).substr(i).starts_with(word)) {
        text.replace(i, word.size(), word.size(), '1');
      }
    }
  }
}

}  // namespace

std::vector<std::string> keys_as_written(std::string text, const Json& root, const Json& object) {
  if (object.empty()) return {};
  if (object.size() == 1) return {object.begin().key()};
  replace_python_numbers(text);
  KeyCollector collector(root, object);
  Json::sax_parse(text, &collector);
  if (collector.keys.size() != object.size()) fail("found other keys in the file than were read");
  return std::move(collector.keys);
}

}  // namespace moeq

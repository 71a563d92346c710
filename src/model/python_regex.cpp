#include "model/python_regex.hpp"

#include <algorithm>
#include <charconv>
#include <map>
#include <utility>

#include "core/error.hpp"

namespace moeq {
namespace {

bool is_one_of(char c, std::string_view choices) { return choices.find(c) != choices.npos; }
bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_alphanumeric(char c) {
  return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

bool skip(std::string_view& text, std::string_view start) {
  const bool found = text.starts_with(start);
  if (found) text.remove_prefix(start.size());
  return found;
}

// Perl gives a meaning to some characters that Python does not, escaped or bare: \< and [[:a:]].
std::string literal(int code) { return concat("\\x", padded(code, 2, 16)); }

class Translator {
 public:
  explicit Translator(std::string_view python) : rest_(python) {}

  std::string run() {
    while (!rest_.empty()) {
      token_ = rest_;
      step(next());
    }
    if (open_.size() > 1) fail("not a regular expression: found a ( that is not closed");
    return ignores_case_ ? concat("(?i:", result_, ")") : result_;
  }

 private:
  struct Group {
    std::size_t start = 0;  // In the result.
    bool is_lookbehind = false;
    double earlier_paths = 0;  // The ways through its alternatives, but for the last.
    double paths = 1;
  };

  [[noreturn]] void refuse() const {
    fail("found ", token_.substr(0, std::min<std::size_t>(token_.size() - rest_.size(), 20)),
         ", which moeq does not support in a regular expression");
  }

  char next() {
    if (rest_.empty()) fail("not a regular expression: found its end too early");
    const char c = rest_.front();
    rest_.remove_prefix(1);
    if (static_cast<unsigned char>(c) > 127) fail("found a character that is not ASCII");
    return c;
  }

  std::string until(char end) {
    std::string text;
    for (char c = next(); c != end; c = next()) text += c;
    return text;
  }

  void step(char c) {
    switch (c) {
      case '\\': result_ += escape_outside_set(); break;
      case '[': add_set(); break;
      case '(': open_group(); break;
      case ')': close_group(); break;
      case '{': add_brace(); break;
      case '}':
      case ']': result_ += literal(c); break;
      case '*':
      case '+':
      case '?': add_repeat(concat(c)); break;
      case '|': open_.back().earlier_paths += std::exchange(open_.back().paths, 1); [[fallthrough]];
      default: result_ += c;
    }
  }

  std::string escape() {
    const char c = next();
    if (!is_alphanumeric(c)) return literal(c);
    if (c == 'x' && !rest_.starts_with('{')) {
      const char high = next();
      return concat("\\x", high, next());
    }
    if (!is_one_of(c, "dDsSwWafnrtv")) refuse();
    return concat('\\', c);
  }

  std::string escape_outside_set() {
    if (skip(rest_, "A")) return "\\A";
    if (skip(rest_, "Z") || skip(rest_, "z")) return "\\z";
    if (skip(rest_, "b")) return "\\b";
    if (skip(rest_, "B")) {
      // Boost's own never holds at either end.
      last_group_ = result_.size();
      return "(?!\\b)";
    }
    if (rest_.empty() || !is_digit(rest_.front())) return escape();
    const int number = next() - '0';
    if (!rest_.empty() && is_digit(rest_.front())) refuse();
    return backreference(number);
  }

  [[nodiscard]] std::string backreference(int number) const {
    if (number < 1 || number > captures_) refuse();
    return concat("\\g{-", captures_ + 1 - number, "}");
  }

  std::string set_member() {
    // Of two negated classes in a set, Boost takes what is in both.
    if (skip(rest_, "\\D")) return R"(\x01-\x2f\x3a-\x7f)";
    if (skip(rest_, "\\S")) return R"(\x21-\x7f)";
    const char c = next();
    return c == '\\' ? escape() : literal(c);
  }

  // To ignore case, Boost lowers the ends of a range, which would take the _ out of A-z.
  [[nodiscard]] std::string range(const std::string& first, const std::string& last) const {
    const auto code = [&](const std::string& member) {
      int value = -1;
      if (member.size() == 4) std::from_chars(&member[2], &member[4], value, 16);
      if (value < 0) refuse();
      return value;
    };
    if (code(first) > code(last)) refuse();
    std::string text;
    for (const auto& [from, to] : {std::pair<int, int>{0, '@'}, {'A', 'Z'}, {'[', 255}}) {
      const int low = std::max(code(first), from);
      const int high = std::min(code(last), to);
      if (low <= high) text += concat(literal(low), "-", literal(high));
    }
    return text;
  }

  void add_set() {
    result_ += skip(rest_, "^") ? "[^" : "[";
    for (bool is_first = true; is_first || !skip(rest_, "]"); is_first = false) {
      const std::string first = set_member();
      const bool is_range = !rest_.starts_with("-]") && skip(rest_, "-");
      result_ += is_range ? range(first, set_member()) : first;
    }
    result_ += ']';
  }

  // To Python, a brace that starts no count is text.
  void add_brace() {
    const std::string_view count = rest_.substr(0, rest_.find_first_not_of("0123456789,"));
    if (count.empty() || std::ranges::count(count, ',') > 1 ||
        !rest_.substr(count.size()).starts_with('}')) {
      result_ += literal('{');
      return;
    }
    rest_.remove_prefix(count.size() + 1);
    add_repeat(concat("{0", count, "}"));
  }

  void add_repeat(const std::string& repeat) {
    if (result_.empty() || is_one_of(result_.back(), "(|")) refuse();  // As in (*FAIL).
    // To learn how a loop can start, Boost walks every path through it, which can take without end.
    // It stops at a lookahead, such as this one that always holds.
    if (result_.ends_with(')')) result_.insert(last_group_, "(?:(?=|)").append(")");
    result_ += repeat;
  }

  void open_group() {
    const Group group = {.start = result_.size(),
                         .is_lookbehind = rest_.starts_with("?<=") || rest_.starts_with("?<!")};
    for (const char* kind : {"?:", "?=", "?!", "?<=", "?<!", "?>"}) {
      if (skip(rest_, kind)) return open(group, concat("(", kind));
    }
    if (skip(rest_, "?#")) {
      until(')');
    } else if (skip(rest_, "?P=")) {
      result_ += backreference(numbers_[until(')')]);
    } else if (skip(rest_, "?P<")) {
      numbers_[until('>')] = ++captures_;
      open(group, "(");
    } else if (skip(rest_, "?")) {
      read_flags(group);
    } else {
      ++captures_;
      open(group, "(");
    }
  }

  // Only one of them matters on a single line of ASCII.
  void read_flags(const Group& group) {
    std::string flag;
    bool turns_off = false;
    char c = next();
    for (; is_one_of(c, "aimsu-"); c = next()) {
      turns_off = turns_off || c == '-';
      if (c == 'i') flag = turns_off ? "-i" : "i";
    }
    if (c == ':') return open(group, concat("(?", flag, ":"));
    if (c != ')' || turns_off || !result_.empty()) refuse();
    ignores_case_ = ignores_case_ || !flag.empty();
  }

  void open(const Group& group, const std::string& text) {
    open_.push_back(group);
    result_ += text;
  }

  void close_group() {
    if (open_.size() == 1) fail("not a regular expression: found a ) that closes nothing");
    const Group group = open_.back();
    open_.pop_back();
    const double paths = group.earlier_paths + group.paths;
    open_.back().paths *= paths;
    // Boost measures each path, and has no limit of its own there.
    if (group.is_lookbehind) lookbehind_paths_ += paths;
    if (lookbehind_paths_ > kMaxLookbehindPaths) {
      fail("found lookbehinds with more than ", kMaxLookbehindPaths,
           " alternatives, expected at most that");
    }
    last_group_ = group.start;
    result_ += ')';
  }

  std::string_view rest_;
  std::string_view token_;  // From its start to the expression's end.
  std::string result_;
  std::vector<Group> open_ = {Group{}};
  std::size_t last_group_ = 0;  // The start of the one that was closed last.
  std::map<std::string, int> numbers_;
  int captures_ = 0;
  double lookbehind_paths_ = 0;
  bool ignores_case_ = false;
};

}  // namespace

std::string in_perl_syntax(std::string_view python) { return Translator(python).run(); }

std::optional<std::vector<std::string>> listed_names(std::string_view python, std::size_t most) {
  skip(python, "^");
  if (!skip(python, "(?:") && !skip(python, "(")) return std::nullopt;
  std::vector<std::string> names(1);
  while (python != ")\\Z" && python != ")$") {
    if (names.size() > most) return std::nullopt;
    if (skip(python, "|")) {
      names.emplace_back();
      continue;
    }
    const bool is_escaped = skip(python, "\\");
    if (python.empty()) return std::nullopt;
    const char c = python.front();
    if (is_escaped ? is_alphanumeric(c) : !is_alphanumeric(c) && c != '_') return std::nullopt;
    names.back() += c;
    python.remove_prefix(1);
  }
  return names;
}

}  // namespace moeq

// The steps that all patterns of a set may take on one name.
#define BOOST_REGEX_MAX_STATE_COUNT 100000
#define BOOST_REGEX_STANDALONE

#include "model/pattern.hpp"

#include <algorithm>
#include <boost/regex.hpp>
#include <list>
#include <map>

#include "core/error.hpp"
#include "model/python_regex.hpp"

namespace moeq {
namespace {

constexpr std::string_view kPrefix = "re:";
constexpr std::size_t kMaxPatterns = 1024;
constexpr std::size_t kMaxPatternLength = 65'536;
constexpr std::size_t kMaxLengthOfAllPatterns = 1'000'000;
constexpr std::size_t kMaxListedNames = 1'000'000;

// Boost keeps to its limit only where it cannot measure the text. For a string it would allow steps
// by the square of the pattern's length.
using Name = std::list<char>;
using Captures = boost::match_results<Name::const_iterator>;

std::string context_of(const std::string& pattern) {
  constexpr std::size_t kLength = 100;
  // A cut could split a character.
  std::string start = pattern.substr(0, kLength);
  std::ranges::replace_if(start, [](unsigned char c) { return c > 127; }, '?');
  return concat("the pattern \"", start, pattern.size() > kLength ? "..." : "\"");
}

boost::regex compile(const std::string& perl) {
  try {
    boost::regex regex;
    regex.imbue(std::locale::classic());
    regex.assign(perl, boost::regex::perl | boost::regex::no_mod_m | boost::regex::mod_s);
    return regex;
  } catch (const std::runtime_error& error) {
    // Its later sentences quote the expression, which is no longer as the user wrote it.
    const std::string message = error.what();
    fail("not a regular expression that moeq can read: ", message.substr(0, message.find("  ")));
  }
}

// False if Boost gives up.
bool run(const boost::regex& regex, const Name& name, Captures& captures) {
  try {
    boost::regex_search(name.begin(), name.end(), captures, regex, boost::match_continuous);
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

}  // namespace

// Names, given one by one or as a pattern that lists them, can be as many as the model has modules,
// so they are looked up. The other patterns run as one expression, so that one limit holds for all.
class PatternSet::Matcher {
 public:
  struct Entry {
    std::string text;
    std::size_t place = 0;
  };

  explicit Matcher(const std::vector<std::string>& texts) {
    // The full names first, as they take precedence.
    std::map<std::pair<bool, std::string_view>, std::size_t> places;
    for (std::size_t i = 0; i < texts.size(); ++i) {
      places[{texts[i].starts_with(kPrefix), texts[i]}] = i;
    }
    for (const auto& [key, place] : places) {
      entries_.push_back({texts[place], place});
      if (key.first) {
        add_pattern(key.second.substr(kPrefix.size()));
      } else {
        by_name_.emplace(key.second, entries_.size() - 1);
      }
    }
    if (!expressions_.empty()) join();
  }

  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }

  [[nodiscard]] const Entry* full_name(const std::string& name) const {
    const auto found = by_name_.lower_bound({name, 0});
    if (found == by_name_.end() || found->first != name) return nullptr;
    const Entry& entry = entries_[found->second];
    return entry.text.starts_with(kPrefix) ? nullptr : &entry;
  }

  [[nodiscard]] const Entry* first_match(const std::string& name) const {
    if (const Entry* entry = full_name(name)) return entry;
    const std::vector<std::size_t> found = matches(name);
    return found.empty() ? nullptr : &entries_[std::ranges::min(found)];
  }

  [[nodiscard]] std::vector<std::size_t> matches(const std::string& name) const {
    std::vector<std::size_t> found;
    for (auto at = by_name_.lower_bound({name, 0}); at != by_name_.end() && at->first == name;
         ++at) {
      found.push_back(at->second);
    }
    if (expressions_.empty()) return found;
    const Name characters(name.begin(), name.end());
    Captures captures;
    if (!run(joined_, characters, captures)) refuse_backtracking(name, characters);
    for (const Expression& expression : expressions_) {
      if (captures[expression.capture].matched) found.push_back(expression.entry);
    }
    return found;
  }

 private:
  struct Expression {
    std::size_t entry = 0;
    std::string perl;
    int capture = 0;  // Of the joined expression, which is set if this one matches.
  };

  void add_pattern(std::string_view python) {
    const std::size_t entry = entries_.size() - 1;
    if (auto names = listed_names(python, kMaxListedNames - listed_)) {
      listed_ += names->size();
      for (std::string& name : *names) by_name_.emplace(std::move(name), entry);
      return;
    }
    if (expressions_.size() == kMaxPatterns) {
      fail("found more than ", kMaxPatterns, " patterns in a list, expected at most that");
    }
    in_context(context_of(entries_[entry].text), [&] {
      if (python.size() > kMaxPatternLength) {
        fail("found ", python.size(), " characters, expected at most ", kMaxPatternLength,
             ", or a plain list of names, of which there may be ", kMaxListedNames, " in all");
      }
      expressions_.push_back({entry, in_perl_syntax(python)});
    });
    length_ += python.size();
    if (length_ > kMaxLengthOfAllPatterns) {
      fail("found patterns of more than ", kMaxLengthOfAllPatterns,
           " characters in a list, expected at most that");
    }
  }

  // Each in a lookahead that always holds, so that all are tried from the name's start.
  void join() {
    std::string joined;
    int captures = 0;
    for (Expression& expression : expressions_) {
      const boost::regex alone = in_context(context_of(entries_[expression.entry].text),
                                            [&] { return compile(expression.perl); });
      expression.capture = captures + 1;
      captures += 1 + static_cast<int>(alone.mark_count());
      joined += concat("(?=(", expression.perl, ")|)");
    }
    joined_ = compile(joined);
  }

  [[noreturn]] void refuse_backtracking(const std::string& name, const Name& characters) const {
    const std::string limit = concat(BOOST_REGEX_MAX_STATE_COUNT, " matching steps on ", name);
    for (const Expression& expression : expressions_) {
      if (Captures captures; !run(compile(expression.perl), characters, captures)) {
        fail(context_of(entries_[expression.entry].text),
             ": it backtracks too long, expected at most ", limit);
      }
    }
    fail("found a list of ", expressions_.size(), " patterns that takes more than ", limit,
         ", expected fewer or simpler patterns, or full names");
  }

  std::vector<Entry> entries_;  // In order of precedence.
  std::set<std::pair<std::string, std::size_t>> by_name_;
  std::vector<Expression> expressions_;
  boost::regex joined_;
  std::size_t listed_ = 0;
  std::size_t length_ = 0;
};

PatternSet::PatternSet(const std::vector<std::string>& texts)
    : matcher_(std::make_shared<const Matcher>(texts)) {}

const std::string* PatternSet::find(const std::string& name) const {
  const Matcher::Entry* entry = matcher_->first_match(name);
  return entry == nullptr ? nullptr : &entry->text;
}

std::optional<std::size_t> PatternSet::place_of_match(const std::string& name) const {
  const Matcher::Entry* entry = matcher_->first_match(name);
  return entry == nullptr ? std::nullopt : std::optional(entry->place);
}

bool PatternSet::has_name(const std::string& name) const {
  return matcher_->full_name(name) != nullptr;
}

std::vector<std::string> PatternSet::unmatched(const std::set<std::string>& names) const {
  std::vector<bool> is_matched(matcher_->entries().size());
  for (const std::string& name : names) {
    for (const std::size_t entry : matcher_->matches(name)) is_matched[entry] = true;
  }
  std::vector<std::string> result;
  for (std::size_t entry = 0; entry < is_matched.size(); ++entry) {
    if (!is_matched[entry]) result.push_back(matcher_->entries()[entry].text);
  }
  return result;
}

}  // namespace moeq

// JSON from untrusted files: bounded parsing, and typed access whose errors name the key.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "io/file.hpp"

namespace moeq {

using Json = nlohmann::json;

inline constexpr int64_t kMaxJsonBytes = 100'000'000;  // The safetensors limit for a header.
inline constexpr int kMaxJsonDepth = 64;
inline constexpr int kMaxJsonValues = 2'000'000;  // Each takes up to 200 bytes once it is parsed.
inline constexpr std::size_t kMaxListOfIntegers = 4096;

// Readers settle a repeated key differently, so it is refused unless it is known how.
enum class RepeatedKeys : std::uint8_t { Refuse, KeepLast };

// Takes a byte-order mark, and Infinity and NaN as Python writes them.
Json parse_json_object(const std::string& text, RepeatedKeys repeated = RepeatedKeys::Refuse);
Json read_json_object(const Path& path);

// Indented, with Infinity and NaN written back as they were read.
std::string json_text(const Json& json);

// The value, shortened for a message.
std::string excerpt(const Json& json);

// Null if the key is absent.
const Json& member(const Json& object, const std::string& key);

// Each refuses another type, and an absent or null value unless there is a fallback.
int64_t integer_at(const Json& object, const std::string& key, int64_t low, int64_t high,
                   std::optional<int64_t> fallback = std::nullopt);
float float_at(const Json& object, const std::string& key,
               std::optional<float> fallback = std::nullopt);
bool boolean_at(const Json& object, const std::string& key,
                std::optional<bool> fallback = std::nullopt);
std::string string_at(const Json& object, const std::string& key,
                      const std::optional<std::string>& fallback = std::nullopt);
const Json& object_at(const Json& object, const std::string& key);

// Empty if absent.
std::vector<std::string> strings_at(const Json& object, const std::string& key);
std::vector<int64_t> integers_at(const Json& object, const std::string& key, int64_t low,
                                 int64_t high);

// The index of the key's string among the choices.
std::size_t choice_at(const Json& object, const std::string& key,
                      const std::vector<std::string>& choices,
                      const std::optional<std::string>& fallback = std::nullopt);

void require_known_keys(const Json& object, const std::vector<std::string>& known);

}  // namespace moeq

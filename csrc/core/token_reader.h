// Reads the text in which programs and layouts travel. A semicolon ends a line as a line break does. We write
// only semicolons, because Inductor quotes arguments in comments of its CUDA wrappers without escaping them.
#pragma once

#include <charconv>
#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>

#include "core/error.h"

namespace tensor0 {

class TokenReader {
 public:
  // `subject` names the argument in errors; `remedy` ends them.
  TokenReader(std::string_view text, const char* subject, const char* remedy)
      : rest_(text), subject_(subject), remedy_(remedy) {}

  bool done() {
    while (!rest_.empty() && is_space(rest_.front())) {
      line_ += rest_.front() != ' ';
      rest_.remove_prefix(1);
    }
    return rest_.empty();
  }

  std::string_view word(const char* meaning) {
    if (done()) malformed("it ends where ", meaning, " should be");
    size_t length = 0;
    while (length < rest_.size() && !is_space(rest_[length])) ++length;
    const std::string_view token = rest_.substr(0, length);
    rest_.remove_prefix(length);
    return token;
  }

  // Takes the next word only if it is `keyword`.
  bool accept(std::string_view keyword) {
    if (done() || !rest_.starts_with(keyword)) return false;
    if (rest_.size() > keyword.size() && !is_space(rest_[keyword.size()])) return false;
    rest_.remove_prefix(keyword.size());
    return true;
  }

  void expect(const char* keyword) {
    if (!accept(keyword)) malformed("expected '", keyword, "' but found '", printable(word(keyword)), "'");
  }

  // Any version from 1 to `version` will do.
  void expect_header(const char* format, int64_t version) {
    expect(format);
    const int64_t found = number<int64_t>("the format version");
    if (found < 1 || found > version) {
      reject(subject_, " has format version ", found, ", but this release reads version ", version,
             version > 1 ? " and those before it" : "", ". Upgrade torch-tensor0.");
    }
  }

  template <class Number>
  Number number(const char* meaning) {
    return parsed<Number>(word(meaning), meaning);
  }

  template <class Number>
  Number parsed(std::string_view token, const char* meaning) const {
    Number value{};
    if (!parse(token, value)) malformed("expected ", meaning, " but found '", printable(token), "'");
    return value;
  }

  int64_t integer(const char* meaning, int64_t low, int64_t high) {
    return within(number<int64_t>(meaning), meaning, low, high);
  }

  // An integer in square brackets, or `low` if the next word opens none.
  int64_t bracketed(const char* meaning, int64_t low, int64_t high) {
    if (done() || rest_.front() != '[') return low;
    const std::string_view token = word(meaning);
    const std::string_view digits = token.ends_with(']') ? token.substr(1, token.size() - 2) : token;
    return within(parsed<int64_t>(digits, meaning), meaning, low, high);
  }

  std::string_view rest() const { return rest_; }

  template <class... Parts>
  [[noreturn]] void malformed(const Parts&... parts) const {
    reject(subject_, " is malformed at line ", line_, ": ", parts..., ". ", remedy_);
  }

  // A short ASCII excerpt: an error message must stay valid UTF-8 whatever it quotes.
  static std::string printable(std::string_view token) {
    std::string excerpt(token.substr(0, 40));
    for (char& letter : excerpt) letter = letter >= ' ' && letter <= '~' ? letter : '?';
    return excerpt;
  }

 private:
  // Whether the whole of `token` is a number that fits in `value`, which then holds it.
  static bool parse(std::string_view token, double& value);
  static bool parse(std::string_view token, std::integral auto& value) {
    const auto [end, status] = std::from_chars(token.data(), token.data() + token.size(), value);
    return status == std::errc() && end == token.data() + token.size();
  }

  int64_t within(int64_t value, const char* meaning, int64_t low, int64_t high) const {
    if (value < low || value > high) malformed(meaning, " is ", value, ", outside [", low, ", ", high, "]");
    return value;
  }

  static bool is_space(char letter) { return letter == ' ' || letter == ';' || letter == '\n'; }

  std::string_view rest_;
  const char* subject_;
  const char* remedy_;
  int64_t line_ = 1;
};

}  // namespace tensor0

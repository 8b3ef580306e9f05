// Writes lines of integers, as TokenReader reads them.
#pragma once

#include <charconv>
#include <string>
#include <string_view>

namespace tensor0 {

class TokenWriter {
 public:
  explicit TokenWriter(std::string_view format) : text_(format), length_(format.size()) {}

  void append(auto... numbers) { write(' ', numbers...); }
  void start_line(auto... numbers) { write(';', numbers...); }

  std::string finish() && {
    text_.resize(length_);
    return std::move(text_);
  }

 private:
  static constexpr size_t kLongestNumber = 20;

  void write(char separator, auto... numbers) {
    const size_t needed = length_ + sizeof...(numbers) * (1 + kLongestNumber);
    if (needed > text_.size()) text_.resize(2 * needed + 1024);
    char* const first = text_.data() + length_;
    char* end = first;
    ((*end++ = ' ', end = std::to_chars(end, end + kLongestNumber, numbers).ptr), ...);
    *first = separator;
    length_ += end - first;
  }

  std::string text_;
  size_t length_;
};

}  // namespace tensor0

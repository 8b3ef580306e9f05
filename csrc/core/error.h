// Errors that cross into Python.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace tensor0 {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// Bad input; Python sees a ValueError.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void reject(const Parts&... parts) {
  throw std::invalid_argument(concat(parts...));
}

// The dispatcher keeps the text of an exception but not its type, so the type travels as a tag.
// torch_tensor0/ops/_errors.py turns "unavailable", "compile" and "launch" into DeviceError, "memory" into
// torch.OutOfMemoryError, and "value", which bindings/boxed.h puts on each rejection, into ValueError.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const char* kind, const Parts&... parts) {
  throw std::runtime_error(concat("[tensor0:", kind, "] ", parts...));
}

// "(2, 3)", as Python prints a tuple.
template <class Range>
std::string tuple_text(const Range& values) {
  std::string text = "(";
  size_t count = 0;
  for (const auto& value : values) text += (count++ ? ", " : "") + std::to_string(value);
  return text + (count == 1 ? ",)" : ")");
}

}  // namespace tensor0

#include "core/token_reader.h"

#include <locale.h>
#include <stdlib.h>
#ifdef __APPLE__
#include <xlocale.h>
#endif

#include <cerrno>
#include <cmath>

namespace tensor0 {

// Apple's C++ library has no from_chars for a double. The locale is fixed, since a program's own may write a
// comma for the point.
bool TokenReader::parse(std::string_view token, double& value) {
  static const locale_t plain = newlocale(LC_ALL_MASK, "C", nullptr);
  const std::string text(token);
  char* end = nullptr;
  errno = 0;
  value = strtod_l(text.c_str(), &end, plain);
  // A subnormal number sets ERANGE too, though it is exact.
  const bool is_out_of_range = errno == ERANGE && (std::isinf(value) || value == 0);
  return !text.empty() && end == text.c_str() + text.size() && !is_out_of_range;
}

}  // namespace tensor0

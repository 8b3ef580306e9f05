#include "harness.h"

#include <algorithm>
#include <cstdio>
#include <random>
#include <string_view>

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t capacity);

namespace tensor0::fuzz {
namespace {

constexpr const char* kEdges[] = {"-1",
                                  "64",
                                  "65",
                                  "4097",
                                  "65535",
                                  "65536",
                                  "2147483647",
                                  "2147483648",
                                  "4294967296",
                                  "281474976710656",
                                  "4611686018427387904",
                                  "9223372036854775807",
                                  "-9223372036854775808",
                                  "nan",
                                  "inf",
                                  "1e300"};

// The piece of `text` around a random place, between two of `separators`.
std::string_view piece(std::string_view text, const char* separators, std::minstd_rand& random) {
  const size_t place = random() % text.size();
  const size_t begin = text.find_last_of(separators, place) + 1;
  return text.substr(begin, text.find_first_of(separators, begin) - begin);
}

// Changing bytes mostly breaks a word. This changes whole words and lines, which reaches past the tokeniser.
std::string mutated(std::string text, std::minstd_rand& random) {
  const bool takes_line = random() % 4 == 0;
  const char* const separators = takes_line ? ";" : "; ";
  const std::string_view target = piece(text, separators, random);
  std::string replacement(piece(text, separators, random));
  const unsigned choice = random() % 8;
  if (takes_line && choice < 3) replacement += ";" + std::string(target);
  if (takes_line && choice == 3) replacement = "";
  if (!takes_line && choice == 0) replacement = kEdges[random() % std::size(kEdges)];
  if (!takes_line && choice == 1) replacement = std::to_string(random() % 6);
  if (!takes_line && choice >= 2 && choice <= 4) {
    const unsigned long long number = std::strtoll(std::string(target).c_str(), nullptr, 10);
    replacement =
        std::to_string(static_cast<long long>(choice == 2 ? 2 * number : number + random() % 5 - 2));
  }
  return text.replace(target.data() - text.data(), target.size(), replacement);
}

}  // namespace

void require(bool holds, const char* claim) {
  if (holds) return;
  std::fprintf(stderr, "It does not hold that %s.\n", claim);
  std::abort();
}

cpu::Threads serial_threads() {
  return {3, [](int64_t workers, const std::function<void(int64_t)>& work) {
            while (workers--) work(workers);
          }};
}

Hardware some_gpu() {
  return Hardware({.plane_size_min = 32,
                   .plane_size_max = 32,
                   .plane_ops = true,
                   .max_units_per_cube = 1024,
                   .workers = 132,
                   .units_per_worker = 2048,
                   .max_shared_memory = 228 << 10});
}

}  // namespace tensor0::fuzz

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t capacity, unsigned seed) {
  std::minstd_rand random(seed);
  if (size == 0 || random() % 5 == 0) return LLVMFuzzerMutate(data, size, capacity);
  const std::string text = tensor0::fuzz::mutated({data, data + size}, random).substr(0, capacity);
  return std::ranges::copy(text, data).out - data;
}

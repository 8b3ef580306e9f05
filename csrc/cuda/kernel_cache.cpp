#include "cuda/kernel_cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>

#include "core/error.h"
#include "cuda/nvrtc.h"

namespace tensor0::cuda {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigestLength = 16;
constexpr uintmax_t kMaxEntryBytes = uintmax_t{1} << 30;

// FNV-1a. It names entries and detects damage; an entry holds its whole key, so a collision is only a miss.
std::string digest(std::string_view bytes) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001B3;
  std::string text(kDigestLength, '0');
  for (char& digit : text) digit = "0123456789abcdef"[hash >> 60], hash <<= 4;
  return text;
}

// An entry is the key, the digest of the code, and the code.
std::optional<std::string> read_entry(const fs::path& path, const std::string& key) {
  std::error_code error;
  const uintmax_t size = fs::file_size(path, error);
  if (error || size <= key.size() + kDigestLength || size > kMaxEntryBytes) return std::nullopt;
  std::string entry(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(entry.data(), size) || !entry.starts_with(key))
    return std::nullopt;
  std::string code = entry.substr(key.size() + kDigestLength);
  if (entry.substr(key.size(), kDigestLength) != digest(code)) return std::nullopt;
  return code;
}

// Published by rename, so another process sees a whole entry or none.
void write_entry(const fs::path& path, const std::string& key, const std::string& code) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  std::string draft = path.string() + ".XXXXXX";
  const int descriptor = mkstemp(draft.data());
  if (descriptor < 0) return;
  fchmod(descriptor, 0644);  // An image may be built by one user and run by another.
  close(descriptor);
  std::ofstream file(draft, std::ios::binary);
  file << key << digest(code) << code;
  file.close();
  if (file) fs::rename(draft, path, error);
  if (!file || error) fs::remove(draft, error);
}

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

}  // namespace

std::string cache_folder() {
  if (auto folder = setting("TENSOR0_CACHE_DIR"); !folder.empty()) return folder;
  if (auto base = setting("XDG_CACHE_HOME"); !base.empty()) return base + "/torch-tensor0";
  if (auto home = setting("HOME"); !home.empty()) return home + "/.cache/torch-tensor0";
  return "";
}

CompiledKernel compile_cached(const std::string& source, int architecture) {
  // Programs say where to fuse. Left to itself the compiler would fuse the unrolled copies of a step, and
  // the replay in an adjoint, each in its own way.
  const std::vector<std::string> options = {"--std=c++17", "--fmad=false", "--prec-sqrt=false"};
  const Target target = nvrtc_target(architecture);
  std::string key = concat("tensor0-kernel 2\nnvrtc ", nvrtc_version(), "\n", target.name(), "\n");
  for (const std::string& option : options) key += option + "\n";
  key += source;

  const std::string folder = cache_folder();
  if (folder.empty()) return {nvrtc_compile(source, target, options), false};
  const fs::path path = fs::path(folder) / (digest(key) + ".kernel");
  if (auto code = read_entry(path, key)) return {std::move(*code), true};
  std::string code = nvrtc_compile(source, target, options);
  write_entry(path, key, code);
  return {std::move(code), false};
}

}  // namespace tensor0::cuda

// The part of XLA's foreign function interface that a handler on a CPU needs, at its version 0.3. It is a C
// interface whose structures grow only at their ends, so declaring it here spares the build from needing JAX.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tensor0::xla {

inline constexpr int kMajorVersion = 0, kMinorVersion = 3;
inline constexpr int kMetadataExtension = 1, kStringAttribute = 4, kUnknownError = 2;
enum class Dtype : int { f32 = 11, f64 = 12, c64 = 15, c128 = 18 };

struct Extension {
  size_t struct_size;
  int type;
  Extension* next;
};

struct Header {
  size_t struct_size;
  Extension* extension;
};

struct Version {
  Header header;
  int major, minor;
};

struct Metadata {
  size_t struct_size;
  Version version;
  uint32_t traits;
};

struct MetadataExtension {
  Extension base;
  Metadata* metadata;
};

struct ErrorArguments {
  Header header;
  const char* message;
  int code;
};

struct Api {
  Header header;
  Version version;
  const void* internal;
  void* (*create_error)(ErrorArguments* arguments);
};

struct Buffer {
  Header header;
  Dtype dtype;
  void* data;
  int64_t rank;
  int64_t* shape;
};

struct Buffers {
  Header header;
  int64_t count;
  int* types;
  Buffer** buffers;
};

struct Bytes {
  const char* data;
  size_t length;
};

struct Attributes {
  Header header;
  int64_t count;
  int* types;
  Bytes** names;
  void** values;
};

struct CallFrame {
  Header header;
  const Api* api;
  void* context;
  int stage;
  Buffers arguments, results;
  Attributes attributes;
};

}  // namespace tensor0::xla

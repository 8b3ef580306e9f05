// What the SIMD Fourier transform reads besides its data.
//
// A vector holds `lanes` neighbouring entries, so each lane has a subsequence of its own. Radix-4 passes
// transform all the subsequences at once, and a last pass transposes blocks and transforms across the lanes.
#pragma once

#include <cstdint>

#include "core/fourier.h"

namespace tensor0::cpu {

// The passes stop at this many vectors, or at half as many.
inline constexpr int64_t kLongestLeaf = 8;
// So that the shortest transform still has a whole block to transpose.
constexpr int fourier_lanes(int vector_bytes, int real_bytes) {
  return vector_bytes / real_bytes < 8 ? vector_bytes / real_bytes : 8;
}

// Numbers are in the precision of the call.
struct FourierTables {
  int64_t length;
  int64_t pitch;       // From the real parts of a buffer to its imaginary parts, and on to the next buffer.
  const void* passes;  // For each pass and butterfly, three complex twiddles.
  const void* across;  // For each block and lane but the first, a vector of real parts and one of imaginary.
  const void* twist;   // A buffer; see [Right-angle convolution] in fourier.h.
  const int32_t* order;  // Where the passes leave each frequency.
};

// Each worker has this many buffers. The last keeps what it made of the weights.
inline constexpr int64_t kFourierBuffers = 3;

// Transform `number` of one member.
struct FourierItem {
  const FourierWork& work;
  const FourierTables& tables;
  int64_t member, number;
  char* buffers;
  bool has_new_weights;
};

}  // namespace tensor0::cpu

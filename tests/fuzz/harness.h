// What the fuzzers share. A descriptor may be rejected; anything else that goes wrong is a finding.
#pragma once

#include <cstdint>
#include <stdexcept>

#include "cpu/host.h"

namespace tensor0::fuzz {

// Aborts, which libFuzzer reports with the input.
void require(bool holds, const char* claim);

// False if `work` rejects its input.
bool accepts(auto work) {
  try {
    work();
    return true;
  } catch (const std::invalid_argument&) {
    return false;
  }
}

// Three workers that take turns, so that a run can be repeated.
cpu::Threads serial_threads();

Hardware some_gpu();

}  // namespace tensor0::fuzz

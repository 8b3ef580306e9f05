// How a kernel is handed to torch's dispatcher.
#pragma once

#include <stdexcept>

#include "bindings/torch_abi.h"
#include "core/error.h"

namespace tensor0::bindings {

// Torch 2.16 turns std::invalid_argument into a RuntimeError, so that type travels as a tag too: see `fail`.
template <void (*kKernel)(StableIValue*, uint64_t, uint64_t)>
void tagging_rejections(StableIValue* stack, uint64_t arguments, uint64_t results) {
  try {
    kKernel(stack, arguments, results);
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(concat("[tensor0:value] ", error.what()));
  }
}

}  // namespace tensor0::bindings

#define TENSOR0_BOX(kernel) (&::tensor0::bindings::tagging_rejections<TORCH_BOX(kernel)>)

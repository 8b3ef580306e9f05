// The operator network, for callers that do not come through torch's dispatcher.
#pragma once

#include "bindings/torch_abi.h"
#include "core/stride/network.h"

namespace tensor0::bindings {

// `results` are contiguous and apart from the operands, on their device. If there are none, it makes them.
std::vector<Tensor> run_network(const stride::Network& network, const std::vector<Tensor>& operands,
                                std::vector<Tensor> results = {});

}  // namespace tensor0::bindings

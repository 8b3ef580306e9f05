// The operator network, for callers that do not come through torch's dispatcher.
#pragma once

#include "bindings/torch_abi.h"
#include "core/stride/network.h"

namespace tensor0::bindings {

std::vector<Tensor> run_network(const stride::Network& network, const std::vector<Tensor>& operands);

}  // namespace tensor0::bindings

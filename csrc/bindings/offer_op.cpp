// See [Offered buffers] in torch_abi.h.
#include "bindings/boxed.h"
#include "bindings/torch_abi.h"

namespace tensor0::bindings {

STABLE_TORCH_LIBRARY_FRAGMENT(tensor0, library) { library.def("_offer(Tensor[] buffers) -> ()"); }

STABLE_TORCH_LIBRARY_IMPL(tensor0, CompositeExplicitAutograd, library) {
  library.impl("_offer", TENSOR0_BOX(&offer));
}

}  // namespace tensor0::bindings

#include "core/stride/overlap.h"
#include "cuda/stride/map.cuh"
#include "cuda/stride/primitives.h"

namespace tensor0::cuda {
namespace {

template <class Bits>
struct Copy {
  using Item = Bits;
  using Total = NoTotal;
  static constexpr bool kSums = false;

  const Item* src;
  Item* dst;
  int64_t src_stride, dst_stride;

  struct Bound {
    const Item* src;
    Item* dst;

    __device__ Item read(auto offset) const { return __ldg(src + offset); }
    __device__ Item fetch(auto) const { return {}; }
    __device__ void apply(auto offset, Item value, Item, Total&) const { dst[offset] = value; }
  };

  __device__ Bound bind(int64_t member, int, int64_t src_offset, int64_t dst_offset) const {
    return {src + member * src_stride + src_offset, dst + member * dst_stride + dst_offset};
  }
};

}  // namespace

void copy(const stride::Call& call, int64_t item_bytes, const Queue& queue) {
  if (!destinations(call.layout).covers_all)
    fill_with_zeros(queue, call.dst.data, call.members * call.layout.dst_size * item_bytes);
  const RecordSet records = RecordSet::all_of(call.layout);
  const int64_t packet = records.packet(call, nullptr, item_bytes, queue);
  const auto launch = [&]<class Bits>() {
    const Copy<Bits> operation = {reinterpret_cast<const Bits*>(call.src.data),
                                  reinterpret_cast<Bits*>(call.dst.data), call.src.member_stride / packet,
                                  call.dst.member_stride / packet};
    launch_map(records.plan(packet, item_bytes, queue), call.members, operation, queue);
  };
  switch (packet * item_bytes) {
    case 1:
      return launch.template operator()<uint8_t>();
    case 2:
      return launch.template operator()<uint16_t>();
    case 4:
      return launch.template operator()<uint32_t>();
    case 8:
      return launch.template operator()<uint2>();
    default:
      return launch.template operator()<uint4>();
  }
}

}  // namespace tensor0::cuda

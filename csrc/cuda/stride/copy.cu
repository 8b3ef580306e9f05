#include "core/stride/overlap.h"
#include "cuda/stride/map.cuh"
#include "cuda/stride/primitives.h"

namespace tensor0::cuda {
namespace {

template <class Bits>
struct Copy {
  using Item = Bits;
  using Total = Bits;
  static constexpr bool kSums = false;

  Operands<Item> operands;

  struct Rule {
    __device__ bool reads() const { return true; }
    __device__ bool fetches() const { return false; }
    __device__ Item apply(Item value, Item) const { return value; }
  };

  __device__ Rule rule(int64_t, int) const { return {}; }
  bool members_are_alike() const { return true; }
};

}  // namespace

void copy(const stride::Call& call, int64_t item_bytes, const Queue& queue) {
  if (!destinations(call.layout).covers_all)
    fill_with_zeros(queue, call.dst.data, call.members * call.layout.dst_size * item_bytes);
  const RecordSet records = RecordSet::all_of(call.layout);
  const int64_t packet = records.packet(call, nullptr, item_bytes, queue);
  const auto launch = [&]<class Bits>() {
    const Copy<Bits> operation = {operands_of<Bits>(call, nullptr, packet)};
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

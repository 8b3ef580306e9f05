#include "core/stride/overlap.h"
#include "cuda/stride/map.cuh"
#include "cuda/stride/primitives.h"
#include "cuda/stride/shared_steps.h"

namespace tensor0::cuda {
namespace {

using namespace stride;

template <class Stored, class Computed, int kPacket>
struct Combine {
  using Item = Packet<Stored, kPacket>;
  using Total = Item;
  using Real = RealOf<Computed>;
  static constexpr bool kSums = false;

  Operands<Item> operands;
  Coefficients alpha, beta;
  bool adds_to_zero;  // As a sum does, which turns -0 into +0.

  struct Rule {
    Factor<Real> alpha, beta;
    bool has_base;

    __device__ bool reads() const { return !alpha.is_zero(); }
    __device__ bool fetches() const { return has_base; }
    __device__ Item apply(Item x, Item y) const {
#pragma unroll
      for (int i = 0; i < kPacket; ++i) x.at[i] = combine<Computed>(alpha, x.at[i], beta, y.at[i]);
      return x;
    }
  };

  __device__ Rule rule(int64_t member, int coefficient) const {
    const Factor<Real> of_base = beta.at<Real>(member, coefficient);
    return {alpha.at<Real>(member, coefficient), adds_to_zero ? Factor<Real>{1, 0} : of_base,
            !of_base.is_zero()};
  }

  bool members_are_alike() const { return alpha.member_stride == 0 && beta.member_stride == 0; }
};

template <class Stored, class Computed, int kPacket>
void launch_combine(const Call& call, const RecordSet& records, const Update& update, bool adds_to_zero,
                    const Queue& queue) {
  const Combine<Stored, Computed, kPacket> operation = {
      operands_of<Packet<Stored, kPacket>>(call, update.base, kPacket), update.alpha, update.beta,
      adds_to_zero};
  launch_map(records.plan(kPacket, sizeof(Stored), queue), call.members, operation, queue);
}

void run_combine(const Call& call, const RecordSet& records, const Update& update, bool adds_to_zero,
                 const Queue& queue) {
  with_types(update.arithmetic, [&]<class Stored, class Computed>() {
    // The wide forms are rare, and not worth a second pair of kernels.
    constexpr int kWidest = sizeof(RealOf<Computed>) == sizeof(RealOf<Stored>) ? 16 / sizeof(Stored) : 1;
    const bool is_packed = records.packet(call, update.base, sizeof(Stored), queue) == kWidest;
    (is_packed ? launch_combine<Stored, Computed, kWidest>
               : launch_combine<Stored, Computed, 1>)(call, records, update, adds_to_zero, queue);
  });
}

}  // namespace

void update(const Call& call, const Update& update, const Queue& queue) {
  if (update.base != call.dst.data && !destinations(call.layout).covers_all) {
    const int64_t bytes = call.members * call.layout.dst_size * stored_bytes(update.arithmetic);
    check(cudaMemcpyAsync(call.dst.data, update.base, bytes, cudaMemcpyDeviceToDevice,
                          static_cast<cudaStream_t>(queue.stream)),
          "copying base");
  }
  run_combine(call, RecordSet::all_of(call.layout), update, false, queue);
}

void scale_solitary(const Call& call, const SumPlan& plan, Arithmetic arithmetic,
                    const Coefficients& coefficients, const Queue& queue) {
  run_combine(call, {call.layout, plan.solitary, 1}, {arithmetic, coefficients, {0}, call.dst.data}, true,
              queue);
}

}  // namespace tensor0::cuda

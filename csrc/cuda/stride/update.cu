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
  using Total = NoTotal;
  using Real = RealOf<Computed>;
  static constexpr bool kSums = false;

  const Item *src, *base;
  Item* dst;
  int64_t src_stride, dst_stride;
  Coefficients alpha, beta;
  bool adds_to_zero;  // As a sum does, which turns -0 into +0.

  struct Bound {
    const Item *src, *base;
    Item* dst;
    Factor<Real> alpha, beta;
    bool adds_to_zero;

    __device__ Item read(auto offset) const { return alpha.is_zero() ? Item{} : src[offset]; }
    __device__ Item fetch(auto offset) const { return beta.is_zero() ? Item{} : base[offset]; }
    __device__ void apply(auto offset, Item x, Item y, Total&) const {
#pragma unroll
      for (int i = 0; i < kPacket; ++i)
        x.at[i] = combine<Computed>(alpha, x.at[i], adds_to_zero ? Factor<Real>{1, 0} : beta, y.at[i]);
      dst[offset] = x;
    }
  };

  __device__ Bound bind(int64_t member, int coefficient, int64_t src_offset, int64_t dst_offset) const {
    dst_offset += member * dst_stride;
    return {src + member * src_stride + src_offset,
            base + dst_offset,
            dst + dst_offset,
            alpha.at<Real>(member, coefficient),
            beta.at<Real>(member, coefficient),
            adds_to_zero};
  }
};

template <class Stored, class Computed, int kPacket>
void launch_combine(const Call& call, const RecordSet& records, const Update& update, bool adds_to_zero,
                    const Queue& queue) {
  using Item = Packet<Stored, kPacket>;
  const Combine<Stored, Computed, kPacket> operation = {reinterpret_cast<const Item*>(call.src.data),
                                                        reinterpret_cast<const Item*>(update.base),
                                                        reinterpret_cast<Item*>(call.dst.data),
                                                        call.src.member_stride / kPacket,
                                                        call.dst.member_stride / kPacket,
                                                        update.alpha,
                                                        update.beta,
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

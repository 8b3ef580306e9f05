// Plans the primitives that visit each element of each record on its own. Large records go through tiles in
// shared memory and small ones in strips: two launches at most.
#pragma once

#include <span>

#include "core/hardware.h"
#include "cuda/stride/device_table.h"

namespace tensor0::cuda {

// The largest power of two of elements that every one of `records` moves as a whole, up to 16.
int64_t widest_packet(std::span<const stride::Record* const> records);

struct MapPlan {
  // Its items are `packet` elements of `records` each, and take `item_bytes`.
  MapPlan(std::span<const stride::Record* const> records, int64_t packet, int64_t item_bytes,
          const Hardware& hardware);

  // The work items of one record.
  struct Share {
    int64_t coefficient;
    bool is_large;
    int64_t first_item, items;
  };

  DeviceTable table;
  WorkListBuilder<SmallRecord> small;
  WorkListBuilder<LargeRecord> large;
  int64_t axes_place, tile_axes_place;
  int64_t largest_small = 1;
  std::vector<Share> shares;
};

}  // namespace tensor0::cuda

#include <bit>
#include <cstdlib>

#include "cuda/stride/device_table.h"

namespace tensor0::cuda {

DeviceAxis device_axis(const stride::Axis& axis) {
  return {axis.size, axis.src, axis.dst, UINT64_MAX / axis.size + 1, {}};
}

int32_t append_axes(std::vector<DeviceAxis>& list, std::span<const stride::Axis> axes) {
  int64_t reach = 0;
  for (const stride::Axis& axis : axes)
    reach += (axis.size - 1) * std::max(std::abs(axis.src), std::abs(axis.dst));
  const bool is_narrow = std::max(reach, stride::volume_of(axes)) <= INT32_MAX - kStrip;
  const auto first = static_cast<int32_t>(list.size());
  for (size_t index = axes.size(); index-- > 0;) {
    const stride::Axis &axis = axes[index], &next = axes[index ? index - 1 : 0];
    list.push_back(device_axis(axis));
    if (!is_narrow) continue;
    const auto shift = static_cast<uint32_t>(std::bit_width<uint64_t>(axis.size - 1) - 1);
    list.back().carry = {static_cast<uint32_t>(ceil_div(int64_t{1} << (32 + shift), axis.size)), shift,
                         static_cast<uint32_t>(next.src - axis.size * axis.src),
                         static_cast<uint32_t>(next.dst - axis.size * axis.dst)};
  }
  return first;
}

}  // namespace tensor0::cuda

// The arrays of a plan: built on the host, and sent to a device once.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "core/integer.h"
#include "core/stride/layout.h"
#include "cuda/device.h"
#include "cuda/stride/tables.h"

namespace tensor0::cuda {

class DeviceTable {
 public:
  // Gives the array's place, in bytes.
  template <class T>
  int64_t append(const std::vector<T>& values) {
    const auto place = std::ssize(bytes_);
    bytes_.resize(round_up(place + values.size() * sizeof(T), 16));
    if (!values.empty()) std::memcpy(bytes_.data() + place, values.data(), values.size() * sizeof(T));
    return place;
  }

  // The bytes on the device, good for work on this queue and for every replay of a graph that captures it.
  const char* on(const Queue& queue) const;

 private:
  struct Copy {
    int device;
    void* stream;
    std::shared_ptr<void> memory;
    bool is_captured;
  };

  std::vector<char> bytes_;
  mutable std::mutex mutex_;
  mutable std::vector<Copy> copies_;
};

// Collects a WorkList, and remembers where a table holds it.
template <class Entry>
class WorkListBuilder {
 public:
  void add(const Entry& entry, int64_t items) {
    entries_.push_back(entry);
    first_items_.push_back(items_);
    items_ += items;
  }

  void move_to(DeviceTable& table) {
    count_ = static_cast<int32_t>(entries_.size());
    while (items_ >> landmark_bits_ > count_) ++landmark_bits_;
    std::vector<int32_t> landmarks;
    for (int64_t mark = 0; mark <= (items_ >> landmark_bits_) + 1; ++mark) {
      const auto after = std::ranges::upper_bound(first_items_, mark << landmark_bits_);
      landmarks.push_back(static_cast<int32_t>(after - first_items_.begin() - 1));
    }
    landmarks_place_ = table.append(landmarks);
    entries_place_ = table.append(std::exchange(entries_, {}));
    first_items_place_ = table.append(std::exchange(first_items_, {}));
  }

  int64_t items() const { return items_; }

  WorkList<Entry> in(const char* table) const {
    return {reinterpret_cast<const Entry*>(table + entries_place_),
            reinterpret_cast<const int64_t*>(table + first_items_place_),
            reinterpret_cast<const int32_t*>(table + landmarks_place_),
            count_,
            landmark_bits_,
            items_};
  }

 private:
  std::vector<Entry> entries_;
  std::vector<int64_t> first_items_;
  int64_t items_ = 0, entries_place_ = 0, first_items_place_ = 0, landmarks_place_ = 0;
  int32_t count_ = 0, landmark_bits_ = 0;
};

DeviceAxis device_axis(const stride::Axis& axis);

// Appends `axes`, which run from outermost to innermost and are longer than 1, and gives the first's number.
int32_t append_axes(std::vector<DeviceAxis>& list, std::span<const stride::Axis> axes);

}  // namespace tensor0::cuda

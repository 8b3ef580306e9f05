// Plans are kept with the description that they were made from, so they live exactly as long as it does.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <mutex>
#include <typeindex>
#include <vector>

namespace tensor0 {

class Memos {
 public:
  // What `make()` gave the first time that this Value was asked for with this key.
  template <class Value>
  const Value& memo(std::array<int64_t, 3> key, auto make) const {
    const std::lock_guard lock(mutex_);
    for (const Memo& memo : memos_) {
      if (memo.key == key && memo.type == typeid(Value)) return *static_cast<const Value*>(memo.value.get());
    }
    const std::shared_ptr<const Value> value(new Value(make()));
    memos_.push_back({typeid(Value), key, value});
    return *value;
  }

 private:
  struct Memo {
    std::type_index type;
    std::array<int64_t, 3> key;
    std::shared_ptr<const void> value;
  };
  mutable std::recursive_mutex mutex_;
  mutable std::vector<Memo> memos_;
};

}  // namespace tensor0

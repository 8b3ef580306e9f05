// Plans are kept with the description that they were made from, so they live exactly as long as it does.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <typeindex>
#include <utility>

namespace tensor0 {

// It takes no lock, so a process that is forked while another thread plans does not wait for that thread.
class Memos {
 public:
  ~Memos() {
    for (const Memo* memo = newest_; memo;) delete std::exchange(memo, memo->older);
  }

  // What `make()` gave for this Value and this key. Of threads that make it at once, the first to finish
  // wins.
  template <class Value>
  const Value& memo(std::array<int64_t, 3> key, auto make) const {
    std::unique_ptr<Memo> made;
    for (const Memo* newest = newest_;;) {
      for (const Memo* memo = newest; memo; memo = memo->older) {
        if (memo->key == key && memo->type == typeid(Value))
          return *static_cast<const Value*>(memo->value.get());
      }
      if (!made)
        made.reset(new Memo{typeid(Value), key, std::shared_ptr<const Value>(new Value(make())), nullptr});
      made->older = newest;
      if (newest_.compare_exchange_strong(newest, made.get())) newest = made.release();
    }
  }

 private:
  struct Memo {
    std::type_index type;
    std::array<int64_t, 3> key;
    std::shared_ptr<const void> value;
    const Memo* older;
  };
  mutable std::atomic<const Memo*> newest_ = nullptr;
};

}  // namespace tensor0

// Thread-safe maps from a descriptor's text to what was prepared from it, bounded in bytes.
#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace tensor0 {

// One for all caches. A fork waits for it, so a child never inherits it locked.
std::mutex& text_cache_mutex();

struct CacheUsage {
  const char* name;
  size_t hits = 0, misses = 0, bytes = 0;
};

// The entries of one or more caches. Beyond the limit they go at random, since dropping the least recently
// used would miss at every step of a cycle that is only a little too long. The newest always stays.
class CacheStore {
 public:
  explicit CacheStore(size_t limit) : limit_(limit) {}

  // Gives the number of a new, empty cache.
  size_t add_cache(const char* name);
  std::shared_ptr<const void> find(size_t cache, std::string_view text);
  // Gives `value`, or the one that another thread has stored meanwhile.
  std::shared_ptr<const void> keep(size_t cache, std::string_view text, std::shared_ptr<const void> value,
                                   size_t bytes);

  size_t limit() const;
  void set_limit(size_t limit);
  // Drops all entries, and resets the counts.
  void clear();
  std::vector<CacheUsage> usage() const;

 private:
  struct Entry {
    size_t cache;
    std::string text;
    std::shared_ptr<const void> value;
    size_t bytes;
  };
  using Entries = std::vector<std::unique_ptr<const Entry>>;

  // Every call looks its descriptor up, and a long one costs more to hash than to compare. Equality still
  // reads all of it.
  struct SampledHash {
    size_t operator()(std::string_view text) const;
  };

  struct Cache {
    CacheUsage usage;
    std::unordered_map<std::string_view, const Entry*, SampledHash> index;
  };

  // Takes entries out until the rest fit in `room`. The caller destroys them once it has left the lock.
  Entries shrink_to(size_t room);

  size_t limit_, bytes_ = 0;
  uint64_t random_state_ = 0;
  Entries entries_;
  std::vector<Cache> caches_;
};

// The store of layouts, products, networks and recouplings, whose limit set_cache_limit changes.
CacheStore& plan_store();

template <class Value>
class TextCache {
 public:
  // The bytes that a value holds, or may come to hold in its memos. Its text is counted apart.
  using Weigh = size_t (*)(const Value&, std::string_view text);

  // A cache in plan_store(), which must never be destroyed.
  explicit TextCache(const char* name, Weigh weigh = weigh_by_text)
      : store_(plan_store()), cache_(store_.add_cache(name)), weigh_(weigh) {}

  // A cache with a store of its own.
  TextCache(size_t max_entries, size_t max_text_bytes)
      : own_store_(std::make_unique<CacheStore>(max_text_bytes)),
        store_(*own_store_),
        cache_(store_.add_cache("operator_texts")),
        weigh_(nullptr),
        least_bytes_(max_text_bytes / max_entries) {}

  // `make` runs outside the lock, so a slow preparation does not hold up other threads.
  template <class Make>
  std::shared_ptr<const Value> get(std::string_view text, Make make) {
    if (auto found = store_.find(cache_, text))
      return std::static_pointer_cast<const Value>(std::move(found));
    const std::shared_ptr<const Value> made = make();
    const size_t bytes = std::max(least_bytes_, text.size() + (weigh_ ? weigh_(*made, text) : 0));
    return std::static_pointer_cast<const Value>(store_.keep(cache_, text, made, bytes));
  }

 private:
  // A number takes 8 bytes, and 2 to 6 in a text. Kernels' plans of it take as much again.
  static size_t weigh_by_text(const Value&, std::string_view text) { return 512 + 8 * text.size(); }

  const std::unique_ptr<CacheStore> own_store_;
  CacheStore& store_;
  const size_t cache_;
  const Weigh weigh_;
  const size_t least_bytes_ = 0;
};

}  // namespace tensor0

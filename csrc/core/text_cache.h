// A thread-safe, bounded map from a descriptor's text to what was prepared from it.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>

namespace tensor0 {

// One for all caches. A fork waits for it, so a child never inherits it locked.
std::mutex& text_cache_mutex();

template <class Value>
class TextCache {
 public:
  // The least recently used entries go once either bound is passed. The newest always stays.
  TextCache(size_t max_entries, size_t max_text_bytes)
      : max_entries_(max_entries), max_text_bytes_(max_text_bytes) {}

  // `make` runs outside the lock, so a slow preparation does not hold up other threads.
  template <class Make>
  std::shared_ptr<const Value> get(std::string_view text, Make make) {
    {
      const std::lock_guard lock(text_cache_mutex());
      if (auto value = touch(text)) return value;
    }
    std::shared_ptr<const Value> made = make();
    std::list<Entry> evicted;
    const std::lock_guard lock(text_cache_mutex());
    if (auto value = touch(text)) return value;
    entries_.push_front({std::string(text), made});
    index_.emplace(entries_.front().text, entries_.begin());
    text_bytes_ += text.size();
    while (entries_.size() > 1 && (entries_.size() > max_entries_ || text_bytes_ > max_text_bytes_)) {
      text_bytes_ -= entries_.back().text.size();
      index_.erase(entries_.back().text);
      evicted.splice(evicted.begin(), entries_, std::prev(entries_.end()));
    }
    return made;
  }

 private:
  struct Entry {
    std::string text;
    std::shared_ptr<const Value> value;
  };

  // Every call looks its descriptor up, and a long one costs more to hash than to compare. Equality
  // still reads all of it.
  struct SampledHash {
    size_t operator()(std::string_view text) const {
      constexpr size_t kSamples = 8, kSampleBytes = 128;
      const std::hash<std::string_view> hash;
      if (text.size() <= kSamples * kSampleBytes) return hash(text);
      size_t mixed = text.size();
      for (size_t i = 0; i < kSamples; ++i) {
        mixed =
            mixed * 31 + hash(text.substr((text.size() - kSampleBytes) * i / (kSamples - 1), kSampleBytes));
      }
      return mixed;
    }
  };

  std::shared_ptr<const Value> touch(std::string_view text) {
    const auto found = index_.find(text);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->value;
  }

  const size_t max_entries_, max_text_bytes_;
  size_t text_bytes_ = 0;
  std::list<Entry> entries_;
  std::unordered_map<std::string_view, typename std::list<Entry>::iterator, SampledHash> index_;
};

}  // namespace tensor0

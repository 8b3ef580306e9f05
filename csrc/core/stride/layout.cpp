#include "core/stride/layout.h"

#include <algorithm>
#include <cstdlib>
#include <limits>

#include "core/error.h"
#include "core/integer.h"
#include "core/text_cache.h"
#include "core/token_reader.h"
#include "core/token_writer.h"

namespace tensor0::stride {
namespace {

struct Side {
  const char* name;
  const char* verb;
  int64_t Axis::* stride;
  int64_t Record::* offset;
};
constexpr Side kSource = {"src", "reads", &Axis::src, &Record::src_offset};
constexpr Side kDestination = {"dst", "writes", &Axis::dst, &Record::dst_offset};

std::string describe(const Record& record, const Side& side) {
  std::vector<int64_t> shape, strides;
  for (const Axis& axis : record.axes) shape.push_back(axis.size), strides.push_back(axis.*side.stride);
  return concat("shape=", tuple_text(shape), ", ", side.name, "_strides=", tuple_text(strides), ", ",
                side.name, "_offset=", record.*side.offset);
}

void check_size(const char* name, int64_t size) {
  if (size < 0 || size > kMaxSize) reject("layout: ", name, " must be between 0 and 2^48, got ", size, ".");
}

// `axes` are those of `record` that address this side; none is empty.
void check_addresses(const Record& record, size_t index, std::span<const Axis> axes, const Side& side,
                     int64_t size) {
  int64_t lowest = record.*side.offset, highest = lowest;
  for (const Axis& axis : axes) {
    int64_t reach;
    const bool overflows = __builtin_mul_overflow(axis.size - 1, axis.*side.stride, &reach);
    int64_t& end = reach < 0 ? lowest : highest;
    if (overflows || __builtin_add_overflow(end, reach, &end)) {
      reject("layout: the addresses of record ", index, " overflow (", describe(record, side),
             "). Use smaller strides.");
    }
  }
  if (lowest < 0 || highest >= size) {
    reject("layout: record ", index, " ", side.verb, " index ", lowest < 0 ? lowest : highest, ", but ",
           side.name, "_size is ", size, " (", describe(record, side),
           "). Change the record, or give a larger ", side.name, "_size.");
  }
}

// The axes of one record, on the stack: a plan has thousands of records, of a few axes each.
class Axes {
 public:
  Axes() {}  // The axes stay uninitialised.

  void append(Axis axis) { axes_[count_++] = axis; }

  // Puts `axis` after all those that it does not come before, so the order is stable.
  void insert(Axis axis, auto comes_before) {
    size_t place = count_++;
    for (; place > 0 && comes_before(axis, axes_[place - 1]); --place) axes_[place] = axes_[place - 1];
    axes_[place] = axis;
  }

  std::span<const Axis> all() const { return {axes_, count_}; }

 private:
  Axis axes_[kMaxRank];
  size_t count_ = 0;
};

// Points `axis` forwards, on the destination if it moves there and else on the source.
Axis oriented(Record& record, Axis axis) {
  if ((axis.dst ? axis.dst : axis.src) >= 0) return axis;
  record.src_offset += (axis.size - 1) * axis.src;
  record.dst_offset += (axis.size - 1) * axis.dst;
  return {axis.size, -axis.src, -axis.dst};
}

// Appends axes of one role in order, merging those that are contiguous on both sides.
void append_axes(Record& record, std::span<const Axis> axes, bool reduced) {
  const auto is_outer = [](const Axis& a, const Axis& b) {
    return std::pair(a.dst, a.src) > std::pair(b.dst, b.src);
  };
  Axes sorted;
  for (const Axis& axis : axes) {
    if (axis.size != 1) sorted.insert(oriented(record, axis), is_outer);
  }
  const size_t first = record.axes.size();
  for (const Axis& axis : sorted.all()) {
    Axis* outer = record.axes.size() > first ? &record.axes.back() : nullptr;
    if (outer && outer->src == axis.src * axis.size && outer->dst == axis.dst * axis.size) {
      *outer = {outer->size * axis.size, axis.src, axis.dst};
    } else {
      record.reduced |= uint64_t{reduced} << record.axes.size();
      record.axes.push_back(axis);
    }
  }
}

void prepare(Record& record, size_t index, int64_t src_size, int64_t dst_size) {
  if (std::ssize(record.axes) > kMaxRank) {
    reject("layout: record ", index, " has ", record.axes.size(), " axes; the limit is ", kMaxRank, ".");
  }
  Axes plain, reduced, written;
  for (size_t axis = 0; axis < record.axes.size(); ++axis) {
    const Axis& entry = record.axes[axis];
    if (entry.size < 0)
      reject("layout: record ", index, " has a negative length (", describe(record, kSource), ").");
    record.is_reduced(axis) ? reduced.append({entry.size, entry.src, 0}) : plain.append(entry);
    if (!record.is_reduced(axis) && entry.dst != 0) written.append(entry);
  }
  const int64_t volume = record.volume(), plain_volume = record.reduced ? volume_of(plain.all()) : volume;
  if (std::max(plain_volume, volume) > kMaxSize) {
    reject("layout: record ", index, " has more than 2^48 elements (", describe(record, kSource), ").");
  }
  // A destination with an empty fibre is still a destination, so it is checked too.
  if (plain_volume > 0 || (!written.all().empty() && volume_of(written.all()) > 0))
    check_addresses(record, index, written.all(), kDestination, dst_size);
  if (volume == 0) {
    record = {0, 0, {{0, 0, 1}}, 0, record.coefficient};
    return;
  }
  check_addresses(record, index, record.axes, kSource, src_size);

  record.axes.clear();
  record.reduced = 0;
  append_axes(record, plain.all(), false);
  if (!reduced.all().empty()) append_axes(record, reduced.all(), true);
}

std::vector<Record> prepare_all(std::vector<Record> records, int64_t src_size, int64_t dst_size) {
  check_size("src_size", src_size);
  check_size("dst_size", dst_size);
  if (std::ssize(records) > kMaxRecords)
    reject("layout: there are ", records.size(), " records; the limit is ", kMaxRecords, ".");
  for (size_t index = 0; index < records.size(); ++index) prepare(records[index], index, src_size, dst_size);
  return records;
}

int64_t total_volume(const std::vector<Record>& records) {
  int64_t total = 0;
  for (const Record& record : records) {
    if ((total += record.volume()) > kMaxSize)
      reject("layout: the records have more than 2^48 elements together.");
  }
  return total;
}

std::shared_ptr<const Layout> parse(std::string_view text) {
  TokenReader tokens(text, "layout", "Pass the descriptor of a torch_tensor0.stride.Layout.");
  tokens.expect_header("tensor0-layout", kLayoutVersion);
  const auto src_size = tokens.number<int64_t>("src_size"), dst_size = tokens.number<int64_t>("dst_size");
  const int64_t coefficients = tokens.integer("the number of coefficients", 0, kMaxRecords);
  const int64_t count = tokens.integer("the number of records", 0, kMaxRecords);
  std::vector<Record> records;
  while (std::ssize(records) < count) {
    Record record;
    record.coefficient = tokens.integer("a coefficient index",
                                        records.empty() ? 0 : records.back().coefficient, coefficients - 1);
    record.src_offset = tokens.number<int64_t>("src_offset");
    record.dst_offset = tokens.number<int64_t>("dst_offset");
    record.reduced = tokens.number<uint64_t>("the mask of reduced axes");
    record.axes.resize(tokens.integer("a rank", 0, kMaxRank));
    if (record.axes.size() < 64 && record.reduced >> record.axes.size())
      tokens.malformed("a reduced axis does not exist");
    for (Axis& axis : record.axes) {
      axis = {tokens.number<int64_t>("a length"), tokens.number<int64_t>("a stride"),
              tokens.number<int64_t>("a stride")};
    }
    records.push_back(std::move(record));
  }
  if (!tokens.done()) tokens.malformed("it goes on after its last record");
  return std::make_shared<Layout>(std::move(records), src_size, dst_size, coefficients);
}

// The layout, and room for what kernels memoise with it: for each record a destination and a piece of work,
// and for a tiny one a list of its elements.
size_t bytes_of(const Layout& layout, std::string_view) {
  constexpr size_t kPerLayout = 1024, kPerRecord = 192, kPerAxis = 2 * sizeof(Axis), kPerListed = 12;
  constexpr int64_t kTinyRecord = 64;
  size_t bytes = kPerLayout;
  for (const Record& record : layout.records) {
    const int64_t volume = record.volume();
    bytes +=
        kPerRecord + kPerAxis * record.axes.capacity() + (volume <= kTinyRecord ? kPerListed * volume : 0);
  }
  return bytes;
}

TextCache<Layout>& cache() {
  static auto& layouts = *new TextCache<Layout>("layouts", bytes_of);
  return layouts;
}

constexpr std::string_view kAliasPrefix = "tensor0-alias ";
std::atomic<uint64_t> aliases_made = 0;
// Guarded by text_cache_mutex(). Never destroyed, since an alias may outlive any static.
auto& aliases = *new std::unordered_map<std::string_view, const LayoutAlias*>;

std::shared_ptr<const Layout> aliased_layout(std::string_view text) {
  const std::lock_guard lock(text_cache_mutex());
  const auto found = aliases.find(text);
  if (found == aliases.end()) {
    reject("layout '", TokenReader::printable(text), "' names no Layout that exists. Pass a descriptor.");
  }
  return found->second->layout;
}

}  // namespace

int64_t volume_of(std::span<const Axis> axes) {
  int64_t volume = 1;
  for (const Axis& axis : axes) volume = saturating_product(volume, axis.size);
  return volume;
}

std::span<const Axis> Record::kept() const { return {axes.begin(), std::ranges::find(axes, 0, &Axis::dst)}; }

bool is_nested(std::vector<Axis> axes, int64_t Axis::* side) {
  const auto is_finer = [&](const Axis& a, const Axis& b) { return std::abs(a.*side) < std::abs(b.*side); };
  Axes sorted;
  for (const Axis& axis : axes) {
    if (axis.size <= 1 || axis.*side == 0) continue;
    if (std::ssize(sorted.all()) == kMaxRank) return false;  // Each at least doubles the reach.
    sorted.insert(axis, is_finer);
  }
  int64_t reach = 0;
  for (const Axis& axis : sorted.all()) {
    if (std::abs(axis.*side) <= reach) return false;
    reach += (axis.size - 1) * std::abs(axis.*side);
  }
  return true;
}

Layout::Layout(std::vector<Record> given, int64_t src_size, int64_t dst_size, int64_t coefficients)
    : records(prepare_all(std::move(given), src_size, dst_size)),
      src_size(src_size),
      dst_size(dst_size),
      coefficients(coefficients),
      volume(total_volume(records)) {}

std::string Layout::text() const {
  TokenWriter text("tensor0-layout");
  text.append(kLayoutVersion, src_size, dst_size, coefficients, records.size());
  for (const Record& record : records) {
    text.start_line(record.coefficient, record.src_offset, record.dst_offset, record.reduced,
                    record.axes.size());
    for (const Axis& axis : record.axes) text.append(axis.size, axis.src, axis.dst);
  }
  return std::move(text).finish();
}

std::shared_ptr<const Layout> load_layout(std::string_view text) {
  return text.starts_with(kAliasPrefix) ? aliased_layout(text)
                                        : cache().get(text, [&] { return parse(text); });
}

LayoutAlias::LayoutAlias(std::shared_ptr<const Layout> given)
    : text(concat(kAliasPrefix, ++aliases_made)), layout(std::move(given)) {
  const std::lock_guard lock(text_cache_mutex());
  aliases.emplace(text, this);
}

LayoutAlias::~LayoutAlias() {
  const std::lock_guard lock(text_cache_mutex());
  aliases.erase(text);
}

std::string remember_layout(std::shared_ptr<const Layout> layout) {
  std::string text = layout->text();
  cache().get(text, [&] { return layout; });
  return text;
}

}  // namespace tensor0::stride

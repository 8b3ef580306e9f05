#include "core/stride/layout.h"

#include <algorithm>
#include <cstdlib>
#include <limits>

#include "core/error.h"
#include "core/integer.h"
#include "core/text_cache.h"
#include "core/token_reader.h"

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

// Points each axis forwards, on the destination if it moves there and else on the source.
void orient(Record& record, std::vector<Axis>& axes) {
  for (Axis& axis : axes) {
    if ((axis.dst ? axis.dst : axis.src) >= 0) continue;
    record.src_offset += (axis.size - 1) * axis.src;
    record.dst_offset += (axis.size - 1) * axis.dst;
    axis = {axis.size, -axis.src, -axis.dst};
  }
}

// Appends axes of one role in order, merging those that are contiguous on both sides.
void append_axes(Record& record, std::vector<Axis> axes, bool reduced) {
  std::erase_if(axes, [](const Axis& axis) { return axis.size == 1; });
  orient(record, axes);
  std::ranges::stable_sort(axes, std::greater(),
                           [](const Axis& axis) { return std::pair(axis.dst, axis.src); });
  const size_t first = record.axes.size();
  for (const Axis& axis : axes) {
    Axis* outer = record.axes.size() > first ? &record.axes.back() : nullptr;
    if (outer && outer->src == axis.src * axis.size && outer->dst == axis.dst * axis.size) {
      *outer = {outer->size * axis.size, axis.src, axis.dst};
    } else {
      record.reduced |= uint64_t{reduced} << record.axes.size();
      record.axes.push_back(axis);
    }
  }
}

Record prepare(const Record& given, size_t index, int64_t src_size, int64_t dst_size) {
  if (std::ssize(given.axes) > kMaxRank) {
    reject("layout: record ", index, " has ", given.axes.size(), " axes; the limit is ", kMaxRank, ".");
  }
  std::vector<Axis> plain, reduced;
  for (size_t axis = 0; axis < given.axes.size(); ++axis) {
    const Axis& entry = given.axes[axis];
    if (entry.size < 0)
      reject("layout: record ", index, " has a negative length (", describe(given, kSource), ").");
    given.is_reduced(axis) ? reduced.push_back({entry.size, entry.src, 0}) : plain.push_back(entry);
  }
  if (std::max(volume_of(plain), given.volume()) > kMaxSize) {
    reject("layout: record ", index, " has more than 2^48 elements (", describe(given, kSource), ").");
  }
  const Record nothing = {0, 0, {{0, 0, 1}}, 0, given.coefficient};
  // A destination with an empty fibre is still a destination, so it is checked too.
  std::vector<Axis> written = plain;
  std::erase_if(written, [&](const Axis& axis) { return axis.dst == 0; });
  const bool is_empty = given.volume() == 0;
  if (volume_of(written) == 0 || (volume_of(plain) == 0 && written.empty())) return nothing;
  check_addresses(given, index, written, kDestination, dst_size);
  if (!is_nested(written, &Axis::dst)) {
    reject("layout: record ", index, " may write one element twice, because its axes do not nest (",
           describe(given, kDestination), "). Split it into several records.");
  }
  if (is_empty) return nothing;
  check_addresses(given, index, given.axes, kSource, src_size);

  Record record = {given.src_offset, given.dst_offset, {}, 0, given.coefficient};
  append_axes(record, std::move(plain), false);
  append_axes(record, std::move(reduced), true);
  return record;
}

std::vector<Record> prepare_all(std::vector<Record> records, int64_t src_size, int64_t dst_size) {
  check_size("src_size", src_size);
  check_size("dst_size", dst_size);
  if (std::ssize(records) > kMaxRecords)
    reject("layout: there are ", records.size(), " records; the limit is ", kMaxRecords, ".");
  for (size_t index = 0; index < records.size(); ++index)
    records[index] = prepare(records[index], index, src_size, dst_size);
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

TextCache<Layout>& cache() {
  // Never destroyed: plans hold device memory, and its allocator may be gone by the time the process ends.
  static auto& layouts = *new TextCache<Layout>(4096, 256 << 20);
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
  std::erase_if(axes, [&](const Axis& axis) { return axis.size <= 1 || axis.*side == 0; });
  std::ranges::sort(axes, {}, [&](const Axis& axis) { return std::abs(axis.*side); });
  int64_t reach = 0;
  for (const Axis& axis : axes) {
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
  std::string text = concat("tensor0-layout ", kLayoutVersion, " ", src_size, " ", dst_size, " ",
                            coefficients, " ", records.size());
  const auto append = [&](auto... numbers) { ((text += ' ', text += std::to_string(numbers)), ...); };
  for (const Record& record : records) {
    text += ';' + std::to_string(record.coefficient);
    append(record.src_offset, record.dst_offset, record.reduced, record.axes.size());
    for (const Axis& axis : record.axes) append(axis.size, axis.src, axis.dst);
  }
  return text;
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

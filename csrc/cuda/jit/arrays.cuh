// The operations that cross the entries of arrays; see [Crews] in crew_plan.h. Each adds in a fixed order.
namespace tensor0 {

template <int kLeftSize, int kRightSize, int kTerms, int kTurned>
struct Product {
  static constexpr int kDepth = kTerms, kRows = kLeftSize / kDepth, kColumns = kRightSize / kDepth;
  static constexpr int kSize = kRows * kColumns;

  static TENSOR0_FORMULA ProductShape shape() {
    return product_shape(kLeftSize, kRightSize, kDepth, kTurned);
  }
  // Spelled out, so that the compiler sees that all entries of a product with a vector read the same vector.
  static TENSOR0_FORMULA int row(int e) { return kRows == 1 ? 0 : e / kColumns; }
  static TENSOR0_FORMULA int column(int e) { return kRows == 1 ? e : e % kColumns; }
};

// A factor gives `kCount` terms of one of its rows or columns, from term `first` on.
template <int kOuter, int kInner>
struct PublishedFactor {
  const Real* entries;

  // `lanes` counts from this thread's path to the one that is read.
  TENSOR0_FORMULA Real term(int outer, int k, int lanes = 0) const {
    return entries[(outer * kOuter + k * kInner) * kExchangePitch + lanes];
  }

  // That term of kVector neighbouring paths.
  TENSOR0_FORMULA Packet of_paths(int outer, int k, int lanes) const {
    return *reinterpret_cast<const Packet*>(entries + (outer * kOuter + k * kInner) * kExchangePitch + lanes);
  }

  template <int kCount>
  TENSOR0_FORMULA Packet terms(int outer, int first) const {
    Packet packet;
#pragma unroll
    for (int i = 0; i < kCount; ++i) packet.at[i] = term(outer, first + i);
    return packet;
  }
};

template <int kPitch>
struct TableFactor {
  const Real* rows;

  template <int kCount>
  TENSOR0_FORMULA Packet terms(int outer, int first) const {
    const int4 bits = __ldg(reinterpret_cast<const int4*>(rows + outer * kPitch + first));
    Packet packet;
    memcpy(&packet, &bits, sizeof packet);
    return packet;
  }
};

// Adds `kCount` terms to each of `kBlock` entries of a product: those that this thread has from slot `first`.
template <class P, int kCount, int kBlock, class Left, class Right>
TENSOR0_FORMULA void add_terms(const Walker& w, Left left, Right right, int first, int k,
                               Real (&sums)[kBlock]) {
#pragma unroll
  for (int slot = 0; slot < kBlock; ++slot) {
    const int e = min((first + slot) * kCrewPlanes + w.plane, P::kSize - 1);
    const Packet a = left.template terms<kCount>(P::row(e), k),
                 b = right.template terms<kCount>(P::column(e), k);
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[slot] = fma(a.at[i], b.at[i], sums[slot]);
  }
}

template <class P, class Left, class Right, class Write>
TENSOR0_FORMULA void multiply(const Walker& w, Left left, Right right, Write write) {
  constexpr int kSlots = (P::kSize + kCrewPlanes - 1) / kCrewPlanes, kBlock = kSlots < 8 ? kSlots : 8;
  constexpr int kWholePackets = P::kDepth / kVector * kVector;
  const auto multiply_block = [&](int first) {
    Real sums[kBlock] = {};
#pragma unroll 2
    for (int k = 0; k < kWholePackets; k += kVector) add_terms<P, kVector>(w, left, right, first, k, sums);
    if constexpr (kWholePackets < P::kDepth)
      add_terms<P, P::kDepth - kWholePackets>(w, left, right, first, kWholePackets, sums);
#pragma unroll
    for (int slot = 0; slot < kBlock; ++slot) {
      if (first + slot < kSlots) write(first + slot, sums[slot]);
    }
  };
  if constexpr (kSlots == kBlock) {
    if (P::kSize >= kCrewPlanes || w.plane < P::kSize) multiply_block(0);
  } else {
#pragma unroll 1
    for (int first = 0; first < kSlots; first += kBlock) multiply_block(first);
  }
}

// A product whose left factor (or right, if `kIsRight`) is a matrix for all paths, of which `columns` gives a
// packet of rows for each term. Reading an operand costs four times what a term does, so a thread takes a
// packet of rows of a packet of paths. The result goes to the exchange, from entry `first` on.
template <class P, bool kIsRight, class Columns, class Vectors>
TENSOR0_FORMULA void multiply_tile(const Walker& w, Columns columns, Vectors vectors, long long first) {
  constexpr int kRows = kIsRight ? P::kColumns : P::kRows, kVectors = P::kSize / kRows;
  constexpr int kRowPackets = (kRows + kVector - 1) / kVector;
  const int lanes = -(w.lane % kVector);
#pragma unroll 1
  for (int item = w.plane * kVector + w.lane % kVector; item < kRowPackets * kVectors;
       item += kCrewPlanes * kVector) {
    const int top = item % kRowPackets * kVector, vector = item / kRowPackets;
    Packet sums[kVector] = {};
#pragma unroll 4
    for (int k = 0; k < P::kDepth; ++k) {
      const Packet a = columns.template terms<kVector>(k, top), x = vectors.of_paths(vector, k, lanes);
#pragma unroll
      for (int n = 0; n < kVector * kVector; ++n) {
        Real& sum = sums[n / kVector].at[n % kVector];
        sum = fma(a.at[n / kVector], x.at[n % kVector], sum);
      }
    }
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const int e = kIsRight ? vector * kRows + top + i : (top + i) * kVectors + vector;
      if (top + i < kRows) *reinterpret_cast<Packet*>(&w.published(first + e) + lanes) = sums[i];
    }
  }
}

TENSOR0_FORMULA Real total_of_planes(const Walker& w, long long first) {
  Real total = w.published(first);
#pragma unroll
  for (int plane = 1; plane < kCrewPlanes; ++plane) total += w.published(first + plane);
  return total;
}

// Each plane adds the amounts that go to its own entries.
template <class Amounts, class Indices>
TENSOR0_FORMULA void scatter(const Walker& w, long long first, int size, int count, Amounts amounts,
                             Indices indices) {
  for (int e = w.plane; e < size; e += kCrewPlanes) w.published(first + e) = 0;
#pragma unroll 4
  for (int k = 0; k < count; ++k) {
    const unsigned e = entry_at(indices(k), size);
    if (e % kCrewPlanes == w.plane) w.published(first + e) += amounts(k);
  }
}

// Adds the products of the paths of a tile to the sums from `first` on. The paths are one more axis to sum
// over, so here a thread takes a block of entries of all paths. If shared memory has room, the terms of
// kPendingPositions steps first gather there, from `pending` on. The way back ends at position 0.
template <class P, class Left, class Right>
TENSOR0_FORMULA void sum_product(const Walker& w, int first, int pending, int position, Left left,
                                 Right right) {
  constexpr int kThreads = kCrewPlanes * kPlaneSize, kPendingPositions = 32;
  constexpr int kSide = P::kSize >= 3 * kThreads ? 4 : P::kSize >= kThreads ? 2 : 1;
  constexpr int kHigh = kSide < P::kRows ? kSide : P::kRows,
                kWide = kSide < P::kColumns ? kSide : P::kColumns;
  constexpr int kDown = (P::kRows + kHigh - 1) / kHigh, kAcross = (P::kColumns + kWide - 1) / kWide;
  // Four neighbouring lanes take two by two blocks, as shared memory serves such pairs of lanes at once.
  constexpr int kPairsAcross = (kAcross + 1) / 2, kBlocks = (kDown + 1) / 2 * kPairsAcross * 4;
#pragma unroll 1
  for (int block = threadIdx.x; block < kBlocks; block += kThreads) {
    const int top = block / 4 / kPairsAcross * 2 + block / 2 % 2,
              side = block / 4 % kPairsAcross * 2 + block % 2;
    const auto row = [&](int n) { return top + n / kWide * kDown; };
    const auto column = [&](int n) { return side + n % kWide * kAcross; };
    Real sums[kHigh * kWide] = {};
#pragma unroll 1
    for (int k = 0; k < P::kDepth; ++k) {
      int path = 0;
#pragma unroll 1
      for (; path + kVector <= w.paths; path += kVector) {
#pragma unroll
        for (int n = 0; n < kHigh * kWide; ++n) {
          const Packet a = left.of_paths(min(row(n), P::kRows - 1), k, path - w.lane);
          const Packet b = right.of_paths(min(column(n), P::kColumns - 1), k, path - w.lane);
#pragma unroll
          for (int i = 0; i < kVector; ++i) sums[n] = fma(a.at[i], b.at[i], sums[n]);
        }
      }
#pragma unroll 1
      for (; path < w.paths; ++path) {
#pragma unroll
        for (int n = 0; n < kHigh * kWide; ++n) {
          sums[n] = fma(left.term(min(row(n), P::kRows - 1), k, path - w.lane),
                        right.term(min(column(n), P::kColumns - 1), k, path - w.lane), sums[n]);
        }
      }
    }
    if (top >= kDown || side >= kAcross) continue;
    const bool is_due = kPendingValues == 0 || position % kPendingPositions == 0;
#pragma unroll
    for (int n = 0; n < kHigh * kWide; ++n) {
      if (row(n) >= P::kRows || column(n) >= P::kColumns) continue;
      const int e = row(n) * P::kColumns + column(n);
      if constexpr (kPendingValues > 0) {
        sums[n] += w.pending[pending + e];
        w.pending[pending + e] = is_due ? 0 : sums[n];
      }
      if (is_due) atomicAdd(w.partials + first + e, sums[n]);
    }
  }
}

template <class T>
struct Term {
  int entry;
  T amount;
};

// Lanes that agree with the first of their kind in all `terms`' entries add up their amounts pairwise. That
// lane gets the sums, and the others get 0. The neighbours that an interpolation reads always agree together.
template <class T, int kCount>
TENSOR0_FORMULA void merge_lanes(Term<T> (&terms)[kCount]) {
  const unsigned lane = threadIdx.x % kPlaneSize;
  unsigned alike = __match_any_sync(0xFFFFFFFF, terms[0].entry);
  if constexpr (kCount > 1) {
    bool agrees = true;
#pragma unroll
    for (int i = 1; i < kCount; ++i)
      agrees &= __shfl_sync(0xFFFFFFFF, terms[i].entry, __ffs(alike) - 1) == terms[i].entry;
    const unsigned agreeing = __ballot_sync(0xFFFFFFFF, agrees);
    alike = agrees ? alike & agreeing : 0;
  }
  const unsigned rank = __popc(alike & ((1u << lane) - 1));
  unsigned later = alike & (0xFFFFFFFE << lane);
  for (unsigned bit = 1; __any_sync(0xFFFFFFFF, later); bit *= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const T other = __shfl_sync(0xFFFFFFFF, terms[i].amount, __ffs(later) - 1);
      if (later) terms[i].amount += other;
    }
    later &= __ballot_sync(0xFFFFFFFF, !(rank & bit));
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) terms[i].amount = rank == 0 ? terms[i].amount : 0;
}

TENSOR0_FORMULA unsigned bits_of(float value) { return __float_as_uint(value); }
TENSOR0_FORMULA unsigned long long bits_of(double value) { return __double_as_longlong(value); }

// `word` is the first of the words of one sum; see [Exact sums] in sum_layout.h.
TENSOR0_FORMULA void add_exactly(unsigned long long* word, Real amount) {
  using Format = ExactFormat<Real>;
  using Digits = decltype(bits_of(amount));
  constexpr Digits kLimbMask = (1 << Format::kLimbBits) - 1, kLeadingBit = Digits{1} << Format::kFractionBits;
  const unsigned field = (bits_of(amount) >> Format::kFractionBits) & Format::kTopExponent,
                 exponent = max(field, 1u);
  if (field == Format::kTopExponent) {
    atomicAdd(reinterpret_cast<double*>(word + Format::kLimbs * kExactEntries), amount);
    return;
  }
  word += exponent / Format::kLimbBits * kExactEntries;
  const unsigned shift = exponent % Format::kLimbBits;
  const Digits digits = (bits_of(amount) & (kLeadingBit - 1)) | (field ? kLeadingBit : 0);
  const Digits upper = digits >> (Format::kLimbBits - shift);
#pragma unroll
  for (int i = 0; i < Format::kPieces; ++i, word += kExactEntries) {
    const int piece = (i ? upper >> (i - 1) * Format::kLimbBits : digits << shift) & kLimbMask;
    atomicAdd(word, static_cast<unsigned long long>(amount < 0 ? -piece : piece));
  }
}

// Adds each path's amounts to their entries among the exact sums from `first` on.
template <int kCount>
TENSOR0_FORMULA void sum_exactly(const Walker& w, int first, const Term<Real> (&given)[kCount]) {
  Term<Real> terms[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) terms[i] = {given[i].entry, w.lane < w.paths ? given[i].amount : 0};
  merge_lanes(terms);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (terms[i].amount != 0) add_exactly(w.exact_sums + first + terms[i].entry, terms[i].amount);
  }
}

// The rest serve setup and finish, where a cube shares out the entries of each array.
template <class P, class Left, class Right>
TENSOR0_FORMULA double product_entry(int e, Left left, Right right) {
  const ProductShape shape = P::shape();
  const int left_start = P::row(e) * shape.left.outer, right_start = P::column(e) * shape.right.outer;
  double sum = 0;
#pragma unroll 4
  for (int k = 0; k < P::kDepth; ++k)
    sum = fma(left(left_start + k * shape.left.inner), right(right_start + k * shape.right.inner), sum);
  return sum;
}

template <class Amounts, class Indices>
TENSOR0_FORMULA void scatter_once(double* result, int size, int count, Amounts amounts, Indices indices) {
  for (int e = threadIdx.x; e < size; e += blockDim.x) result[e] = 0;
  __syncthreads();
  for (int first = 0; threadIdx.x < kPlaneSize && first < count; first += kPlaneSize) {
    const int k = first + threadIdx.x;
    Term<double> term[1] = {};
    if (k < count) term[0] = {entry_at(indices(k), size), amounts(k)};
    merge_lanes(term);
    // The atomic only saves waiting for the old sum.
    if (term[0].amount != 0) atomicAdd(result + term[0].entry, term[0].amount);
    __syncwarp();
  }
  __syncthreads();
}

}  // namespace tensor0

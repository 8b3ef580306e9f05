// A Stockham transform of kLength points in shared memory: a whole one, or one pass of a longer one.
//
// The renderer defines Real and the fields of a FourierKernel before this. A cube has kColumns teams, each
// with a transform. Before and after it, unit u of a team holds the entries u + i kTeam.
namespace tensor0 {

using M = DeviceMath<Real>;
using Value = Phasor<M>;
struct alignas(2 * sizeof(Real)) Stored {
  Value value;
};

extern __shared__ Stored shared[];

constexpr int kLength = 1 << kLogLength, kDepth = 1 << kLogDepth, kTeam = kLength / kDepth;
// The odd radix goes first, where there are no twiddles.
constexpr int kLogFirstRadix = (kLogLength - 1) % kLogDepth + 1;

// One empty slot after every kDepth spreads the strided writes over all the banks.
TENSOR0_FORMULA constexpr int padded(int index) { return index + index / kDepth; }

// exp(-2 pi i k / 2^log_count).
TENSOR0_FORMULA Value root(int k, int log_count) {
  const Real half_turns = static_cast<Real>(-k) * static_cast<Real>(__int_as_float((128 - log_count) << 23));
  Value value;
  M::sincos_half_turns(half_turns, value.im, value.re);
  return value;
}

// Multiplies entry i by root(first + i step). Two exact roots keep the chains of products short.
template <bool kHasFirst>
TENSOR0_FORMULA void rotate(Value (&values)[kDepth], int first, int step, int log_count) {
  const Value one = root(step, log_count), four = root(4 * step, log_count);
  Value low[4], high = four;
  if (kHasFirst) low[0] = root(first, log_count);
  low[1] = kHasFirst ? low[0] * one : one;
  low[2] = low[1] * one, low[3] = low[2] * one;
#pragma unroll
  for (int i = kHasFirst ? 0 : 1; i < kDepth; ++i) {
    if (i > 4 && i % 4 == 0) high = high * four;
    values[i] = values[i] * (i < 4 ? low[i] : i % 4 == 0 && !kHasFirst ? high : high * low[i % 4]);
  }
}

// A cube that convolves many short rows works out each root once, and keeps it after the teams' slots.
struct RootTables {
  static TENSOR0_FORMULA Stored* twist() { return shared + kColumns * padded(kLength); }
  // For the stage that makes transforms of `size` points. Sizes differ by a factor of kDepth, so all fit.
  static TENSOR0_FORMULA Stored* stage(int size) {
    return twist() + (size == kLength ? kLength : 2 * kLength + size);
  }

  static TENSOR0_FORMULA void fill() {
    for (int j = threadIdx.x; j < kLength; j += kColumns * kTeam) twist()[j] = {root(j, kLogLength + 2)};
#pragma unroll 1
    for (int log_done = kLogFirstRadix; log_done < kLogLength; log_done += kLogDepth) {
      for (int j = threadIdx.x; j < kDepth << log_done; j += kColumns * kTeam)
        stage(kDepth << log_done)[j] = {
            root((j >> log_done) * (j & ((1 << log_done) - 1)), log_done + kLogDepth)};
    }
    __syncthreads();
  }
};

struct Team {
  // In a pass, neighbouring units belong to neighbouring teams, whose entries are neighbours in memory.
  static constexpr int kSlotStride = kIsPass ? kColumns : 1;
  int unit, column;
  Stored* slots;

  TENSOR0_FORMULA Team()
      : unit(kIsPass ? threadIdx.x / kColumns : threadIdx.x % kTeam),
        column(kIsPass ? threadIdx.x % kColumns : threadIdx.x / kTeam),
        slots(shared + column * (kIsPass ? 1 : padded(kLength))) {}

  static TENSOR0_FORMULA void meet() { !kIsPass&& kTeam <= kPlaneSize ? __syncwarp() : __syncthreads(); }

  // Sums split into parts that pad separately, which leaves one address and constant offsets.
  TENSOR0_FORMULA Stored& slot(int base, int offset) const {
    return (slots + padded(base) * kSlotStride)[padded(offset) * kSlotStride];
  }

  template <int kLogDone = 0>
  TENSOR0_FORMULA void transform(Value (&values)[kDepth]) const {
    constexpr int kLogRadix = kLogDone ? kLogDepth : kLogFirstRadix;
    constexpr int kRadix = 1 << kLogRadix, kDone = 1 << kLogDone, kButterflies = kDepth / kRadix;
    const int phase = unit % kDone;
    if (kLogDone && kKeepsRoots) {
#pragma unroll
      for (int i = 1; i < kDepth; ++i)
        values[i] = values[i] * Stored((RootTables::stage(kDone * kRadix) + phase)[i * kDone]).value;
    } else if (kLogDone) {
      rotate<false>(values, 0, phase, kLogDone + kLogRadix);
    }
#pragma unroll
    for (int b = 0; b < kButterflies; ++b) short_transform<kRadix, kButterflies>(values + b);
    if constexpr (kLogDone + kLogRadix < kLogLength) {
      meet();
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const int offset = i % kButterflies * kTeam * kRadix + i / kButterflies * kDone;
        slot((unit - phase) * kRadix + phase, offset) = {values[i]};
      }
      meet();
#pragma unroll
      for (int i = 0; i < kDepth; ++i) values[i] = Stored(slot(unit, i * kTeam)).value;
      transform<kLogDone + kLogRadix>(values);
    }
  }
};

// A unit's entries of a whole transform, `first + i * stride`, and the ways to fill and store them.
struct Entries {
  const FourierWork& work;
  long long member, number;
  int log_length, first, stride;

  TENSOR0_FORMULA void draw(Value (&values)[kDepth]) const {
    const auto* key = row_of<const unsigned long long>(work.key, member, 0);
    const unsigned long long pair = work.pair(number);
    const Noise<M> noise = {static_cast<unsigned>(pair), static_cast<unsigned>(pair >> 32),
                            draw_key(key[0], key[work.key.row])};
    const Real* const low = row_of<Real>(work.weights, member, 0) + first;
    const Real* const high = low + ((1 << (log_length - 1)) - 2 * first);
#pragma unroll
    for (int i = 0; i < kDepth / 2; ++i) {
      const Real a = __ldg(low + i * stride), b = __ldg(high - i * stride);
      const Four<Real> z =
          normals(noise, work.site, static_cast<unsigned>(first + i * stride), kSpectralAttempt);
      values[i] = {a * z.at[0], a * z.at[1]};
      values[i + kDepth / 2] = {b * z.at[2], b * z.at[3]};
    }
  }

  TENSOR0_FORMULA void twist(Value (&values)[kDepth]) const {
    if (!kKeepsRoots) return rotate<true>(values, first, stride, log_length + 2);
#pragma unroll
    for (int i = 0; i < kDepth; ++i)
      values[i] = values[i] * Stored((RootTables::twist() + first)[i * stride]).value;
  }

  // Entries past the end read the last instead. The compiler would wait for each guarded load in turn.
  TENSOR0_FORMULA void load_twisted(Value (&values)[kDepth], const Channel& channel) const {
    const Real* const row = row_of<Real>(channel, member, number);
    const int n = static_cast<int>(work.n), step = static_cast<int>(channel.step);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) values[i].re = __ldg(row + min(first + i * stride, n - 1) * step);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) values[i] = {first + i * stride < n ? values[i].re : Real(0), 0};
    twist(values);
  }

  TENSOR0_FORMULA void store_untwisted(Value (&values)[kDepth]) const {
    twist(values);
    Real* const row = row_of<Real>(work.output, member, number);
    const int n = static_cast<int>(work.n), step = static_cast<int>(work.output.step);
    const Real scale = __int_as_float((127 - log_length) << 23);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (first + i * stride < n) row[(first + i * stride) * step] = values[i].re * scale;
    }
  }

  TENSOR0_FORMULA void store_pair(const Value (&values)[kDepth]) const {
    const long long row = work.first_row(number);
    Real *const real = row_of<Real>(work.output, member, row) + first, *const imaginary =
                                                                           real + work.output.path;
    const int room = static_cast<int>(work.n) - first;
    const int real_room = row >= 0 ? room : 0, imaginary_room = row + 1 < work.rows ? room : 0;
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (i * stride < real_room) real[i * stride] = values[i].re;
      if (i * stride < imaginary_room) imaginary[i * stride] = values[i].im;
    }
  }
};

// The inverse transform is the forward one between two conjugations, and the second leaves the real part.
TENSOR0_FORMULA Value conjugate_product(Value a, Value b) {
  const Value product = a * b;
  return {product.re, -product.im};
}

// Teams past the last item repeat it, so that they reach every barrier, and store nothing.
TENSOR0_FORMULA void run_whole(const FourierLaunch& launch, const Team& team) {
  const FourierWork& work = launch.work;
  Value values[kDepth], factors[kDepth];
  const Real* last_weights = nullptr;
  const int run = kSource == FourierSource::noise ? 1 : launch.run;
#pragma unroll 1
  for (int turn = 0; turn < run; ++turn) {
    const long long place = (static_cast<long long>(blockIdx.x) * run + turn) * kColumns + team.column;
    const long long item = launch.first_item + min(place, launch.items - 1), member = item / work.transforms;
    const Entries entries = {work, member, item - member * work.transforms, kLogLength, team.unit, kTeam};
    if constexpr (kSource == FourierSource::noise) {
      entries.draw(values);
      team.transform(values);
      if (place < launch.items) entries.store_pair(values);
    } else {
      const Real* const weights = row_of<Real>(work.weights, member, entries.number);
      if (__syncthreads_or(weights != last_weights)) {
        entries.load_twisted(factors, work.weights);
        team.transform(factors);
        last_weights = weights;
      }
      entries.load_twisted(values, work.input);
      team.transform(values);
#pragma unroll
      for (int i = 0; i < kDepth; ++i) values[i] = conjugate_product(values[i], factors[i]);
      team.transform(values);
      if (place < launch.items) entries.store_untwisted(values);
    }
  }
}

// One radix-kLength step of the same recursion, through global memory.
TENSOR0_FORMULA void run_pass(const FourierLaunch& launch, const Team& team) {
  const FourierWork& work = launch.work;
  const int log_teams = work.log_length - kLogLength, done = 1 << launch.log_done;
  const long long cube_column = static_cast<long long>(blockIdx.x) * kColumns,
                  place = cube_column >> log_teams;
  const int column = static_cast<int>(cube_column & ((1 << log_teams) - 1)) + team.column,
            phase = column & (done - 1);
  const long long item = launch.first_item + place, member = item / work.transforms;
  const Entries entries = {work,
                           member,
                           item - member * work.transforms,
                           work.log_length,
                           column + (team.unit << log_teams),
                           kTeam << log_teams};
  Value values[kDepth];
  if constexpr (kSource == FourierSource::noise) {
    entries.draw(values);
  } else if constexpr (kSource == FourierSource::rows) {
    entries.load_twisted(values, work.input);
  } else {
    const Stored* const from =
        static_cast<const Stored*>(launch.from) + (place << work.log_length) + entries.first;
#pragma unroll
    for (int i = 0; i < kDepth; ++i) values[i] = Stored(from[i * entries.stride]).value;
  }
  if constexpr (kSource == FourierSource::product) {
    const Stored* const factors =
        static_cast<const Stored*>(launch.factors) + place * launch.factor_stride + entries.first;
#pragma unroll
    for (int i = 0; i < kDepth; ++i)
      values[i] = conjugate_product(values[i], Stored(factors[i * entries.stride]).value);
  }
  if constexpr (kSource == FourierSource::scratch)
    rotate<true>(values, phase * team.unit, phase * kTeam, launch.log_done + kLogLength);
  team.transform(values);
  if constexpr (kSink == FourierSink::pair) {
    entries.store_pair(values);
  } else if constexpr (kSink == FourierSink::row) {
    entries.store_untwisted(values);
  } else {
    Stored* const to = static_cast<Stored*>(launch.to) + (place << work.log_length) +
                       ((column - phase) * kLength + phase + team.unit * done);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) to[i * kTeam * done] = {values[i]};
  }
}

extern "C" __global__ void __launch_bounds__(kColumns* kTeam, kCubesPerWorker)
    tensor0_fourier(const __grid_constant__ FourierLaunch launch) {
  if (kKeepsRoots) RootTables::fill();
  if constexpr (kIsPass) {
    run_pass(launch, Team());
  } else {
    run_whole(launch, Team());
  }
}

}  // namespace tensor0

// What a generated model can reach while one thread walks one path: noise, tensors, tape and sums.
//
// render_paths in path_source.cpp defines Real and the constants that are not defined here.
namespace tensor0 {

using M = DeviceMath<Real>;

struct Ports {
  Channel at[kPorts];
};

// Neighbouring threads hold neighbouring paths, but a tensor keeps each path in a row. So a plane moves
// kWindow positions of all its paths at once, through a tile in shared memory. With more tensors than
// tiles that fit, kWindow is 0 and each thread addresses its own row.
constexpr int kWindowOrOne = kWindow ? kWindow : 1;
constexpr int kTileValues = (kWindowOrOne + kSkew) * kTilePitch;

constexpr int kVector = 16 / sizeof(Real);
struct alignas(16) Packet {
  Real at[kVector];
};
constexpr int kPackets = (kWindowOrOne + kVector - 1) / kVector;

template <bool kStore>
__device__ __noinline__ void move_window(Real* tile, Real* rows, long long path_stride, long long step_stride,
                                         int paths, int positions) {
  const int lane = threadIdx.x % kPlaneSize;
  const bool packed = paths == kPlaneSize && positions == kWindow && step_stride == 1 &&
                      path_stride % kVector == 0 && reinterpret_cast<unsigned long long>(rows) % 16 == 0;
  __builtin_assume(__isShared(tile));
  __builtin_assume(__isGlobal(rows));
  __syncwarp();
  if (packed) {
    constexpr int kPathsAtOnce = kPlaneSize / kPackets;
    const int position = lane % kPackets * kVector, first = lane / kPackets;
    tile += position * kTilePitch + first;
    rows += first * path_stride + position;
#pragma unroll
    for (int path = 0; path < kPlaneSize; path += kPathsAtOnce, rows += kPathsAtOnce * path_stride) {
      Packet packet;
      if (!kStore) packet = *reinterpret_cast<const Packet*>(rows);
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        Real& staged = tile[i * kTilePitch + path];
        kStore ? packet.at[i] = staged : staged = packet.at[i];
      }
      if (kStore) *reinterpret_cast<Packet*>(rows) = packet;
    }
  } else if (const int position = lane % kWindowOrOne; position < positions) {
    constexpr int kPathsAtOnce = kPlaneSize / kWindowOrOne;
    tile += position * kTilePitch;
    rows += lane / kWindowOrOne * path_stride + position * step_stride;
#pragma unroll 8
    for (int path = lane / kWindowOrOne; path < paths;
         path += kPathsAtOnce, rows += kPathsAtOnce * path_stride) {
      kStore ? * rows = tile[path] : tile[path] = *rows;
    }
  }
  __syncwarp();
}

// Memory is slow to take part of a transaction. So where rows start inside one, each path sits that much
// further along its tile, a window goes out in whole transactions, and what is left over starts the next.
TENSOR0_FORMULA int skew_of(const Real* row) {
  return kSkew ? reinterpret_cast<unsigned long long>(row) / sizeof(Real) & (kSkew - 1) : 0;
}

__device__ __noinline__ void store_skewed(Real* tile, Real* rows, long long path_stride, int paths,
                                          bool is_first, int remaining) {
  const int lane = threadIdx.x % kPlaneSize;
  __builtin_assume(__isShared(tile));
  __builtin_assume(__isGlobal(rows));
  __syncwarp();
  if (paths == kPlaneSize && !is_first && remaining > kWindow) {
    constexpr int kPathsAtOnce = kPlaneSize / kPackets;
    const int position = lane % kPackets * kVector, first = lane / kPackets;
    Real* row = rows + first * path_stride;
#pragma unroll
    for (int path = 0; path < kPlaneSize; path += kPathsAtOnce, row += kPathsAtOnce * path_stride) {
      Packet packet;
#pragma unroll
      for (int i = 0; i < kVector; ++i)
        packet.at[i] = (tile + position * kTilePitch + first)[i * kTilePitch + path];
      *reinterpret_cast<Packet*>(row - skew_of(row) + position) = packet;
    }
  } else {
#pragma unroll 4
    for (int path = 0; path < paths; ++path, rows += path_stride) {
      const int skew = skew_of(rows), begin = is_first ? skew : 0,
                end = remaining > kWindow ? kWindow : skew + remaining;
#pragma unroll
      for (int first = 0; first < kWindow + kSkew; first += kPlaneSize) {
        const int slot = first + lane;
        if (begin <= slot && slot < end) rows[slot - skew] = tile[slot * kTilePitch + path];
      }
    }
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kSkew; ++i) tile[i * kTilePitch + lane] = tile[(kWindow + i) * kTilePitch + lane];
}

TENSOR0_FORMULA double read_param(const Channel& port, Member member, int row) {
  const long long offset = port.start_of(member) + row * port.row;
  return port.is_double ? __ldg(static_cast<const double*>(port.data) + offset)
                        : __ldg(static_cast<const float*>(port.data) + offset);
}

// Hundreds of inlined reads would take the compiler half a minute.
TENSOR0_LONG_FORMULA double read_one_of_many(const Channel& port, Member member, int row) {
  return read_param(port, member, row);
}

TENSOR0_FORMULA void write_param(const Channel& port, Member member, int row, double value) {
  static_cast<double*>(port.data)[port.start_of(member) + row * port.row] = value;
}

// A read that the compiler cannot move out of the sweep and into a register.
TENSOR0_FORMULA Real fresh(const volatile Real* place) { return *place; }

// A constant `phase` folds the selects away; a varying one still keeps the block in registers.
TENSOR0_FORMULA Real pick(const Four<Real>& block, int phase) {
  return phase == 0 ? block.at[0] : phase == 1 ? block.at[1] : phase == 2 ? block.at[2] : block.at[3];
}

struct Walker {
  const PathLaunch& launch;
  const Ports& ports;
  Noise<M> noise;
  Member member;
  long long first_row;  // Among the paths of its replicate.
  int lane;
  int paths;  // Of this plane. Lanes past the last path walk along, but touch no tensor.
  int plane;  // Within its crew; see [Crews] in crew_plan.h.
  Real* tiles;
  Real* tape;
  double* partials;
  unsigned long long* exact_sums;
  const Real* tables;
  Real* exchange;
  Real* pending;  // See sum_product in arrays.cuh.
  Real* bulk;     // See BulkSums.

  TENSOR0_FORMULA Real& published(long long entry) const { return exchange[entry * kExchangePitch]; }

  // This thread's room for the arrays that are too long for its registers.
  TENSOR0_FORMULA Real& held(long long place) const {
    return tape[launch.observe_tape_end + (place * kCrewPlanes + plane) * kPlaneSize];
  }

  TENSOR0_FORMULA void hold_block(long long first, const Four<Real>& block) const {
#pragma unroll
    for (int phase = 0; phase < 4; ++phase) held(first + phase) = block.at[phase];
  }

  TENSOR0_FORMULA Real* address(int port, int row, int position) const {
    const Channel& channel = ports.at[port];
    return static_cast<Real*>(channel.data) + channel.start_of(member) + first_row * channel.path +
           row * channel.row + position * channel.step;
  }

  // `position - phase` starts a block of four, so an unrolled block works out one address for each tile.
  TENSOR0_FORMULA Real& staged(int tile, int position, int phase) const {
    return (tiles + ((position - phase) & (kWindowOrOne - 1)) * kTilePitch +
            lane)[tile * kTileValues + phase * kTilePitch];
  }

  TENSOR0_FORMULA Real load(int port, int row, int tile, int position, int phase) const {
    return kWindow ? staged(tile, position, phase) : load_directly(port, row, position);
  }

  TENSOR0_FORMULA Real load_directly(int port, int row, int position) const {
    return lane < paths ? address(port, row, position)[lane * ports.at[port].path] : Real(0);
  }

  // `row` is cut to a whole number within the table; NaN reads row 0.
  TENSOR0_FORMULA Real look_up(int port, int rows, Real row, int position) const {
    return __ldg(address(port, static_cast<int>(fmin(fmax(row, Real(0)), Real(rows - 1))), position));
  }

  TENSOR0_FORMULA void store(int port, int row, int tile, int position, int phase, Real value) const {
    if (kWindow) {
      const int skew = skew_of(address(port, row, 0) + lane * ports.at[port].path);
      (&staged(tile, position, phase))[skew * kTilePitch] = value;
    } else {
      store_directly(port, row, position, value);
    }
  }

  TENSOR0_FORMULA void store_directly(int port, int row, int position, Real value) const {
    if (lane < paths) address(port, row, position)[lane * ports.at[port].path] = value;
  }

  // Moves the window that holds `position`, out of `positions` in all.
  template <bool kStore>
  TENSOR0_FORMULA void move(int port, int row, int tile, int position, int positions) const {
    if (!kWindow) return;
    const int begin = position & -kWindow;
    if (kStore && kSkew) {
      return store_skewed(tiles + tile * kTileValues, address(port, row, begin), ports.at[port].path, paths,
                          begin == 0, positions - begin);
    }
    if (!kStore && lane < paths) {
      // One of the two is the next window, whichever way the sweep is going.
      const int neighbours[] = {max(begin - kWindow, 0), begin + min(2 * kWindow, positions - begin) - 1};
      for (const int next : neighbours)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(address(port, row, next) + lane * ports.at[port].path));
    }
    move_window<kStore>(tiles + tile * kTileValues, address(port, row, begin), ports.at[port].path,
                        ports.at[port].step, paths, min(kWindow, positions - begin));
  }

  TENSOR0_FORMULA Real& step_slot(int saves, int slot, int step) const {
    return tape[(static_cast<long long>(step) * saves + slot) * kPlaneSize];
  }

  TENSOR0_FORMULA Real& observe_slot(int saves, int slot, int column) const {
    return tape[launch.step_tape_end + (static_cast<long long>(column) * saves + slot) * kPlaneSize];
  }

  // The tape has room for a whole last block, so this needs no guard.
  TENSOR0_FORMULA Four<Real> restore_block(int saves, int slot, int step) const {
    const Real* first = &step_slot(saves, slot, step);
    const int stride = saves * kPlaneSize;
    return {{first[0], first[stride], first[2 * stride], first[3 * stride]}};
  }

  TENSOR0_FORMULA void sum(long long place, double value) const {
    double total = lane < paths ? value : 0;
#pragma unroll
    for (int distance = kPlaneSize / 2; distance; distance /= 2)
      total += __shfl_down_sync(0xFFFFFFFF, total, distance);
    if constexpr (kAccumulates) {
      // No other thread touches this sum meanwhile. The atomic only saves waiting for the old value.
      if (lane == 0) atomicAdd(partials + place, total);
      __syncwarp();
    } else if (lane == 0) {
      partials[place] = total;
    }
  }

  TENSOR0_FORMULA void sum_squares(long long place, double value) const { sum(place, value * value); }

  // Curve `curve` counts the components of all curve outputs.
  TENSOR0_FORMULA void sum_curve(int sums, int curve, int step, Real value) const {
    sum(sums + static_cast<long long>(curve) * launch.steps_taken + step, value);
  }

  TENSOR0_FORMULA int point(int column) const {
    return launch.at ? launch.at[column] : launch.at_first + column * launch.at_stride;
  }
};

// The lane with these places adds up one row of values. A place below 0 means that the sum is not wanted.
__device__ __noinline__ void add_row(const Real* row, double* partials, int place, int squares_place) {
  __builtin_assume(__isShared(row));
  __syncwarp();
  double sum = 0, squares = 0;
#pragma unroll
  for (int path = 0; path < kPlaneSize; ++path) {
    const double value = row[path];
    sum += value;
    squares = fma(value, value, squares);
  }
  if (place >= 0) atomicAdd(partials + place, sum);
  if (squares_place >= 0) atomicAdd(partials + squares_place, squares);
  __syncwarp();
}

// Many sums, to each of which a path adds once. Shuffling each across the plane would cost more than a long
// path does. So their values wait in the rows of a square in shared memory, and then each lane adds up a row.
struct BulkSums {
  static constexpr int kPitch = kPlaneSize + 1;
  int rows = 0, own_place = -1, own_squares_place = -1;

  TENSOR0_FORMULA void add(const Walker& w, int place, int squares_place, Real value) {
    w.bulk[rows * kPitch + w.lane] = w.lane < w.paths ? value : 0;
    if (w.lane == rows) own_place = place, own_squares_place = squares_place;
    if (++rows == kPlaneSize) flush(w);
  }

  TENSOR0_FORMULA void flush(const Walker& w) {
    if (rows) add_row(w.bulk + w.lane * kPitch, w.partials, own_place, own_squares_place);
    *this = {};
  }
};

// [Turned runs] If a loop over entries only adds to sums in bulk, each lane can take an entry and go through
// the paths instead. It then reads that entry's invariants once, and adds up its sums alone, in the same
// order.
template <int kSums>
struct EntrySums {
  double sums[kSums] = {}, squares[kSums] = {};
  int places[kSums] = {}, squares_places[kSums] = {};
  int next = 0;

  TENSOR0_FORMULA void add(const Walker&, int place, int squares_place, double value) {
    sums[next] += value;
    squares[next] = fma(value, value, squares[next]);
    places[next] = place;
    squares_places[next++] = squares_place;
  }
};

template <int kEntries, int kSums, class Body>
TENSOR0_FORMULA void run_turned(const Walker& w, Body body) {
#pragma unroll 1
  for (int first = 0; first < kEntries; first += kPlaneSize) {
    EntrySums<kSums> own;
    Walker of_path = w;
    of_path.exchange -= w.lane;
#pragma unroll 8
    for (int path = 0; path < w.paths; ++path, ++of_path.exchange) {
      own.next = 0;
      body(of_path, min(first + w.lane, kEntries - 1), path, own);
    }
#pragma unroll
    for (int k = 0; k < kSums; ++k) {
      if (first + w.lane >= kEntries) break;
      if (own.places[k] >= 0) atomicAdd(w.partials + own.places[k], own.sums[k]);
      if (own.squares_places[k] >= 0) atomicAdd(w.partials + own.squares_places[k], own.squares[k]);
    }
    __syncwarp();
  }
}

TENSOR0_FORMULA void write_curves(const PathLaunch& launch, const Channel& port, Member member, int rows,
                                  const double* totals) {
  Real* const curves = static_cast<Real*>(port.data) + port.start_of(member);
  for (long long i = threadIdx.x; i < static_cast<long long>(rows) * launch.steps_taken; i += blockDim.x)
    curves[i / launch.steps_taken * port.row + i % launch.steps_taken * port.step] =
        static_cast<Real>(totals[i]);
}

}  // namespace tensor0

#include "cpu/fourier.h"

#include <algorithm>
#include <complex>
#include <numbers>

#include "core/integer.h"
#include "cpu/kernels.h"

namespace tensor0::cpu {
namespace {

// Waking a second thread costs about as much as transforming this many entries.
constexpr int64_t kEntriesPerWorker = 8192;

// exp(-2 pi i k / 2^log_count), as a product from two short tables. That is cheap enough for every call.
class Roots {
 public:
  explicit Roots(int log_count) : low_bits_(log_count / 2) {
    const auto root = [&](int64_t k) {
      return std::polar(1.0, std::ldexp(-2 * std::numbers::pi * k, -log_count));
    };
    for (int64_t k = 0; k >> low_bits_ == 0; ++k) low_.push_back(root(k));
    for (int64_t k = 0; k >> (log_count - low_bits_) == 0; ++k) high_.push_back(root(k << low_bits_));
  }

  template <class T>
  void write(int64_t k, T& re, T& im) const {
    const std::complex<double> a = high_[k >> low_bits_], b = low_[k & (low_.size() - 1)];
    re = static_cast<T>(a.real() * b.real() - a.imag() * b.imag());
    im = static_cast<T>(a.real() * b.imag() + a.imag() * b.real());
  }

 private:
  int low_bits_;
  std::vector<std::complex<double>> low_, high_;
};

int64_t place_after_passes(int64_t frequency, int64_t vectors) {
  int64_t place = 0;
  for (; vectors > kLongestLeaf; frequency /= 4) place += frequency % 4 * (vectors /= 4);
  return place + frequency;
}

// Four buffers are enough for all the tables.
constexpr int64_t kTableBuffers = 4;

template <class T>
FourierTables make_tables(const FourierCall& call, int64_t pitch, T* memory) {
  const int64_t length = call.length(), lanes = fourier_lanes(kernels().vector_bytes, sizeof(T));
  const Roots roots(call.work.log_length + 2);
  T *passes = memory, *across = memory + 2 * pitch, *const twist = memory + 4 * pitch;
  auto* const order = reinterpret_cast<int32_t*>(memory + 6 * pitch);
  const FourierTables tables = {length, pitch, passes, across, twist, order};
  for (int64_t size = length / lanes; size > kLongestLeaf; size /= 4) {
    const int64_t step = 4 * length / size;
    for (int64_t j = 0; j < size / 4; ++j) {
      for (int q = 1; q < 4; ++q, passes += 2) roots.write(step * j * q, passes[0], passes[1]);
    }
  }
  for (int64_t block = 0; block < length / lanes; block += lanes) {
    for (int64_t lane = 1; lane < lanes; ++lane, across += 2 * lanes) {
      for (int64_t j = 0; j < lanes; ++j) roots.write(4 * lane * (block + j), across[j], across[lanes + j]);
    }
  }
  for (int64_t j = 0; j < length && call.convolves; ++j) roots.write(j, twist[j], twist[pitch + j]);
  for (int64_t j = 0; j < length / lanes; ++j)
    order[j] = static_cast<int32_t>(place_after_passes(j, length / lanes));
  return tables;
}

template <class T>
void run_in_precision(const FourierCall& call, const Threads& threads) {
  const FourierWork& work = call.work;
  const int64_t pitch = hardware(1).staggered_pitch(call.length(), sizeof(T)),
                buffer_bytes = 2 * pitch * sizeof(T);
  const int64_t workers = threads.workers_for(
      std::min({call.items(), saturating_product(call.items(), call.length()) / kEntriesPerWorker,
                (call.budget / buffer_bytes - kTableBuffers) / kFourierBuffers}));
  const Scratch scratch((kTableBuffers + workers * kFourierBuffers) * buffer_bytes);
  const FourierTables tables = make_tables(call, pitch, reinterpret_cast<T*>(scratch.data()));
  const auto transform = call.convolves ? kernels().convolve_row : kernels().draw_pair;
  const int64_t run_length = ceil_div(call.items(), workers * 8);
  threads.share(workers, ceil_div(call.items(), run_length), [&](int64_t worker, int64_t run) {
    char* const buffers = scratch.data() + (kTableBuffers + worker * kFourierBuffers) * buffer_bytes;
    const T* last_weights = nullptr;
    for (int64_t item = run * run_length; item < std::min(call.items(), (run + 1) * run_length); ++item) {
      const int64_t member = item / work.transforms, number = item % work.transforms;
      const T* const weights = row_of<T>(work.weights, member, number);
      transform(call.double_precision, {work, tables, member, number, buffers, weights != last_weights});
      last_weights = weights;
    }
  });
}

}  // namespace

void run_fourier(const FourierCall& call, const Threads& threads) {
  call.double_precision ? run_in_precision<double>(call, threads) : run_in_precision<float>(call, threads);
}

}  // namespace tensor0::cpu

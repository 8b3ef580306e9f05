// The three stages of the factorisation of one block, for a team. See [Teams] in team.h.
//
// `scale` brings a block into a range that every solver takes. `solve` factorises a small one, always in
// 64-bit precision, while a large one goes to torch. `finish` undoes the scaling.
#pragma once

#include "core/factorise/call.h"
#include "core/factorise/householder.h"
#include "core/factorise/jacobi.h"

namespace tensor0::factorise {

template <class Stored>
using Wide = std::conditional_t<kIsComplex<Stored>, Complex<double>, double>;

// Calls `visit.template operator()<Stored>()`.
template <class Visit>
void with_stored_type(const Call& call, Visit visit) {
  if (call.is_complex) {
    call.is_double ? visit.template operator()<Complex<double>>()
                   : visit.template operator()<Complex<float>>();
  } else {
    call.is_double ? visit.template operator()<double>() : visit.template operator()<float>();
  }
}

// The arrays of one task. A factor that the call does not make is null.
template <class Stored>
struct Arrays {
  const Stored* source;
  Stored *scaled, *left, *right;
  RealOf<Stored>* values;

  TENSOR0_NUMERIC Arrays(const Call& call, const Task& task)
      : source(static_cast<const Stored*>(call.source) + task.member * call.source_stride +
               task.block.matrix),
        scaled(at<Stored>(call.scaled, task.member, call.sizes.matrix, task.block.matrix)),
        left(at<Stored>(call.left, task.member, call.sizes.left, task.block.left)),
        right(at<Stored>(call.right, task.member, call.sizes.right, task.block.right)),
        values(at<RealOf<Stored>>(call.values, task.member, call.sizes.values, task.block.values)) {}

 private:
  template <class Entry>
  TENSOR0_NUMERIC static Entry* at(void* array, int64_t member, int64_t size, int64_t offset) {
    return size ? static_cast<Entry*>(array) + member * size + offset : nullptr;
  }
};

// A block that is not finite becomes zeros, with a unit of NaN. For eigh, what is above the diagonal, and
// the imaginary part on it, become zeros unread.
template <class Stored, class Team>
TENSOR0_NUMERIC void scale(const Team& team, const Call& call, const Task& task) {
  const Arrays<Stored> arrays(call, task);
  const int64_t rows = task.block.rows, columns = task.block.columns;
  const auto entry = [&](int64_t row, int64_t column) {
    const Stored stored = arrays.source[row * columns + column];
    if (call.kind != Kind::eigh || column < row) return stored;
    return from_real<Stored>(column == row ? real_part(stored) : 0);
  };
  double largest = 0;
  share(team, rows, columns, [&](int64_t row, int64_t column) {
    const Stored stored = entry(row, column);
    const bool is_number =
        real_part(stored) == real_part(stored) && imaginary_part(stored) == imaginary_part(stored);
    const double size = is_number ? larger_part(stored) : HUGE_VAL;
    largest = size > largest ? size : largest;
  });
  largest = team.largest_of_all(largest);
  const bool is_finite = largest < HUGE_VAL;
  // Fourth powers then use at most half of the range of exponents.
  constexpr int kSafeExponent = sizeof(RealOf<Stored>) == 8 ? 127 : 15;
  int exponent = 0;
  if (is_finite) std::frexp(largest, &exponent);
  const int excess = exponent > kSafeExponent    ? exponent - kSafeExponent
                     : exponent < -kSafeExponent ? exponent + kSafeExponent
                                                 : 0;
  const double factor = std::ldexp(1.0, -excess);
  share(team, rows, columns, [&](int64_t row, int64_t column) {
    arrays.scaled[row * columns + column] = is_finite ? times(factor, entry(row, column)) : Stored{};
  });
  if (team.group == 0 && team.lane == 0) call.units[task.number] = is_finite ? 1 / factor : NAN;
  team.wait();
}

// The place of `keys[number]` when they are in rising order. Equal keys keep their order.
TENSOR0_NUMERIC int rank_among(const double* keys, int count, int number) {
  int place = 0;
  for (int other = 0; other < count; ++other)
    place += keys[other] < keys[number] || (keys[other] == keys[number] && other < number);
  return place;
}

template <class Stored, class Team>
TENSOR0_NUMERIC void solve_qr(const Team& team, const Block& block, Arrays<Stored> arrays,
                              Wide<Stored>* work) {
  using Number = Wide<Stored>;
  const int rows = block.rows, columns = block.columns, rank = block.rank;
  const Matrix<Number> matrix{work, rows, columns}, q{matrix.end(), rows, rank};
  const Reflections<Number> qr{matrix, q.end()};
  share(team, rows, columns, [&](int64_t i, int64_t j) {
    matrix(i, j) = stride::convert<Number>(arrays.scaled[i * columns + j]);
  });
  set_to_identity(team, q);
  triangularise(team, qr);
  multiply_by_q(team, qr, q, true);
  share(team, rows, rank,
        [&](int64_t i, int64_t j) { arrays.left[i * rank + j] = stride::convert<Stored>(q(i, j)); });
  share(team, rank, columns, [&](int64_t i, int64_t j) {
    arrays.right[i * columns + j] = stride::convert<Stored>(qr.triangle(i, j));
  });
}

template <class Stored, class Team>
TENSOR0_NUMERIC void solve_eigh(const Team& team, const Block& block, Arrays<Stored> arrays,
                                Wide<Stored>* work) {
  using Number = Wide<Stored>;
  const int rank = block.rank;
  const Matrix<Number> matrix{work, rank, rank}, vectors{matrix.end(), rank, rank};
  double* const values = reinterpret_cast<double*>(vectors.end());
  share(team, rank, rank, [&](int64_t i, int64_t j) {
    matrix(i, j) = stride::convert<Number>(j <= i ? arrays.scaled[i * rank + j]
                                                  : conjugate(arrays.scaled[j * rank + i]));
  });
  diagonalise(team, matrix, vectors, reinterpret_cast<Rotation<Number>*>(vectors.end() + rank));
  share(team, rank, [&](int64_t i) { values[i] = real_part(matrix(i, i)); });
  team.wait();
  for (int number = team.group; number < rank; number += team.groups) {
    const int place = rank_among(values, rank, number);
    if (team.lane == 0) arrays.values[place] = values[number];
    for (int i = team.lane; arrays.left && i < rank; i += team.lanes)
      arrays.left[i * rank + place] = stride::convert<Stored>(vectors(i, number));
  }
}

// The tall one of the block and its transpose is Q R. Rotations J make the columns of R' J = V S orthogonal,
// in few sweeps even if the values span many decades (Drmac and Veselic 2008). So it is (Q J) S V'. V comes
// from a second QR, which keeps it unitary where values are 0.
template <class Stored, class Team>
TENSOR0_NUMERIC void solve_svd(const Team& team, const Block& block, Arrays<Stored> arrays,
                               Wide<Stored>* work) {
  using Number = Wide<Stored>;
  const bool is_wide = block.rows < block.columns;
  const int rank = block.rank, length = is_wide ? block.columns : block.rows;
  const Matrix<Number> tall{work, length, rank}, u{tall.end(), length, rank};
  const Matrix<Number> v{u.end(), rank, rank}, turns{v.end(), rank, rank}, sorted{turns.end(), rank, rank};
  const Reflections<Number> first{tall, sorted.end()}, second{sorted, first.taus + rank};
  double* const negated_values = reinterpret_cast<double*>(second.taus + rank);

  share(team, rank, length, [&](int64_t j, int64_t i) {
    tall(i, j) = stride::convert<Number>(arrays.scaled[is_wide ? j * length + i : i * rank + j]);
  });
  team.wait();
  triangularise(team, first);
  share(team, rank, rank, [&](int64_t j, int64_t i) { v(i, j) = conjugate(first.triangle(j, i)); });
  orthogonalise_columns(team, v, turns);
  for (int number = team.group; number < rank; number += team.groups) {
    const double value = norm_of(team, v.column(number), rank);
    if (team.lane == 0) negated_values[number] = -value;
  }
  team.wait();
  for (int number = team.group; number < rank; number += team.groups) {
    const int place = rank_among(negated_values, rank, number);
    if (team.lane == 0) arrays.values[place] = -negated_values[number];
    for (int i = team.lane; i < rank; i += team.lanes) sorted(i, place) = v(i, number);
    for (int i = team.lane; i < length; i += team.lanes) u(i, place) = i < rank ? turns(i, number) : Number{};
  }
  if (!arrays.left) return;
  team.wait();
  multiply_by_q(team, first, u, false);
  triangularise(team, second);
  share(team, rank, rank, [&](int64_t j, int64_t i) {
    v(i, j) = from_real<Number>(i != j ? 0 : real_part(sorted(j, j)) < 0 ? -1 : 1);
  });
  team.wait();
  multiply_by_q(team, second, v, true);
  share(team, rank, length, [&](int64_t j, int64_t i) {
    (is_wide ? arrays.right[j * length + i] : arrays.left[i * rank + j]) = stride::convert<Stored>(u(i, j));
  });
  share(team, rank, rank, [&](int64_t j, int64_t i) {
    (is_wide ? arrays.left[i * rank + j] : arrays.right[j * rank + i]) =
        stride::convert<Stored>(conjugate(v(i, j)));
  });
}

// `work` has `workspace_of(task.block)` numbers.
template <class Stored, class Team>
TENSOR0_NUMERIC void solve(const Team& team, const Call& call, const Task& task, Wide<Stored>* work) {
  const Arrays<Stored> arrays(call, task);
  if (call.kind == Kind::svd) solve_svd(team, task.block, arrays, work);
  if (call.kind == Kind::eigh) solve_eigh(team, task.block, arrays, work);
  if (call.kind == Kind::qr) solve_qr(team, task.block, arrays, work);
}

// Also makes the diagonal of R real and not negative, and all factors NaN if the block was not finite.
template <class Stored, class Team>
TENSOR0_NUMERIC void finish(const Team& team, const Call& call, const Task& task) {
  const Arrays<Stored> arrays(call, task);
  const int64_t rows = task.block.rows, columns = task.block.columns, rank = task.block.rank;
  const double unit = call.units[task.number];
  if (arrays.values) share(team, rank, [&](int64_t i) { arrays.values[i] = times(unit, arrays.values[i]); });
  if (call.kind == Kind::qr) {
    // Some builds of LAPACK leave the last pivot of a complex block complex.
    const auto pivot = [&](int64_t i) {
      return stride::convert<Wide<Stored>>(arrays.right[i * columns + i]);
    };
    const auto turned = [](Wide<Stored> factor, Stored x) {
      return stride::convert<Stored>(factor * stride::convert<Wide<Stored>>(x));
    };
    share(team, rows, rank, [&](int64_t i, int64_t j) {
      arrays.left[i * rank + j] = turned(phase_of(pivot(j)), arrays.left[i * rank + j]);
    });
    team.wait();
    for (int64_t i = team.group; i < rank; i += team.groups) {
      const Wide<Stored> factor = times(unit, conjugate(phase_of(pivot(i))));
      team.wait_for_lanes();
      for (int64_t j = i + team.lane; j < columns; j += team.lanes) {
        const Stored entry = turned(factor, arrays.right[i * columns + j]);
        arrays.right[i * columns + j] = j == i ? from_real<Stored>(real_part(entry)) : entry;
      }
    }
    team.wait();
  }
  if (unit == unit) return;
  if (arrays.left) share(team, rows * rank, [&](int64_t i) { arrays.left[i] = times(unit, Stored{}); });
  if (arrays.right) share(team, rank * columns, [&](int64_t i) { arrays.right[i] = times(unit, Stored{}); });
}

}  // namespace tensor0::factorise

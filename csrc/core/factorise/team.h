// What the factorisations are written against, so that one text serves both devices.
//
// [Teams] A team works on one matrix. It has `groups`, which each take whole columns, of `lanes`, which
// share the entries of a column. On a GPU those are the warps of a thread block and their threads. `sum` adds
// over the lanes of a group, and gives each the same bits. `wait_for_lanes` is a barrier for a group, and
// `wait`, `any` and `largest_of_all` are barriers for the team.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/stride/numbers.h"

namespace tensor0::factorise {

using stride::Complex;
using stride::kIsComplex;
using stride::RealOf;

// The team of a CPU thread.
struct Alone {
  static constexpr int group = 0, groups = 1, lane = 0, lanes = 1;

  static double sum(double x) { return x; }
  static double largest_of_all(double x) { return x; }
  static void wait_for_lanes() {}
  static void wait() {}
  static bool any(bool is_so) { return is_so; }
};

// Calls `visit(i)` once in the whole team for each i below `count`.
template <class Team, class Visit>
TENSOR0_NUMERIC void share(const Team& team, int64_t count, Visit visit) {
  for (int64_t i = team.group * team.lanes + team.lane; i < count; i += team.groups * team.lanes) visit(i);
}

// Calls `visit(row, column)` once in the whole team for each entry.
template <class Team, class Visit>
TENSOR0_NUMERIC void share(const Team& team, int64_t rows, int64_t columns, Visit visit) {
  for (int64_t row = team.group; row < rows; row += team.groups) {
    for (int64_t column = team.lane; column < columns; column += team.lanes) visit(row, column);
  }
}

// A column-major matrix.
template <class Number>
struct Matrix {
  Number* data;
  int rows, columns;

  TENSOR0_NUMERIC Number* column(int number) const { return data + number * rows; }
  TENSOR0_NUMERIC Number& operator()(int64_t row, int64_t column) const { return data[row + column * rows]; }
  TENSOR0_NUMERIC Number* end() const { return data + rows * columns; }
};

template <class Number>
TENSOR0_NUMERIC Number from_real(RealOf<Number> x) {
  if constexpr (kIsComplex<Number>) {
    return {x, 0};
  } else {
    return x;
  }
}

template <class Number>
TENSOR0_NUMERIC RealOf<Number> real_part(Number x) {
  if constexpr (kIsComplex<Number>) {
    return x.re;
  } else {
    return x;
  }
}

template <class Number>
TENSOR0_NUMERIC RealOf<Number> imaginary_part(Number x) {
  if constexpr (kIsComplex<Number>) {
    return x.im;
  } else {
    return 0;
  }
}

template <class Number>
TENSOR0_NUMERIC Number conjugate(Number x) {
  return stride::conjugate_if(true, x);
}

template <class Number>
TENSOR0_NUMERIC Number times(double factor, Number x) {
  using Real = RealOf<Number>;
  if constexpr (kIsComplex<Number>) {
    return {static_cast<Real>(factor * x.re), static_cast<Real>(factor * x.im)};
  } else {
    return static_cast<Real>(factor * x);
  }
}

template <class Number>
TENSOR0_NUMERIC double squared_modulus(Number x) {
  if constexpr (kIsComplex<Number>) {
    return x.re * x.re + x.im * x.im;
  } else {
    return x * x;
  }
}

// Within a factor of the root of 2 of the modulus, and never out of range.
template <class Number>
TENSOR0_NUMERIC double larger_part(Number x) {
  const double real = std::fabs(real_part(x)), imaginary = std::fabs(imaginary_part(x));
  return real > imaginary ? real : imaginary;
}

// x over its modulus, and 1 for 0.
template <class Number>
TENSOR0_NUMERIC Number phase_of(Number x) {
  if (imaginary_part(x) == 0) return from_real<Number>(real_part(x) < 0 ? -1 : 1);
  const Number in_range = larger_part(x) < 0x1p-400 ? times(0x1p700, x) : x;
  return times(1 / std::sqrt(squared_modulus(in_range)), in_range);
}

template <class Team, class Number>
TENSOR0_NUMERIC Number sum_over_lanes(const Team& team, Number x) {
  if constexpr (kIsComplex<Number>) {
    return {team.sum(x.re), team.sum(x.im)};
  } else {
    return team.sum(x);
  }
}

// The norm of `count` entries by one group, also where their squares would underflow.
template <class Team, class Number>
TENSOR0_NUMERIC double norm_of(const Team& team, const Number* entries, int count) {
  double squares = 0;
  for (int i = team.lane; i < count; i += team.lanes) squares += squared_modulus(entries[i]);
  squares = team.sum(squares);
  if (squares > 0x1p-800) return std::sqrt(squares);
  squares = 0;
  for (int i = team.lane; i < count; i += team.lanes) squares += squared_modulus(times(0x1p700, entries[i]));
  return std::sqrt(team.sum(squares)) * 0x1p-700;
}

}  // namespace tensor0::factorise

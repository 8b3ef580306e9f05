// Jacobi's rotations for the SVD and for Hermitian eigenvalues, for a team. See [Teams] in team.h.
#pragma once

#include "core/factorise/team.h"

namespace tensor0::factorise {

inline constexpr double kRoundoff = 0x1p-53;
// Convergence is quadratic, and takes about ten sweeps. This only makes sure that the loop ends.
inline constexpr int kMostSweeps = 100;

// The unitary [[cosine, sine], [-conj(sine), cosine]], which multiplies two columns from the right. The
// cosine of a small angle would round to 1, and each such rotation would lengthen the columns.
template <class Number>
struct Rotation {
  double versine;  // 1 - cosine.
  Number sine;

  // The one that diagonalises the Hermitian matrix [[first, coupling], [conj(coupling), second]].
  TENSOR0_NUMERIC static Rotation of(double first, double second, Number coupling) {
    const double half_gap = (second - first) / 2;
    const double radius = std::sqrt(half_gap * half_gap + squared_modulus(coupling));
    const Number tangent = times(1 / (half_gap < 0 ? half_gap - radius : half_gap + radius), coupling);
    const double cosine = 1 / std::sqrt(1 + squared_modulus(tangent));
    const Number sine = times(cosine, tangent);
    return {squared_modulus(sine) / (1 + cosine), sine};
  }

  TENSOR0_NUMERIC void turn(Number& x, Number& y) const {
    const Number turned = x + times(-1, times(versine, x) + conjugate(sine) * y);
    y = y + (sine * x + times(-versine, y));
    x = turned;
  }

  template <class Team>
  TENSOR0_NUMERIC void turn_columns(const Team& team, Matrix<Number> matrix, int p, int q) const {
    Number *const x = matrix.column(p), *const y = matrix.column(q);
    for (int i = team.lane; i < matrix.rows; i += team.lanes) turn(x[i], y[i]);
  }
};

// A sweep meets each pair of `count` columns once, in rounds whose pairs share no column.
struct Tournament {
  int count;

  TENSOR0_NUMERIC int rounds() const { return count - 1 + count % 2; }

  // Calls `visit(place, p, q)` for the pairs of this group. `place` numbers the pairs of a round.
  template <class Team, class Visit>
  TENSOR0_NUMERIC void pairs(const Team& team, int round, Visit visit) const {
    const int circle = rounds();
    for (int place = count % 2 + team.group; 2 * place < circle; place += team.groups) {
      const int ahead = round + place < circle ? round + place : round + place - circle;
      const int behind = place == 0 ? circle : round >= place ? round - place : round - place + circle;
      visit(place, ahead < behind ? ahead : behind, ahead < behind ? behind : ahead);
    }
  }
};

template <class Team, class Number>
TENSOR0_NUMERIC void set_to_identity(const Team& team, Matrix<Number> matrix) {
  share(team, matrix.columns, matrix.rows,
        [&](int64_t column, int64_t row) { matrix(row, column) = from_real<Number>(row == column); });
  team.wait();
}

// The square of a size so far below the rounding of `matrix` that it need not be rotated away.
template <class Team, class Number>
TENSOR0_NUMERIC double negligible_square(const Team& team, Matrix<Number> matrix) {
  double largest = 0;
  share(team, matrix.rows * matrix.columns,
        [&](int64_t i) { largest = std::fmax(largest, larger_part(matrix.data[i])); });
  return squared_modulus(team.largest_of_all(largest) * kRoundoff * kRoundoff);
}

// Rotates the columns of `matrix` until they are orthogonal. `turns` becomes the product of the rotations.
template <class Team, class Number>
TENSOR0_NUMERIC void orthogonalise_columns(const Team& team, Matrix<Number> matrix, Matrix<Number> turns) {
  set_to_identity(team, turns);
  const double negligible = negligible_square(team, matrix);
  const double squared_cosine = (matrix.rows + 4) * kRoundoff * kRoundoff;
  const Tournament tournament{matrix.columns};
  for (int sweep = 0; sweep < kMostSweeps; ++sweep) {
    bool has_turned = false;
    for (int round = 0; round < tournament.rounds(); ++round) {
      tournament.pairs(team, round, [&](int, int p, int q) {
        double first = 0, second = 0;
        Number overlap{};
        for (int i = team.lane; i < matrix.rows; i += team.lanes) {
          first += squared_modulus(matrix(i, p));
          second += squared_modulus(matrix(i, q));
          overlap = overlap + conjugate(matrix(i, p)) * matrix(i, q);
        }
        first = team.sum(first);
        second = team.sum(second);
        overlap = sum_over_lanes(team, overlap);
        if (first <= negligible || second <= negligible) return;
        if (squared_modulus(overlap) / first <= squared_cosine * second) return;
        const auto rotation = Rotation<Number>::of(first, second, overlap);
        rotation.turn_columns(team, matrix, p, q);
        rotation.turn_columns(team, turns, p, q);
        has_turned = true;
      });
      team.wait();
    }
    if (!team.any(has_turned)) return;
  }
}

// Rotates a Hermitian `matrix` from both sides until it is diagonal. `turns` becomes its eigenvectors.
// `pending` has room for a rotation for each pair of a round.
template <class Team, class Number>
TENSOR0_NUMERIC void diagonalise(const Team& team, Matrix<Number> matrix, Matrix<Number> turns,
                                 Rotation<Number>* pending) {
  set_to_identity(team, turns);
  const double negligible = negligible_square(team, matrix);
  const Tournament tournament{matrix.columns};
  for (int sweep = 0; sweep < kMostSweeps; ++sweep) {
    bool has_turned = false;
    for (int round = 0; round < tournament.rounds(); ++round) {
      tournament.pairs(team, round, [&](int place, int p, int q) {
        const double first = real_part(matrix(p, p)), second = real_part(matrix(q, q));
        const Number coupling = matrix(p, q);
        const double least = negligible + kRoundoff * kRoundoff * std::fabs(first * second);
        const bool is_coupled = squared_modulus(coupling) > least;
        const auto rotation =
            is_coupled ? Rotation<Number>::of(first, second, coupling) : Rotation<Number>{0, Number{}};
        team.wait_for_lanes();
        if (team.lane == 0) pending[place] = rotation;
        if (!is_coupled) return;
        rotation.turn_columns(team, matrix, p, q);
        rotation.turn_columns(team, turns, p, q);
        has_turned = true;
      });
      team.wait();
      tournament.pairs(team, round, [&](int place, int p, int q) {
        const Rotation<Number> from_left{pending[place].versine, conjugate(pending[place].sine)};
        if (larger_part(from_left.sine) == 0) return;
        for (int i = team.lane; i < matrix.columns; i += team.lanes) {
          from_left.turn(matrix(p, i), matrix(q, i));
          if (i == p) matrix(q, p) = Number{};
          if (i == q) matrix(p, q) = Number{};
        }
      });
      team.wait();
    }
    if (!team.any(has_turned)) return;
  }
}

}  // namespace tensor0::factorise

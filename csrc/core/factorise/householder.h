// QR by Householder's reflections, for a team. See [Teams] in team.h.
#pragma once

#include "core/factorise/team.h"

namespace tensor0::factorise {

// Q is the product of the reflections 1 - tau v v', where v has a 1 on the diagonal and the entries of
// `matrix` below it. On and above its diagonal, `matrix` holds R, whose diagonal is real.
template <class Number>
struct Reflections {
  Matrix<Number> matrix;
  Number* taus;

  TENSOR0_NUMERIC int count() const { return matrix.rows < matrix.columns ? matrix.rows : matrix.columns; }
  TENSOR0_NUMERIC Number triangle(int64_t row, int64_t column) const {
    return row <= column ? matrix(row, column) : Number{};
  }
};

// Applies the reflection of column `step`, with the weight `tau`, to the columns of `target` from `first` on.
template <class Team, class Number>
TENSOR0_NUMERIC void reflect(const Team& team, Matrix<Number> vectors, int step, Number tau,
                             Matrix<Number> target, int first) {
  const Number* const vector = vectors.column(step);
  for (int number = first + team.group; number < target.columns; number += team.groups) {
    Number* const column = target.column(number);
    Number overlap = team.lane == 0 ? column[step] : Number{};
    for (int i = step + 1 + team.lane; i < target.rows; i += team.lanes)
      overlap = overlap + conjugate(vector[i]) * column[i];
    const Number change = times(-1, tau * sum_over_lanes(team, overlap));
    if (team.lane == 0) column[step] = column[step] + change;
    for (int i = step + 1 + team.lane; i < target.rows; i += team.lanes)
      column[i] = column[i] + change * vector[i];
  }
  team.wait();
}

// Turns `count` entries into a pivot and the rest of the vector that reflects them onto it. Gives its tau.
template <class Team, class Number>
TENSOR0_NUMERIC Number make_reflection(const Team& team, Number* entries, int count) {
  const Number first = entries[0];
  const double below = norm_of(team, entries + 1, count - 1);
  if (below == 0 && imaginary_part(first) == 0) return {};
  // Subnormal numbers have too few digits to give a unitary reflection.
  const double boost = below + larger_part(first) < 0x1p-400 ? 0x1p700 : 1;
  const Number top = times(boost, first);
  team.wait_for_lanes();
  for (int i = team.lane; i < count; i += team.lanes) entries[i] = times(boost, entries[i]);
  team.wait_for_lanes();
  const double length = norm_of(team, entries, count);
  const double pivot = real_part(top) < 0 ? length : -length;
  const Number lead = top + from_real<Number>(-pivot);
  const Number over_lead = times(1 / squared_modulus(lead), conjugate(lead));
  team.wait_for_lanes();
  for (int i = team.lane; i < count; i += team.lanes)
    entries[i] = i == 0 ? from_real<Number>(pivot / boost) : entries[i] * over_lead;
  return times(-1 / pivot, lead);
}

// Replaces the matrix of `qr` by its factors.
template <class Team, class Number>
TENSOR0_NUMERIC void triangularise(const Team& team, Reflections<Number> qr) {
  for (int step = 0; step < qr.count(); ++step) {
    if (team.group == 0) {
      const Number tau = make_reflection(team, &qr.matrix(step, step), qr.matrix.rows - step);
      if (team.lane == 0) qr.taus[step] = tau;
    }
    team.wait();
    reflect(team, qr.matrix, step, conjugate(qr.taus[step]), qr.matrix, step + 1);
  }
}

// Replaces `target` by Q times it. One that `is_diagonal` takes half the work.
template <class Team, class Number>
TENSOR0_NUMERIC void multiply_by_q(const Team& team, Reflections<Number> qr, Matrix<Number> target,
                                   bool is_diagonal) {
  for (int step = qr.count() - 1; step >= 0; --step)
    reflect(team, qr.matrix, step, qr.taus[step], target, is_diagonal ? step : 0);
}

}  // namespace tensor0::factorise

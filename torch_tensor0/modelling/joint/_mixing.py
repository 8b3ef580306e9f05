"""Names the drivers of members, and mixes their normals so that drivers have the listed correlations."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from torch_tensor0.engine.ir._arrays import join
from torch_tensor0.engine.ir._expr import Expr, lift, node, operands_first
from torch_tensor0.engine.tracing._family import Driven, Family, Weight, rewrite_steps
from torch_tensor0.modelling.dynamics._drivers import mean_product
from torch_tensor0.modelling.dynamics._root_slopes import without_slope

# A pivot within this of 0 is that of a singular matrix, whose entries may have been rounded to float32.
SINGULAR_PIVOT = 2e-6


class Correlated(NamedTuple):
    """The ``parameter`` that holds the correlation of two ``drivers``, or the matrix of two or more."""

    parameter: str
    drivers: tuple[str, ...]
    is_matrix: bool


class _Normal(NamedTuple):
    value: Expr
    weights: dict[str, Weight]  # By the full names of the drivers.


class Mixing:
    """The drivers of the members so far, by names such as ``stock.s``, and their correlations."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._driven: list[Driven] = []
        self._normals: list[_Normal] = []
        self._correlations: dict[tuple[str, str], Expr] = {}

    def add_member(self, label: str, driven: Sequence[Driven], moved: Mapping[str, Expr]) -> None:
        """Add the normals ``driven`` of a member, whose results are ``moved`` after a step."""
        names = {key: f"{label}.{name}" for key, name in _driver_names(driven, moved).items()}
        self.names += sorted(names.values(), key=lambda name: (name.partition("[")[0], len(name), name))
        self._driven += driven
        for each in driven:
            weights = {names[key]: weight for key, weight in each.weights.items() if key in names}
            self._normals.append(_Normal(each.normal, weights))

    def add_correlations(self, group: Correlated, value: Any) -> None:
        size = len(group.drivers)
        for i, j in combinations(range(size), 2):
            first, second = self._pair(group.drivers[i], group.drivers[j])
            if (first, second) in self._correlations:
                raise ValueError(f"correlations lists {first} and {second} twice. Drop one.")
            entry = 0.5 * (value[i * size + j] + value[j * size + i]) if group.is_matrix else value
            self._correlations[first, second] = self._correlations[second, first] = entry

    def correlation(self, first: str, second: str) -> Expr:
        return self._correlations.get(self._pair(first, second), lift(0.0))

    def mix(self, family: Family) -> Expr:
        """Mix the normals in the steps of ``family``. Those of one member stay independent of each other.

        The result is the least pivot of the Cholesky factor. Where it shows that no drivers can have these
        correlations, the mixed normals are NaN.
        """
        listed = {name for name, _ in self._correlations}
        involved = [normal for normal in self._normals if listed & normal.weights.keys()]
        root, least = self._root(involved)
        valid = node("detach", least) >= -SINGULAR_PIVOT
        mixed = {
            normal.value: sum((node("guard", row[j], valid) * involved[j].value for j in row), lift(0.0))
            for normal, row in zip(involved, root, strict=True)
        }
        steps = [each.when_correlated for each in self._driven if each.normal in mixed]
        rewrite_steps(family, {old: new for each in steps for old, new in each.items()})
        for array in dict.fromkeys(each.array for each in self._driven if each.normal in mixed):
            if array is not None:
                entries = [each.normal for each in self._driven if each.array is array]
                mixed[array] = join(mixed.get(entry, entry) for entry in entries)
        rewrite_steps(family, mixed)
        return least

    def _root(self, normals: Sequence[_Normal]) -> tuple[list[dict[int, Expr]], Expr]:
        """The rows of the Cholesky factor without its known zeros, and its least pivot."""
        root: list[dict[int, Expr]] = []
        inverse_diagonal: list[Expr] = []
        least = lift(1.0)
        for i, normal in enumerate(normals):
            row: dict[int, Expr] = {}
            for j, earlier in enumerate(normals[:i]):
                terms = self._covariance_terms(normal, earlier)
                terms += [-(row[k] * root[j][k]) for k in row if k in root[j]]
                if terms:
                    rest = sum(terms, lift(0.0))
                    row[j] = rest * inverse_diagonal[j]
                    # Nothing may be left to correlate with a direction that the matrix lacks.
                    least = least.min((inverse_diagonal[j] == 0).where(-(rest * rest), 1.0))
            diagonal = inverse = lift(1.0)
            if row:
                pivot = 1 - sum((entry * entry for entry in row.values()), lift(0.0))
                least, is_singular = least.min(pivot), pivot < SINGULAR_PIVOT
                diagonal = without_slope(is_singular.where(0.0, pivot.sqrt()), pivot, is_singular)
                inverse = is_singular.where(0.0, 1 / diagonal)
            root.append(row | {i: diagonal})
            inverse_diagonal.append(inverse)
        return root, least

    def _covariance_terms(self, first: _Normal, second: _Normal) -> list[Expr]:
        return [
            self._correlations[a, b] * mean_product(f, g)
            for a, f in first.weights.items()
            for b, g in second.weights.items()
            if (a, b) in self._correlations
        ]

    def _pair(self, *names: str) -> tuple[str, str]:
        first, second = map(self._full_name, names)
        if first.partition(".")[0] == second.partition(".")[0]:
            raise ValueError(
                f"{first} and {second} are drivers of one member, whose own parameters correlate them. "
                "Name drivers of different members."
            )
        return first, second

    def _full_name(self, name: str) -> str:
        """``name``, or the only driver of the member that has it."""
        found = [full for full in self.names if name in (full, full.partition(".")[0])]
        if len(found) != 1:
            raise ValueError(
                f"there is no driver {name!r}. The drivers are: {', '.join(self.names) or 'none'}. A "
                'scheme that draws no Brownian increment, such as "exact" for a square root, has none: '
                'choose "qe" or "euler".'
            )
        return found[0]


def _driver_names(driven: Sequence[Driven], moved: Mapping[str, Expr]) -> dict[Expr | str, str]:
    """The name of each driver of one model. One that its scheme has not named takes that of a result.

    Of the results that a driver moves in a step, it drives the one that the fewest normals move: a variance,
    and not its price. A tie goes to the later result. Drivers of the same result are numbered.
    """
    names: dict[Expr | str, str] = {
        key: key for each in driven for key in each.weights if isinstance(key, str)
    }
    unnamed = [each.normal for each in driven if each.normal in each.weights]
    moving = {name: set(unnamed) & set(operands_first([value])) for name, value in moved.items()}
    by_result: dict[str, list[Expr]] = {}
    for z in unnamed:
        if reached := [name for name in reversed(list(moved)) if z in moving[name]]:
            name = min(reached, key=lambda name: (len(moving[name]), name in by_result))
            by_result.setdefault(name, []).append(z)
    for name, drivers in by_result.items():
        names |= {z: f"{name}[{number}]" if len(drivers) > 1 else name for number, z in enumerate(drivers)}
    return names

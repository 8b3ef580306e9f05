"""A user's stochastic differential equation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor

from torch_tensor0.engine.ir._expr import Expr, lift, rewrite
from torch_tensor0.engine.ir._program import Port
from torch_tensor0.engine.noise._draw import Draw
from torch_tensor0.engine.noise._tables import Tables
from torch_tensor0.engine.tracing._domain import Condition, finite, fraction, may_check, positive, throughout
from torch_tensor0.engine.tracing._family import Family, Outputs
from torch_tensor0.engine.tracing._fields import Field, evaluate_field, field_at, fields_of, slope_at
from torch_tensor0.engine.tracing._functions import dot
from torch_tensor0.modelling._assignment import fixed_error
from torch_tensor0.modelling._parameters import (
    Value,
    as_parameter,
    check_domain,
    default,
    refuse_missing,
    vector_length,
)
from torch_tensor0.modelling._variation import named_parameters
from torch_tensor0.modelling._varying import PerPath
from torch_tensor0.modelling.dynamics._bounded_roots import with_bounded_roots
from torch_tensor0.modelling.dynamics._matrices import MAX_DIMENSION, correlation_matrix, root_table, rows_of
from torch_tensor0.modelling.sources._multiplied_noise import (
    convergence_conditions,
    is_brownian_where_multiplied,
    multiplied_noises,
    trial_value,
)
from torch_tensor0.ops._modes import transforms_active
from torch_tensor0.processes._coefficients import WithCoefficients
from torch_tensor0.processes._fractional_noise import fgn_table
from torch_tensor0.processes._process import Common

Vector = Sequence[Expr]


def _combined(*terms: tuple[Any, Vector]) -> list[Expr]:
    """The sum of these multiples of vectors."""
    return [
        dot([factor for factor, _ in terms], column)
        for column in zip(*(vector for _, vector in terms), strict=True)
    ]


class Sde(WithCoefficients):
    r"""The equation with the coefficients ``drift`` and ``diffusion``, on ``n`` points over ``[0, t]``.

    .. math:: dX = a(t, X)\,dt + b(t, X)\,dW

    Both take ``(t, x, **params)``. With one number as ``x0``, ``x`` is one value. With d, ``x`` unpacks into
    d components, ``drift`` gives d values, and ``diffusion`` gives d values or d rows of k; a path is then
    ``(n, d)``. The equation is Ito's for Brownian noise, and pathwise for fractional noise.

    Args:
        correlation: That of the k components of W, which are otherwise independent.
        hurst: Makes W fractional, with one exponent or one for each component. A component that b multiplies
            by a function of the state needs at least 1/2, and exactly 1/2 needs ``"euler"``.
        scheme: ``"euler"`` has strong order 1/2. ``"milstein"``, ``"srk2"`` and ``"srk4"`` have at least
            order 1 if the columns of b commute, as they do for one noise, and else 1/2. The default is
            ``"euler"``, but ``"srk2"`` where fractional noise is multiplied, as Euler's order is then 2H - 1.
    """

    _domain = positive("t")

    def __init__(
        self,
        drift: Callable[..., Any] | Any,
        diffusion: Callable[..., Any] | Any,
        x0: Value | PerPath,
        n: int,
        t: Value | None = 1.0,
        *,
        params: Mapping[str, Any] | None = None,
        hurst: Value | None = None,
        scheme: str | None = None,
        correlation: Value | None = None,
        **common: Unpack[Common],
    ) -> None:
        given, start = (
            named_parameters(type(self), params),
            as_parameter("Sde", "x0", x0.values if isinstance(x0, PerPath) else x0),
        )
        is_vector = isinstance(start, Tensor) and start.dim() > isinstance(x0, PerPath)
        size = vector_length("Sde", {"x0": start}, MAX_DIMENSION) if is_vector else 0
        functions = {"drift": drift, "diffusion": diffusion}
        for name, function in functions.items():
            refuse_missing("Sde", name, function)
        weights = [p for f in functions.values() if isinstance(f, torch.nn.Module) for p in f.parameters()]
        like = weights[0] if weights else start if isinstance(x0, Tensor) else torch.empty(0)
        if weights:
            common = {"device": like.device, "dtype": like.dtype, **common}  # type: ignore[union-attr]
        fields, reason = fields_of("Sde", functions, size, tuple(given), common, like)
        noises = fields[1].columns or size or 1
        parameters, shapes = (
            given | {"x0": x0, "t": default(t, 1.0)},
            dict[str, tuple[int, ...]]({"x0": (size,)} if size else {}),
        )
        if correlation is not None:
            parameters["correlation"], shapes["correlation"] = correlation, (noises, noises)
        if hurst is not None:
            parameters["hurst"] = hurst
            shapes |= {"hurst": (noises,)} if noises > 1 else {}
        multiplied = (
            () if hurst is None else multiplied_noises(fields[1], diffusion, trial_value(common, like))
        )
        if scheme is None and any(multiplied) and not is_brownian_where_multiplied(hurst, multiplied):
            scheme = "srk2"
        options = self._scheme(scheme, "euler", "milstein", "srk2", "srk4")
        options |= {
            "fields": fields,
            "noises": noises,
            "fractional": hurst is not None,
            "correlated": correlation is not None,
            "multiplied": multiplied,
        }
        super().__init__(n, parameters, options, shapes, **common)
        self._reason = reason
        if reason:
            self._untraced = tuple(functions)
            self.drift, self.diffusion = drift, diffusion  # A module becomes a child, with its parameters.

    @classmethod
    def _conditions(cls, *options: Any) -> tuple[Condition, ...]:
        scheme, (drift, _), noises, _, is_correlated, *multiplied = options
        exponents = throughout(fraction("hurst")) if noises > 1 else fraction("hurst")
        exponents += convergence_conditions(scheme, is_correlated, *multiplied)
        return cls._domain + finite("x0", *drift.parameters) + exponents + correlation_matrix("correlation")

    @classmethod
    def _ports(cls, *options: Any) -> tuple[Port, ...]:
        _, _, noises, is_fractional, is_correlated, *_ = options
        return (
            *[Port("param", "root", noises**2)] * is_correlated,
            *[Port("stream", "increments", noises)] * is_fractional,
        )

    def _tables(self) -> Tables:
        tables = self._tabulate(root_table, (), "correlation") if self._options["correlated"] else {}
        if self._options["fractional"]:
            self._check_convergence()
            tables = tables | self._tabulate(_spectra, (self.n - 1, self._options["noises"]), "hurst", "t")
        return tables

    def _check_convergence(self) -> None:
        """A function that is stepped in PyTorch may come to depend on the state, as by training."""
        if self._untraced and may_check(self._like) and not transforms_active():
            horizon = self.t.detach().to(self._like).nan_to_num(0.0, 0.0).flatten()[:1].sum()
            multiplied = multiplied_noises(self._options["fields"][1], self.diffusion, horizon)
            if multiplied != self._options.get("multiplied"):
                conditions = convergence_conditions(
                    self._options["scheme"], self._options["correlated"], multiplied
                )
                check_domain("Sde", conditions, self._values())

    def _replacement(self, name: str, value: Any) -> Any:
        """A function that is stepped in PyTorch may be replaced by one whose values have the same shape."""
        value = super()._replacement(name, value)
        for field in self._options["fields"]:
            if field.name == name:
                (found,), _ = fields_of("Sde", {name: value}, field.size, field.parameters, {}, self._like)
                if found._replace(formula=None) != field:
                    raise fixed_error("Sde", name, value)
        return value

    def _streams(self, inputs: Tables, draw: Draw) -> Tables:
        if not self._options["fractional"]:
            return {}
        spectra = inputs["amplitudes"].unflatten(-1, (self._options["noises"], -1)).unbind(-2)
        rows = [draw.stationary(amplitudes, self.n - 1, site) for site, amplitudes in enumerate(spectra)]
        return {"increments": rows[0].unsqueeze(-2) if len(rows) == 1 else torch.stack(rows, -2)}

    def _scratch_values(self, columns: list[int] | None) -> int:
        return (
            super()._scratch_values(columns)
            + 3 * self._options["fractional"] * self._options["noises"] * self.n
        )

    def _only_declares(self) -> bool:
        return not (self._untraced or self._options["fractional"] or self._options["correlated"])

    def _pack(self, outputs: list[Tensor]) -> Tensor:
        return outputs[0].mT if self._options["fields"][0].size else outputs[0]

    def _call(self, name: str, *operands: Tensor) -> Any:
        field = self._options["fields"][name.startswith("diffusion")]
        return evaluate_field(Field(*field), getattr(self, field.name), name, operands)

    @staticmethod
    def _declare(
        family: Family,
        scheme: str,
        fields: tuple[Field, Field],
        noises: int,
        is_fractional: bool,
        is_correlated: bool,
        /,
        *_: tuple[bool, ...],
        x0: Any,
        t: Expr,
        **inputs: Any,
    ) -> Outputs:
        (drift, diffusion), h, now = fields, family.step_size(t), family.time(t)
        params, x = (
            [inputs[name] for name in drift.parameters],
            [family.state(value) for value in (x0 if drift.size else [x0])],
        )
        units = [[lift(float(i == j)) for j in range(noises)] for i in range(noises)]
        root = rows_of(inputs["root"], noises) if is_correlated else units

        def mixed(shocks: Vector) -> Vector:
            if not is_correlated:
                return shocks
            return [dot(row[: i + 1], shocks[: i + 1]) for i, row in enumerate(root)]

        # Normals are mixed last, so that the search for roots meets one in each noise, and not all of them.
        normals = [] if is_fractional else [family.normal() for _ in range(noises)]
        dw = mixed(inputs["increments"]) if is_fractional else [h.sqrt() * normal for normal in normals]

        def applied(b: Vector, w: Vector) -> list[Expr]:
            if not diffusion.columns:
                return [entry * shock for entry, shock in zip(b, w, strict=True)]
            return [dot(row, w) for row in rows_of(b, diffusion.columns)]

        def twice(time: Expr, at: Vector, b: Vector, w: Vector) -> list[Expr]:
            """The derivative of b w along b w."""
            return applied(slope_at(diffusion, time, at, params, applied(b, w)), w)

        def change(time: Expr, at: Vector, is_stratonovich: bool) -> list[Expr]:
            a, b = (field_at(field, time, at, params) for field in fields)
            if is_stratonovich and not is_fractional:
                a = _combined(
                    (1, a), *((-0.5, twice(time, at, b, column)) for column in zip(*root, strict=True))
                )
            moved = _combined((h, a), (1, applied(b, dw)))
            is_milstein = is_stratonovich and scheme == "milstein"
            return _combined((1, moved), (0.5, twice(time, at, b, dw))) if is_milstein else moved

        moved = euler = change(now, x, False)
        if scheme != "euler":
            moved = first = change(now, x, True)
        if scheme in ("srk2", "srk4"):
            moved = second = change(now + h / 2, _combined((1, x), (0.5, first)), True)
        if scheme == "srk4":
            third = change(now + h / 2, _combined((1, x), (0.5, second)), True)
            fourth = change(now + h, _combined((1, x), (1, third)), True)
            moved = _combined((1 / 6, first), (1 / 3, second), (1 / 3, third), (1 / 6, fourth))
        if normals:
            moved = with_bounded_roots(x, moved, h, euler)
            moved = rewrite(moved, dict(zip(normals, mixed(normals), strict=True)).get)
        family.advance_all(x, _combined((1, x), (1, moved)))
        return {"x": x if drift.size else x[0]}


def _spectra(increments: int, noises: int, *, hurst: Tensor, t: Tensor) -> Tables:
    if noises == 1:
        return fgn_table(increments, hurst=hurst, t=t)
    return {"amplitudes": fgn_table(increments, hurst=hurst, t=t.unsqueeze(-1))["amplitudes"].flatten(-2)}

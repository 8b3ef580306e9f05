"""A trade as a regression sees it: its dates, and the payoffs, discounts and states of paths on them."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from torch_tensor0.finance._basis import Basis, default_basis
from torch_tensor0.modelling._discount_curve import DiscountCurve
from torch_tensor0.modelling._parameters import as_parameter
from torch_tensor0.ops._arguments import constant
from torch_tensor0.ops._library import native
from torch_tensor0.ops._modes import is_readable, transforms_active
from torch_tensor0.ops._pytrees import tree_leaves, tree_map
from torch_tensor0.ops._watching import bare_operators
from torch_tensor0.processes._process import Process, definition_of, sampler_of
from torch_tensor0.sampling._calls import Call, path_range
from torch_tensor0.sampling._estimates import check_multiple
from torch_tensor0.sampling._points import Located, selection_of
from torch_tensor0.sampling._question import Function, Question
from torch_tensor0.sampling._sampler import Sampler

# Larger chunks leave the cache of a CPU, and their pages come fresh from the system each time.
_CPU_BUDGET = 1 << 24
# A state, a payoff, two features and the target, in float64.
_LEAST_BYTES_A_PATH = 40

Payoff = Callable[[Any], Tensor]
Features = Callable[[Any], Tensor | Sequence[Tensor]]


class Observed(NamedTuple):
    """A chunk of paths on the dates of a trade. Tensors have the paths first and the dates last."""

    amounts: Tensor  # What the payoff gives.
    discounts: Tensor  # To time 0, in float64. One row serves all paths if the rates are not random.
    variables: list[Tensor]  # Those of the regression, each of shape (paths, rows, dates).

    def part(self, paths: slice) -> "Observed":
        discounts = self.discounts[paths] if len(self.discounts) > 1 else self.discounts
        return Observed(self.amounts[paths], discounts, [each[paths] for each in self.variables])

    def write_variables(self, out: Tensor, dates: slice = slice(None)) -> Tensor:
        """Fill ``out``, of shape (dates, variables, paths)."""
        parts = out.split_with_sizes([each.shape[1] for each in self.variables], 1)
        for part, each in zip(parts, self.variables, strict=True):
            part.copy_(each.detach()[..., dates].permute(2, 1, 0))
        return out


@wrap_torch_function(lambda amounts, make: (amounts,))
def _resting_on(amounts: Tensor, make: Callable[[], Tensor]) -> Tensor:
    """``make()``, which a mean that watches for jumps sees as one call on ``amounts``.

    Otherwise it takes a tensor with an axis as long as that of the paths to rest on all of their results.
    """
    return make()


def decided(amounts: Tensor, decide: Callable[[], Tensor]) -> Tensor:
    """``decide()``, which a mean takes for a constant that rests on the detached ``amounts`` alone.

    For its derivatives a mean watches its function for jumps, and replays it. A decision by regression adds
    no derivative, since both choices are worth the same where it changes. So it is hidden from both.
    """
    return _resting_on(amounts, bare_operators()(decide))


class _StoredCall(Call):
    """A call whose payoff reads a regression, which no kernel takes. So no time is spent on tracing it."""

    def function_for(self, question: Question) -> Function:
        return question.answers


class Trade:
    """The arguments that ``bermudan`` and ``exposure`` share, checked. ``owner`` names the call in errors."""

    def __init__(
        self,
        owner: str,
        process: Process,
        payoff: Payoff,
        m: int,
        *,
        at: Any,
        at_times: Any,
        discount: Any,
        basis: Features | None,
    ) -> None:
        _check_process(owner, process)
        if not callable(payoff):
            raise TypeError(f"{owner}: payoff must be a function of the paths, got {payoff!r}.")
        if basis is not None and not callable(basis):
            raise TypeError(f"{owner}: basis must be a function of the paths or None, got {basis!r}.")
        self.owner, self.process, self.payoff, self.features = owner, process, payoff, basis
        self.sampler = sampler_of(process)
        self.m, _ = path_range(m, 0, 1)
        if process.device.type == "cpu" and self.m * _LEAST_BYTES_A_PATH > native.HOST_MEMORY_BYTES:
            raise torch.OutOfMemoryError(
                f"{owner}: a regression holds all m = {self.m} paths of a date, too many here. Use fewer."
            )
        check_multiple(owner, self.sampler.definition.variant.sampler, self.m, 0)
        self.points = self._points(at, at_times)
        self.dates = len(self.points)
        self.discount = self._discount(discount)

    @property
    def times(self) -> Tensor:
        """The times of the dates."""
        times = self.sampler.definition.grid.times(self.sampler.values)
        return times.index_select(0, constant(self.points, torch.int64, times.device))

    def call(self, key: Tensor) -> Call:
        """The call for a mean over the ``m`` paths of ``key``."""
        definition, values = self.sampler.definition, self.sampler.values
        if values.device.type == "cpu":
            values = values._replace(budget=min(values.budget, _CPU_BUDGET))
        return _StoredCall(Sampler(definition, values), self.m, 0, self.points, lambda: key)

    def draw(self, key: Tensor, count: int, first_path: int) -> Any:
        """``count`` paths of ``key`` on the dates."""
        return self.sampler.result(self.sampler.run(self.sampler.draw(key, count, first_path), self.points))

    def observe(self, paths: Any) -> Observed:
        """Call the user's functions on ``paths``."""
        count = len(tree_leaves(paths)[0])
        amounts = self._by_path_and_date("payoff", self.payoff(paths), count)
        if callable(self.discount):
            discounts = self._by_path_and_date("discount", self.discount(paths), count).double()
        else:
            discounts = _resting_on(amounts.detach(), self.discount.clone)
        with bare_operators():  # See ``decided``.
            return Observed(amounts, discounts, self._variables(paths, amounts))

    def basis_for(self, observed: Observed) -> Basis:
        variables = sum(each.shape[1] for each in observed.variables)
        return default_basis(variables - 1) if self.features is None else Basis(variables)

    def _variables(self, paths: Any, amounts: Tensor) -> list[Tensor]:
        if self.features is None:
            return [*self._states(tree_leaves(paths)), amounts[:, None]]
        given = self.features(tree_map(Tensor.detach, paths))
        parts = given if isinstance(given, (tuple, list)) else [given]
        return [self._rows("basis", part, len(amounts)) for part in parts]

    def _states(self, results: list[Tensor]) -> list[Tensor]:
        """The results of the process as real, finite variables."""
        own = len(results) - len(self.sampler.definition.variant.statistics)
        results = [result.detach() for result in results]
        # A first passage is infinite until it happens.
        results[own:] = [statistic.nan_to_num(torch.nan, -1.0) for statistic in results[own:]]
        parts = [
            part for each in results for part in ((each.real, each.imag) if each.is_complex() else [each])
        ]
        return [self._rows("process", part, len(part)) for part in parts]

    def _by_path_and_date(self, name: str, value: Any, count: int) -> Tensor:
        if not _is_real(value) or value.shape != (count, self.dates):
            raise ValueError(
                f"{self.owner}: {name} must give a real tensor with an entry for each path and date, of "
                f"shape {(count, self.dates)}; got {_described(value)}."
            )
        return value

    def _rows(self, name: str, value: Any, count: int) -> Tensor:
        if not _is_real(value) or value.dim() < 2 or (len(value), value.shape[-1]) != (count, self.dates):
            raise ValueError(
                f"{self.owner}: {name} must give real tensors of shape {(count, self.dates)}, or with rows "
                f"between those axes of the paths and the dates; got {_described(value)}."
            )
        rows: Tensor = value[:, None] if value.dim() == 2 else value.flatten(1, -2)
        return rows

    def _points(self, at: Any, at_times: Any) -> list[int]:
        selection = selection_of(self.sampler.definition, self.sampler.values, at, at_times)
        if isinstance(selection, Located):
            raise ValueError(f"{self.owner}: the grid cannot be read here, so give at in place of at_times.")
        points = list(range(self.sampler.definition.n)) if selection is None else selection
        if not points or any(later <= earlier for earlier, later in pairwise(points)):
            name, given = ("at", at) if at_times is None else ("at_times", at_times)
            raise ValueError(
                f"{self.owner}: {name} must name one date or more in rising order, got {given!r}."
            )
        return points

    def _discount(self, discount: Any) -> Tensor | Payoff:
        """The factors in a shape of (1, dates), or the function that gives each path's."""
        device = self.process.device
        if isinstance(discount, DiscountCurve):
            if discount.batch_shape:
                raise ValueError(
                    f"{self.owner}: discount is a batch of curves of shape {tuple(discount.batch_shape)}. "
                    "Make one call for each."
                )
            return discount.discount(self.times.double()).to(device, torch.float64)[None]
        if callable(discount):
            return discount
        given = as_parameter(self.owner, "discount", 0.0 if discount is None else discount)
        if isinstance(given, Tensor):
            if given.shape not in ((), (self.dates,)):
                raise ValueError(
                    f"{self.owner}: discount must be a rate, a DiscountCurve, a factor for each of the "
                    f"{self.dates} dates or a function of the paths; got shape {tuple(given.shape)}."
                )
            if given.dim() and given.is_cpu and is_readable(given) and not (given > 0).all():
                raise ValueError(f"{self.owner}: the factors in discount must be above 0, got {discount!r}.")
            given = given.to(device, torch.float64)
            if given.dim():
                return given[None]
        return torch.exp(-given * self.times.double())[None]


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_complex()


def _described(value: Any) -> str:
    return (
        f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
    )


def _check_process(owner: str, process: Any) -> None:
    if not isinstance(process, Process):
        raise TypeError(f"{owner}: process must be a model such as Gbm, got {process!r}.")
    if transforms_active():
        raise RuntimeError(f"{owner} cannot run inside a transform of torch.func. Use torch.autograd.grad.")
    if process.batch_shape:
        raise ValueError(
            f"{owner}: process has a batch of parameters of shape {tuple(process.batch_shape)}, and each "
            "member needs a regression of its own. Make one call for each, with the same key."
        )
    definition = definition_of(process)
    if definition.variant.per_path:
        raise ValueError(
            f"{owner}: process has PerPath values, which a regression cannot see. Make them states of an Sde."
        )
    if definition.grid.counts_events:
        raise ValueError(
            f"{owner}: the entries of {type(process).__name__} are events at random times. Use a process on "
            "a grid of dates."
        )

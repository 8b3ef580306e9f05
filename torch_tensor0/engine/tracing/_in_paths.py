"""Calls a user's function in PyTorch, on many paths at once.

Such a function means what it means on one path, and ``vmap`` then does the rest. One that only works, or
works otherwise, on a state with the components first and the paths last, and does not mix those, is
called so.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine.tracing._formula import UNSUITED, Formula, shaped, value_of
from torch_tensor0.engine.tracing._indexing import READS_BY_INDEX
from torch_tensor0.engine.tracing._newton import implicit_change
from torch_tensor0.engine.tracing._record import mapped
from torch_tensor0.engine.tracing._steep_points import flat_at_steep_points
from torch_tensor0.ops._modes import is_readable, outside_proxy_modes
from torch_tensor0.ops._watching import intercepting

# A share of the largest entry. Products in TF32 have about this error.
_ROUNDING = 2e-3


class MixesPaths(ValueError):
    """The value of a function on one path depends on the other paths."""


def complex_value_error(name: str) -> TypeError:
    return TypeError(f"{name} gave a complex value, but the state is real. Give an Sde a complex x0.")


@contextmanager
def _unrecorded() -> Iterator[None]:
    """A trial may well fail. Under ``make_fx`` torch would keep the failed call, and log it as an error."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    logger = logging.getLogger("torch._subclasses.fake_tensor")
    logger.addFilter(drop)
    try:
        with outside_proxy_modes(), torch.enable_grad():  # A drift may be the gradient of a potential.
            yield
    finally:
        logger.removeFilter(drop)


def call_in_torch(formula: Formula, function: Any, task: str, operands: Sequence[Tensor]) -> Tensor:
    """The value of a program's call of ``function``.

    Each operand, and the result, has its entries on a first axis, and then the axes of the paths. Those have
    their full length in the state, and may have length 1 elsewhere.

    Args:
        formula: The formula that stands for the function.
        function: The function, or its constant value.
        task: "" for the value. "slope" for its derivative along one more operand. "implicit" for the change
            c of the state at which c = h f(x + c) + noise, where h and the noise are two more operands.
        operands: The time, the state, the parameters, and those of the task.
    """
    count = len(formula.parameters)
    t, x, params, others = operands[0], operands[1], operands[2 : 2 + count], operands[2 + count :]
    paths = x.shape[1:]
    # A matrix acts on the first axis of a state only if it has two, so a batch joins the paths.
    is_flat = formula.size > 0 or formula.is_per_path

    def argument(value: Tensor, shape: tuple[int, ...]) -> Tensor:
        if value[0].numel() == 1:
            return value.reshape(shape)
        return value.expand(-1, *paths).reshape(*shape, -1) if is_flat else value[0]

    time, given = argument(t, ()), list(map(argument, params, formula.parameter_shapes))

    def value_at(state: Tensor) -> Tensor:
        with flat_at_steep_points() if task else nullcontext():
            found = _on_paths(formula, function, time, state.flatten(1) if is_flat else state, given)
        return found.unflatten(1, paths if found.shape[1] != 1 else [1] * len(paths)) if is_flat else found

    if task == "slope":
        return torch.func.jvp(value_at, (x.contiguous(),), (others[0].expand(x.shape).contiguous(),))[1]
    return implicit_change(value_at, x, *others) if task == "implicit" else value_at(x)


@_unrecorded()
def tried_formula(owner: str, blank: Formula, function: Any, one: Tensor) -> Formula:
    """``blank`` with the shape of what ``function`` gives and the way to call it, from calls on trial paths.

    Those have the device and the dtype of ``one``.
    """
    failure: Exception | None = None
    if _may_take_many_paths(blank):
        try:
            if formula := _on_paths_last(owner, blank, function, one):
                return _per_path_if_alike(formula, function, one)
        except UNSUITED as error:
            failure = error
        else:
            failure = MixesPaths(
                f"{owner}: {blank.name} mixes the paths, as a mean or a norm over all of x does, so each "
                "would depend on how many are drawn together. Let its value depend on one path alone."
            )
            if not blank.size:
                raise failure
    x, params = _trial_states(blank, one), [one.expand(shape) for shape in blank.parameter_shapes]
    try:
        with _trial(one):
            value = value_of(blank, function, one, _as_state(blank, x[:, 0]), params)
            formula = shaped(owner, blank, value)._replace(is_per_path=True)
            _on_paths(formula, function, one, x, params)
    except UNSUITED as error:
        if failure is None:
            raise
        if str(error) != str(failure):
            failure.add_note(f"On one path: {type(error).__name__}: {error}")
        raise failure from None
    return formula


@_unrecorded()
def layout_of(owner: str, formula: Formula, function: Any, one: Tensor) -> Formula:
    """``formula``, which has the shape that ``function`` gives on one path, with the way to call that."""
    with suppress(*UNSUITED):
        if _may_take_many_paths(formula) and _on_paths_last(owner, formula, function, one) == formula:
            return _per_path_if_alike(formula, function, one)
    return formula._replace(is_per_path=True)


@_unrecorded()
def can_stand_for(owner: str, formula: Formula, function: Any, one: Tensor) -> bool:
    """Whether ``function`` has the shape of ``formula``, and can be called as that says."""
    if not formula.reason and means_otherwise_on_paths(owner, formula, function, one):
        return False
    blank = formula._replace(columns=0, is_one=True, is_per_path=False)
    found = tried_formula(owner, blank, function, one)
    if found.is_per_path and not formula.is_per_path:
        with suppress(*UNSUITED):
            return _on_paths_last(owner, blank, function, one) == formula
    return found == formula


def _per_path_if_alike(formula: Formula, function: Any, one: Tensor) -> Formula:
    """``formula``, which fits ``function`` on many paths at once, but through vmap if that gives the same.

    The two may still differ on other states, as under ``x.softmax(-1).clamp(min=0.5)``. One path then counts.
    """
    if not formula.size or not callable(function):
        return formula
    x, params = _trial_states(formula, one), [one] * len(formula.parameters)
    per_path = formula._replace(is_per_path=True)
    with suppress(*UNSUITED), _trial(one):
        if _is_close(*(_on_paths(each, function, one, x.clone(), params) for each in (formula, per_path))):
            return per_path
    return formula


@_unrecorded()
def means_otherwise_on_paths(owner: str, formula: Formula, function: Any, one: Tensor) -> bool:
    """Whether ``function`` also works on many paths at once, but otherwise, as ``w[:, None] * x`` does.

    ``formula`` has the shape that it gives on one path.
    """
    if not formula.size or not _may_take_many_paths(formula):
        return False
    formula = formula._replace(is_per_path=False)
    try:
        many = _on_paths_last(owner, formula, function, one)
    except UNSUITED:
        # One that captures a NumPy array fails on a GPU, and must not mean another thing there for that.
        return not one.is_cpu and means_otherwise_on_paths(
            owner, formula, function, torch.ones_like(one, device="cpu")
        )
    if many != formula:
        return many is not None
    x, params = _trial_states(formula, one), [one] * len(formula.parameters)
    with suppress(*UNSUITED), _trial(one):
        first = _on_paths(formula, function, one, x.clone(), params)[:, 0]
        return not _is_close(first, _on_paths(formula, function, one, x[:, 0], params))
    return False


def _may_take_many_paths(formula: Formula) -> bool:
    return not formula.shapes and not formula.is_complex


def _on_paths_last(owner: str, blank: Formula, function: Any, one: Tensor) -> Formula | None:
    """``blank`` with the shape of what ``function`` gives on many paths at once, or None if it mixes them."""
    x, params = _trial_states(blank, one), [one] * len(blank.parameters)
    with _trial(one):
        value = value_of(blank, function, one, _as_state(blank, x.clone()), params)
        formula = shaped(owner, blank, value, x.shape[1])

    def on_even_paths(states: Tensor) -> Tensor:
        with _trial(one):
            return _on_paths(formula, function, one, states.clone(), params)[:, ::2]

    # The odd paths move both ways, and further up, so that no sum or extreme over the paths stays.
    moved = x.clone()
    moved[:, 1::2] = 1.6 * x[:, 1::2].flip(-1) - 0.3
    usual = on_even_paths(x)
    is_mixed = not _is_same(usual, on_even_paths(moved)) and _is_same(usual, on_even_paths(x))
    if is_mixed or (blank.size and _follows_the_number_of_paths(formula, function, one)):
        return None
    return formula


def _follows_the_number_of_paths(formula: Formula, function: Any, one: Tensor) -> bool:
    """Whether a few paths get other values alone. A clamp can hide a sum over many from any other test."""
    x, params = _trial_states(formula, one), [one] * len(formula.parameters)
    with suppress(*UNSUITED), _trial(one):
        many, again, few = (_on_paths(formula, function, one, y.clone(), params) for y in (x, x, x[:, :2]))
        return _is_same(many, again) and not _is_close(many[:, :2], few)
    return False


def _on_paths(formula: Formula, function: Any, t: Tensor, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    """The entries of the value on a first axis. ``x`` has those of the state there, and then the paths."""

    def entries(t: Tensor, x: Tensor, *params: Tensor) -> Tensor:
        value = value_of(formula, function, t, _as_state(formula, x), params)
        shape = () if formula.is_one else (formula.size, formula.columns)[: 1 + bool(formula.columns)]
        found = _stacked(formula, value, shape, x)
        if not formula.is_complex:
            return found
        found = found.expand(formula.entries // 2, *found.shape[1:])
        return torch.cat([found.real, found.imag])

    if not formula.is_per_path:
        return entries(t, x, *params)
    own_ranks = zip((t, x, *params), (0, 1, *map(len, formula.parameter_shapes)), strict=True)
    in_dims = tuple([-1 if value.dim() > rank else None for value, rank in own_ranks])
    # With out_dims=-1, torch fails on a value that is the same for all paths.
    return torch.vmap(entries, in_dims, randomness="different")(t, x, *params).T


def _as_state(formula: Formula, x: Tensor) -> Tensor:
    """The state as a function sees it, from its real entries on the first axis of ``x``."""
    x = torch.complex(*x.chunk(2)) if formula.is_complex else x
    return x if formula.size else x[0]


def _stacked(formula: Formula, value: Any, shape: tuple[int, ...], x: Tensor) -> Tensor:
    """``value``, which has this ``shape`` on each path of ``x``, with its entries on a first axis."""
    paths = x.shape[1:]
    if isinstance(value, (list, tuple)) and (len(value),) == shape[:1]:
        return torch.cat(torch.broadcast_tensors(*[_stacked(formula, item, shape[1:], x) for item in value]))
    is_complex = value.is_complex() if isinstance(value, Tensor) else isinstance(value, complex)
    if is_complex and not formula.is_complex:
        raise complex_value_error(formula.name)
    dtype = x.dtype.to_complex() if formula.is_complex else x.dtype
    tensor = torch.as_tensor(value, dtype=dtype, device=x.device)
    if formula.is_per_path and tensor.numel() == 1 == math.prod(shape):
        return tensor.reshape(1)
    rest = (1,) * (len(shape) + len(paths) - tensor.dim()) + tuple(tensor.shape[len(shape) :])
    fits = len(rest) == len(paths) and all(own in (1, full) for own, full in zip(rest, paths, strict=True))
    if tensor.shape[: len(shape)] != shape or not fits:
        raise ValueError(
            f"{formula.name} gave shape {tuple(tensor.shape)} for x of shape "
            f"{tuple(_as_state(formula, x).shape)}. Return one value for each entry of x."
        )
    return tensor.reshape(math.prod(shape), *rest)


def _trial_states(formula: Formula, one: Tensor) -> Tensor:
    """States between 0.3 and 0.8, where most functions are defined. No two entries are equal."""
    # No axis of a result may be as long as that of the paths. A wide state gets few, to bound the memory.
    paths = 257 if formula.size < 128 else 37
    paths += 2 * (paths == formula.columns)
    numbers = torch.arange(1, formula.state_entries * paths + 1, dtype=torch.float64, device=one.device)
    return (0.3 + 0.5 * (numbers * 0.5**0.5).frac()).to(one.dtype).reshape(-1, paths)


@contextmanager
def _trial(one: Tensor) -> Iterator[None]:
    """A function with dropout draws the same in each trial, and leaves torch's generators as they were."""
    # Even a trial on the host may index a table on a GPU.
    may_use_a_gpu = is_readable(one) and torch.cuda.is_initialized()
    checks = intercepting(_with_checked_indices) if may_use_a_gpu else nullcontext()
    with torch.random.fork_rng([one.device] if one.is_cuda else []), checks:
        yield


def _with_checked_indices(operator: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The time of a trial may be past the end of a table. A CPU raises then, where a GPU would be lost."""
    is_read = getattr(operator, "__name__", "").partition(".")[0] in (*READS_BY_INDEX, "take", "embedding")
    if is_read and args[0].is_cuda and is_readable(args[0]):
        operator(*mapped(Tensor, Tensor.cpu, args), **keywords)
    return operator(*args, **keywords)


def _is_same(first: Tensor, second: Tensor) -> bool:
    """Whether two trials agree to the bit."""
    return _holds((first == second) | (first.isnan() & second.isnan()))


def _is_close(first: Tensor, second: Tensor) -> bool:
    """Whether two trials agree, but for the rounding of products that torch computes in other ways."""
    scale = first.abs().nan_to_num(0.0, 0.0).amax()
    return _holds(((first - second).abs() <= _ROUNDING * scale) | (first == second) | first.isnan())


def _holds(condition: Tensor) -> bool:
    """Whether ``condition`` holds in every entry, also under ``vmap``. One that cannot be read does."""
    condition = torch.func.debug_unwrap(condition)
    return not is_readable(condition) or bool(condition.all())

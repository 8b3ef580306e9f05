"""Calls a user's function, which could not be traced, on many paths at once.

Such a function means what it means on one path, and ``vmap`` then does the rest. One that works as it is on
a state with the components first and the paths last, and does not mix those, is called in that way.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine.tracing._formula import (
    TRIAL_PATHS,
    UNSUITED,
    Formula,
    entries_of,
    shaped,
    value_of,
)
from torch_tensor0.ops._modes import is_readable


def call_in_torch(
    formula: Formula, function: Any, operands: Sequence[Tensor], is_slope: bool = False
) -> Sequence[Tensor]:
    """The entries of a program's call of ``function``. The second operand has the shape of all paths."""
    count, like = formula.size or 1, operands[1]
    others = [operands[0], *operands[1 + count : 1 + count + len(formula.parameters)]]
    # A matrix acts on the first axis of a state only if it has two, so a batch joins the paths.
    is_flat = like.dim() > 1 and (formula.size > 0 or formula.is_per_path)
    if is_flat:
        others = [value.expand(like.shape).reshape(-1) if value.dim() else value for value in others]

    def joined(components: Sequence[Tensor]) -> Tensor:
        stacked = torch.stack([component.expand(like.shape) for component in components])
        stacked = stacked.flatten(1) if is_flat else stacked
        return stacked if formula.size else stacked[0]

    def entries(x: Tensor) -> tuple[Tensor, ...]:
        return tuple(_entries_on_paths(formula, function, others[0], x, others[1:]))

    x = joined(operands[1 : 1 + count])
    found = torch.func.jvp(entries, (x,), (joined(operands[-count:]),))[1] if is_slope else entries(x)
    return [
        entry.reshape(like.shape) if is_flat and entry.numel() == like.numel() else entry for entry in found
    ]


def tried_formula(owner: str, blank: Formula, function: Any, one: Tensor) -> Formula:
    """``blank`` with the shape of what ``function`` gives and the way to call it, from calls on trial paths.

    Those have the device and the dtype of ``one``.
    """
    x, params = _trial_states(blank, one), [one] * len(blank.parameters)
    try:
        formula = on_paths_last(owner, blank, function, one)
    except UNSUITED as error:
        formula, failure = None, error
    else:
        failure = ValueError(
            f"{owner}: {blank.name} mixes the paths, as a mean or a norm over all of x does, so each would "
            "depend on how many are drawn together. Let its value depend on one path alone."
        )
        if formula is None and not blank.size:
            raise MixesPaths(*failure.args)
    if formula is not None:
        return formula
    try:
        with torch.no_grad(), _same_randomness(one):
            value = value_of(blank, function, one, x[..., 0], params)
            is_single = not blank.size and isinstance(value, Tensor) and value.numel() == 1
            formula = (blank if is_single else shaped(owner, blank, value))._replace(is_per_path=True)
            _entries_on_paths(formula, function, one, x, params)
    except UNSUITED as error:
        if str(error) != str(failure):
            failure.add_note(f"On one path: {type(error).__name__}: {error}")
        raise failure from None
    return formula


class MixesPaths(ValueError):
    """The value of a function on one path depends on the other paths."""


def on_paths_last(owner: str, blank: Formula, function: Any, one: Tensor) -> Formula | None:
    """``blank`` with the shape of what ``function`` gives on many paths at once, or None if it mixes them."""
    x, params = _trial_states(blank, one), [one] * len(blank.parameters)
    with torch.no_grad():
        with _same_randomness(one):
            formula = shaped(owner, blank, value_of(blank, function, one, x.clone(), params))

        def on_even_paths(states: Tensor) -> Tensor:
            with _same_randomness(one):
                entries = _entries_on_paths(formula, function, one, states.clone(), params)
            return torch.stack([entry.expand(TRIAL_PATHS) for entry in entries])[:, ::2]

        # The odd paths move both ways, and further up, so that no sum or extreme over the paths stays.
        moved = x.clone()
        moved[..., 1::2] = 1.6 * x[..., 1::2].flip(-1) - 0.3
        usual = on_even_paths(x)
        is_mixed = not _is_same(usual, on_even_paths(moved)) and _is_same(usual, on_even_paths(x))
    return None if is_mixed else formula


def differs_on_one_path(formula: Formula, function: Any, one: Tensor) -> bool:
    """Whether ``function``, which fits ``formula`` on many paths, gives something else on one of them."""
    x, params = _trial_states(formula, one), [one] * len(formula.parameters)
    with torch.no_grad():
        many = [
            entry.expand(TRIAL_PATHS)[0]
            for entry in _entries_on_paths(formula, function, one, x.clone(), params)
        ]
        alone = _entries_on_paths(formula, function, one, x[..., 0], params)
    return not all(
        first.shape == second.shape and torch.allclose(first, second, 1e-4, 1e-5, equal_nan=True)
        for first, second in zip(many, alone, strict=True)
    )


def _entries_on_paths(
    formula: Formula, function: Any, t: Tensor, x: Tensor, params: Sequence[Tensor]
) -> Sequence[Tensor]:
    def entries(t: Tensor, x: Tensor, *params: Tensor) -> list[Tensor]:
        value = value_of(formula, function, t, x, params)
        return [_real(formula.name, entry, x) for entry in entries_of(formula, value)]

    if not formula.is_per_path:
        return entries(t, x, *params)
    in_dims = [-1 if value.dim() else None for value in (t, x, *params)]

    def on_one_path(*args: Tensor) -> Tensor:
        return torch.stack([entry.reshape(()) for entry in entries(*args)])

    return torch.vmap(on_one_path, tuple(in_dims), -1, randomness="different")(t, x, *params).unbind()


def _real(name: str, value: Any, like: Tensor) -> Tensor:
    if isinstance(value, complex) or (isinstance(value, Tensor) and value.is_complex()):
        raise TypeError(
            f"{name} gave a complex value, but the state is real. Make its real and imaginary parts two "
            "components."
        )
    return torch.as_tensor(value, dtype=like.dtype, device=like.device)


def _trial_states(formula: Formula, one: Tensor) -> Tensor:
    """States between 0.3 and 0.8, where most functions are defined. No two entries are equal."""
    shape = (formula.size, TRIAL_PATHS) if formula.size else (TRIAL_PATHS,)
    numbers = torch.arange(1, (formula.size or 1) * TRIAL_PATHS + 1, dtype=torch.float64, device=one.device)
    return (0.3 + 0.5 * (numbers * 0.5**0.5).frac()).to(one.dtype).reshape(shape)


def _same_randomness(one: Tensor) -> Any:
    """A function with dropout draws the same in each trial, and leaves torch's generators as they were."""
    return torch.random.fork_rng([one.device] if one.is_cuda else [])


def _is_same(first: Tensor, second: Tensor) -> bool:
    """Whether two trials agree to the bit, in every member under ``vmap``. Those that cannot be read do."""
    agree = torch.func.debug_unwrap((first == second) | (first.isnan() & second.isnan()))
    return not is_readable(agree) or bool(agree.all())

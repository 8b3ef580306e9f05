"""Makes a function that draws random numbers into a function of a seed, or refuses it."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.utils.weak import WeakIdKeyDictionary

from torch_tensor0.modelling._parameters import refuse_missing
from torch_tensor0.ops._dynamo import never_compiled
from torch_tensor0.ops._locks import lasting_lock
from torch_tensor0.ops._modes import is_real_tensor, unwrapped
from torch_tensor0.ops._randomness import drawing_from

# The paths and the events that are drawn under one seed.
BLOCK = (512, 64)

_DrawsShape = Callable[[tuple[int, int]], Any]

_host_lock = lasting_lock()
# For each law that has been tried, whether it draws from the global generator of NumPy or of Python.
_uses_host = WeakIdKeyDictionary()


@contextmanager
def _host_seeded(seed: int) -> Iterator[None]:
    with _host_lock:
        numpy_state, python_state = np.random.get_state(legacy=False), random.getstate()
        try:
            np.random.seed(divmod(seed, 2**32))
            random.seed(seed + 2**64)  # Both are Mersenne twisters, which must not give the same numbers.
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)


@never_compiled
def _block(sample: _DrawsShape, name: str, device: torch.device, seed: int, uses_host: bool) -> Tensor:
    places = {"cpu": torch.device("cpu"), device.type: device}
    generators = {kind: torch.Generator(place).manual_seed(seed) for kind, place in places.items()}
    with _host_seeded(seed) if uses_host else nullcontext(), drawing_from(generators):
        drawn = sample(BLOCK)
    refuse_missing("a law", f"the value of {name}", drawn)
    values = torch.as_tensor(drawn, dtype=torch.float64, device=device)
    if values.shape != BLOCK:
        raise ValueError(
            f"{name} was asked for shape {BLOCK}, but gave {tuple(values.shape)}. Return that shape."
        )
    return values


@never_compiled
def seeded_blocks(law: Any, sample: _DrawsShape, name: str, device: torch.device) -> Callable[[int], Tensor]:
    """The block of float64 values that each seed gives. ``sample`` draws from ``law``."""
    block = partial(_block, sample, name, device)
    uses_host = False if _is_all_torch(law) else _remembered(law, lambda: _try(block, name))
    return partial(block, uses_host=uses_host)


def _is_all_torch(law: Any) -> bool:
    """Whether ``law`` and the laws inside it are torch's own, which need no trial."""
    return type(law).__module__.startswith("torch.distributions") and all(
        _is_all_torch(inner) for inner in vars(law).values() if isinstance(inner, Distribution)
    )


def _remembered(law: Any, find: Callable[[], bool | None]) -> bool:
    with suppress(KeyError, TypeError):  # Not every callable can be referred to weakly.
        return _uses_host[law]
    found = find()
    if found is None:
        return True
    with suppress(TypeError):
        _uses_host[law] = found
    return found


def _try(block: Callable[[int, bool], Tensor], name: str) -> bool | None:
    """Whether the host's generators have to be seeded too. None if a transform hides the values.

    All threads share those, so from then on they are left alone unless the law needs them.
    """

    def is_same(a: Tensor, b: Tensor) -> bool:
        return torch.allclose(a, b, rtol=1e-5, atol=0, equal_nan=True)

    first = block(1, True)
    if not is_real_tensor(unwrapped(first)):
        return None
    first = first.detach().clone()  # It may be a buffer that the function fills again.
    is_random = not is_same(first, first[:1].expand_as(first))
    if not is_same(first, block(1, True)) or (is_random and is_same(first, block(2, True))):
        raise ValueError(
            f"{name} draws from a generator of its own, so the key cannot fix its values. Use the global one "
            "of torch or NumPy, as lambda shape: torch.randn(shape) does, and seed the process."
        )
    with _host_seeded(2):
        return not is_same(first, block(1, False))

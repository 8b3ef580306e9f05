"""Lets a function be called again with the random numbers that it had, or without using any up."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def random_states(device: torch.device) -> dict[torch.Generator, Tensor]:
    """The states of torch's generators for the host and for ``device``."""
    generators = [torch.default_generator]
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        generators.append(torch.cuda.default_generators[device.index])
    return {generator: generator.get_state() for generator in generators}


@contextmanager
def drawing_from_states(states: dict[torch.Generator, Tensor]) -> Iterator[None]:
    """A context in which each generator starts from its state. Afterwards it goes on where it was."""
    present = {generator: generator.get_state() for generator in states}
    try:
        for generator, state in states.items():
            generator.set_state(state)
        yield
    finally:
        for generator, state in present.items():
            generator.set_state(state)


def repeater(device: torch.device) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that gives each call the random numbers that come next now. A graph draws new ones."""
    if torch.compiler.is_compiling():
        return lambda function: function
    states = random_states(device)
    return lambda function: drawing_from_states(states)(function)

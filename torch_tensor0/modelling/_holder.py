"""Holds a process's parameters, so that they stay what the user gave through moving, saving and loading."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from torch_tensor0.modelling._parameters import Copied, Multiple, tensors_in
from torch_tensor0.ops._history import base_of
from torch_tensor0.ops._modes import is_readable, is_real_tensor


class Part(NamedTuple):
    """A user's tensor within a parameter, whose entries from ``start`` on are ``factor`` times its own."""

    attribute: str
    start: int
    factor: float


class Holder(nn.Module):
    """A module that holds each of the parameters ``_names`` in one of three ways.

    Numbers are copied into a float64 buffer, and named in ``_numeric``. A tensor is kept itself, and is
    converted at each call. A list with tensors in it is put together whenever it is read: ``_parts`` names
    those tensors, and its buffer has the other entries, with NaN where they go.
    """

    _names: tuple[str, ...] = ()
    _numeric: tuple[str, ...] = ()
    _parts: Mapping[str, tuple[Part, ...]] = {}

    def _register(self, name: str, tensor: Tensor, is_saved: bool = True) -> None:
        if isinstance(tensor, nn.Parameter):
            self.register_parameter(name, tensor)
        else:
            self.register_buffer(name, tensor, persistent=is_saved)

    def _follow(self, name: str, given: Any) -> None:
        """Keep the tensors inside ``given``, whose present value the buffer ``name`` has just been set to."""
        self._forget_parts(name)
        tensors = [] if isinstance(given, Tensor) else tensors_in(given)
        # What is built inside a trace or a transform ends with it, before an optimiser can move anything.
        if not tensors or not all(is_readable(tensor) for tensor in tensors):
            return
        others = getattr(self, name).detach().clone(memory_format=torch.contiguous_format)
        parts: list[Part] = []
        for tensor, start, factor in _places(given):
            parts.append(Part(f"_{name}_part{len(parts)}", start, factor))
            self._register(parts[-1].attribute, tensor, is_saved=False)
            others.view(-1)[start : start + tensor.numel()].fill_(torch.nan)
        self._buffers[name] = others
        self._parts = {**self._parts, name: tuple(parts)}

    def _forget_parts(self, name: str) -> None:
        if name in self._parts:
            for part in self._parts[name]:
                delattr(self, part.attribute)
            self._parts = {other: parts for other, parts in self._parts.items() if other != name}

    def _assembled(self, name: str, others: Tensor) -> Tensor:
        pieces, end = [], 0
        for part in self._parts[name]:
            piece = getattr(self, part.attribute).to(others.device, torch.float64).reshape(-1)
            if part.start > end:
                pieces.append(piece.new_zeros(part.start - end))
            pieces.append(piece if part.factor == 1 else piece * part.factor)
            end = part.start + len(piece)
        pieces.append(pieces[0].new_zeros(others.numel() - end))
        # A value that functional_call has put in the buffer has no NaN, and so it wins.
        return torch.cat(pieces).view(others.shape).where(others.isnan(), others)

    if not TYPE_CHECKING:  # It would hide misspelt attributes from a type checker.

        def __getattr__(self, name: str) -> Any:
            held = super().__getattr__(name)
            return self._assembled(name, held) if name in self._parts else held

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move the process, so that it equals one that was built there.

        No buffer but ``_like`` changes its dtype. One that needs a gradient does not change its device
        either, since an optimiser would not move a copy.
        """
        before = {name: held for name, held in self._buffers.items() if held is not None and name != "_like"}
        super()._apply(fn, recurse)
        for name, held in before.items():
            moved: Any = self._buffers[name]
            if isinstance(base := base_of(held), nn.Parameter) and not base.is_complex():
                self._buffers[name] = _view_after(fn, base, held)
            elif held.requires_grad and not (held.is_meta or moved.is_meta):
                self._buffers[name] = held
            elif moved.dtype != held.dtype:
                self._buffers[name] = held.to(moved.device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, parts in self._parts.items():
            destination[prefix + name] = getattr(self, name) if keep_vars else getattr(self, name).detach()
            for part in parts:
                destination.pop(prefix + part.attribute, None)

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        *rest: Any,
    ) -> None:
        unsaved = {prefix + part.attribute for parts in self._parts.values() for part in parts}
        is_copied = not local_metadata.get("assign_to_params_buffers", False)
        borrowed = [
            name
            for name in self._names
            if is_copied and name not in self._numeric and prefix + name in state_dict
        ]
        with self._loading_aside(borrowed):
            super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, missing_keys, *rest)
        missing_keys[:] = [key for key in missing_keys if key not in unsaved]

    @contextmanager
    def _loading_aside(self, names: list[str]) -> Iterator[None]:
        """Has torch load these parameters into new tensors, and not into those that the user gave.

        The user's may be too narrow, or share memory with each other or with anything else. Those that are
        trained then take the values. A parameter whose tensor is left with another value keeps the new one.
        """
        homes: dict[str, Any] = {
            name: self._parameters if name in self._parameters else self._buffers for name in names
        }
        given = {name: home[name] for name, home in homes.items() if is_real_tensor(home[name])}
        loaded = {name: _own_copy(getattr(self, name)) for name in given}
        for name, tensor in loaded.items():
            homes[name][name] = tensor
        try:
            yield
        finally:
            for name, tensor in given.items():
                homes[name][name] = tensor
        with torch.no_grad():
            # The last to write a shared tensor keeps it. That is the first name, but not a start such as v0.
            for name in sorted(reversed(given), key=lambda name: not name.endswith("0")):
                for tensor, values in self._shares(name, loaded[name]):
                    _write_if_trained(tensor, values)
            unmet = [
                name for name in given if not all(_has(*share) for share in self._shares(name, loaded[name]))
            ]
            for name in self._parts.keys() & given.keys():
                given[name].copy_(loaded[name].where(~given[name].isnan(), torch.nan))
        for name in unmet:
            self._forget_parts(name)
            del homes[name][name]
            self.register_buffer(name, loaded[name])
        self._numeric += tuple(unmet)

    def _shares(self, name: str, value: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each tensor behind the parameter ``name``, with what it has to hold for that to be ``value``."""
        if name not in self._parts:
            yield getattr(self, name), value
            return
        for part in self._parts[name]:
            tensor = getattr(self, part.attribute)
            yield tensor, value.flatten()[part.start :][: tensor.numel()].view(tensor.shape) / part.factor


def copied(holder: Holder, name: str) -> Tensor | Copied:
    """The parameter ``name`` as an argument for another process, which then follows the same tensors."""
    if name not in holder._numeric and name not in holder._parts:
        return getattr(holder, name)
    parts = holder._parts.get(name, ())
    places = [(getattr(holder, part.attribute), part.start, part.factor) for part in parts]
    return Copied(getattr(holder, name).clone(), tuple(places))


def _places(given: Any, start: int = 0) -> Iterator[tuple[Tensor, int, float]]:
    """Each tensor in nested lists, with the number of entries before it and its factor."""
    if isinstance(given, Tensor):
        yield given, start, 1.0
    elif isinstance(given, Copied):
        yield from given.places
    elif isinstance(given, Multiple):
        yield given.tensor, start, given.factor
    elif isinstance(given, list | tuple) and given:
        size = _size(given[0])
        for index, item in enumerate(given):
            yield from _places(item, start + index * size)


def _size(given: Any) -> int:
    if isinstance(given, list | tuple) and given:
        return len(given) * _size(given[0])
    return given.numel() if isinstance(given, Tensor) else int(np.size(given))


def _view_after(fn: Callable[[Tensor], Tensor], base: nn.Parameter, view: Tensor) -> Tensor:
    """``view`` of ``base`` once ``fn`` has converted that. It gets new memory, which old views do not see."""
    offset = view.storage_offset() - base.storage_offset()
    nn.ParameterList([base])._apply(fn)
    with torch.set_grad_enabled(view.requires_grad):
        return base.as_strided(view.shape, view.stride(), base.storage_offset() + offset)


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.float64, memory_format=torch.contiguous_format, copy=True)


def _is_trained(tensor: Tensor) -> bool:
    """Whether an optimiser could be moving ``tensor``, or the tensor that it is a view of."""
    base = base_of(tensor)
    return (
        base.is_leaf and base.is_floating_point() and (base.requires_grad or isinstance(base, nn.Parameter))
    )


def _has(tensor: Tensor, values: Tensor) -> bool:
    """Whether ``tensor`` holds ``values``: in its own precision if it is trained, and else exactly."""
    wanted = values.to(tensor.device, tensor.dtype if _is_trained(tensor) else torch.float64)
    return bool(((tensor == wanted) | (tensor.isnan() & wanted.isnan())).all())


def _write_if_trained(tensor: Tensor, values: Tensor) -> None:
    # Along an expanded axis all entries are one, so it can only take values that are the same along it.
    distinct = tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())
    if _is_trained(tensor) and (0 not in tensor.stride() or bool((values == values[distinct]).all())):
        tensor.detach()[distinct].copy_(values[distinct])

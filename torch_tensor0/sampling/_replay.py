"""Lets autograd forget what a chunk saved for its backward pass, and makes it again when it is needed.

``torch.utils.checkpoint`` would call the chunk's Python code a second time. By then a user's function may
read other variables, parameters or random numbers, and the gradient would be that of something else. So we
record the operators that the first call ran, and run those again. Autograd's graph stays the original one.

A record follows buffers, so a view costs nothing. A buffer is either made by a recorded operator, or comes
from outside. Whatever cannot be repeated for certain is not recorded, so its results count as outside
buffers and are kept: that costs memory, and never a wrong number.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from torch_tensor0.ops._dynamo import never_compiled
from torch_tensor0.ops._history import write_count
from torch_tensor0.ops._watching import (
    bare_operators,
    effects_of,
    in_custom_function,
    is_dense,
    watching,
    with_lazy_signs,
)

# An outside buffer up to this size is copied. A larger one is borrowed, and must stay as it is.
MOST_COPIED_BYTES = 1 << 20


class _View(NamedTuple):
    """A tensor in a buffer, which is the number of one that a replay makes, or a copy of an outside one."""

    buffer: int | UntypedStorage
    dtype: torch.dtype
    layout: tuple[int, tuple[int, ...], tuple[int, ...]]  # The offset, shape and strides.
    signs: tuple[bool, bool]  # Whether it is a lazy conjugate, and a lazy negative.

    def restored(self, buffers: dict[int, UntypedStorage]) -> Tensor:
        storage = buffers[self.buffer] if isinstance(self.buffer, int) else self.buffer
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.layout)
        return with_lazy_signs(tensor, *self.signs)


class _Borrowed:
    """An outside tensor that is held as it is."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.writes = None if tensor.is_inference() else write_count(tensor)

    def restored(self, buffers: dict[int, UntypedStorage]) -> Tensor:
        if self.writes is not None and write_count(self.tensor) != self.writes:
            raise _changed_in_place(self.tensor)
        return self.tensor


def _changed_in_place(tensor: Tensor) -> RuntimeError:
    return RuntimeError(
        f"A {tensor.dtype} tensor of shape {tuple(tensor.shape)} that the gradient needs has been modified "
        "by an inplace operation since the paths were drawn. Change a clone, or call backward first."
    )


class _Step(NamedTuple):
    operator: Any
    arguments: list[Any]  # With a view or a loan for each tensor.
    keywords: tuple[str, ...]  # The names of the last arguments.
    read: set[int]
    written: set[int]
    made: dict[int, tuple[int, torch.dtype]]  # For each new buffer, its place among the results, and dtype.
    randomness: tuple[torch.Generator, Tensor] | None  # The generator, and the state that it had.

    def run(self, buffers: dict[int, UntypedStorage]) -> None:
        given = _mapped(self.arguments, (_View, _Borrowed), lambda held: held.restored(buffers))
        count = len(given) - len(self.keywords)
        args, keywords = given[:count], dict(zip(self.keywords, given[count:], strict=True))
        if self.randomness is None:
            result = self.operator(*args, **keywords)
        else:
            generator, state = self.randomness
            current = generator.get_state()
            generator.set_state(state)
            try:
                result = self.operator(*args, **keywords)
            finally:
                generator.set_state(current)
        results = _among([result], Tensor)
        for number, (place, dtype) in self.made.items():
            if results[place].dtype != dtype:
                raise RuntimeError(
                    f"{self.operator} gave {dtype} when the paths were drawn, and gives "
                    f"{results[place].dtype} in the backward pass. Keep torch's default dtype until then."
                )
            buffers[number] = results[place].untyped_storage()


def _mapped(values: Iterable[Any], kinds: tuple[type, ...], function: Callable[[Any], Any]) -> list[Any]:
    """An operator's arguments, with ``function`` of those of these ``kinds``. A pytree is much slower."""
    mapped = []
    for value in values:
        if type(value) in kinds:
            value = function(value)
        elif type(value) in (list, tuple):
            value = _mapped(value, kinds, function)
        mapped.append(value)
    return mapped


def _among(values: Iterable[Any], kind: type) -> list[Any]:
    found = []
    for value in values:
        if type(value) in (list, tuple):
            found += _among(value, kind)
        elif isinstance(value, kind):
            found.append(value)
    return found


def _generator_of(arguments: list[Any], device: torch.device | None) -> torch.Generator | None:
    """The generator that a random operator will use, or None if its state cannot be read."""
    tensors = _among(arguments, Tensor)
    device = device or (tensors[0].device if tensors else torch.device("cpu"))
    if device.type == "cpu":
        default = torch.default_generator
    elif device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        index = torch.cuda.current_device() if device.index is None else device.index
        default = torch.cuda.default_generators[index]
    else:
        return None
    return next(iter(_among(arguments, torch.Generator)), default)


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@dataclass(eq=False)
class _Saved:
    """What autograd holds in place of a tensor. It has the tensor while recording, and after a replay."""

    record: "_Record"
    tensor: Tensor | None
    writes: int
    source: _View | _Borrowed | None = None

    def unpacked(self) -> Tensor:
        if self.source is None:  # The function is taking a gradient of its own.
            assert self.tensor is not None
            return self.tensor
        if isinstance(self.source, _View) and isinstance(self.source.buffer, int):
            while (tensor := self.tensor) is None:
                self.record.replay()
            self.tensor = None
            return tensor
        with bare_operators():
            return self.source.restored({})


class Recorder:
    """Records the chunks of one call. They share the copies of outside buffers."""

    def __init__(self) -> None:
        self.copies: WeakKeyDictionary[UntypedStorage, UntypedStorage] = WeakKeyDictionary()
        self.replayed: WeakSet[_Saved] = WeakSet()  # Those of the latest chunk to be replayed.

    @never_compiled
    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        """``function(*args)``, whose graph holds none of the tensors that it made on the way."""
        record = _Record(self)
        try:
            with torch.autograd.graph.saved_tensors_hooks(record.pack, _Saved.unpacked), watching(record.run):
                return function(*args)
        finally:
            record.close()

    def copy_of(self, storage: UntypedStorage) -> UntypedStorage:
        copy = self.copies.get(storage)
        if copy is None or _is_shared_with_numpy(storage):
            with bare_operators():
                if copy is None or not torch.equal(_bytes_of(copy), _bytes_of(storage)):
                    copy = self.copies[storage] = storage.clone()
        return copy


def _is_shared_with_numpy(storage: UntypedStorage) -> bool:
    """Whether NumPy may hold ``storage`` too, which can then change without any operator."""
    return storage.device.type == "cpu" and not storage.resizable()


class _Record:
    """The operators that one chunk ran."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._steps: list[_Step] = []
        self._saved: WeakSet[_Saved] = WeakSet()
        # These last only while recording.
        self._numbers: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self._count = 0
        self._blank: set[int] = set()  # Allocated, and not yet written by any operator.
        self._loans: list[_Borrowed] = []

    def pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(self, tensor, write_count(tensor))
        self._saved.add(saved)
        return saved

    def run(self, operator: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Run an operator, and record it if it can be repeated."""
        effects = effects_of(operator)
        if effects.is_view:
            return operator(*args, **keywords)
        given = [*args, *keywords.values()]
        inputs = _among(given, Tensor)
        outs = [args[place] if place < len(args) else keywords.get(name) for place, name in effects.written]
        targets = [tensor.untyped_storage() for tensor in _among(outs, Tensor) if is_dense(tensor)]
        generator = _generator_of(given, keywords.get("device")) if effects.is_random else None
        is_repeatable = (
            effects.is_known
            and not in_custom_function()  # It may hand any buffer to a kernel of its own.
            and (generator is not None or not effects.is_random)
            and all(map(is_dense, inputs))
            and all(target in self._numbers and not _is_shared_with_numpy(target) for target in targets)
        )
        if not is_repeatable:
            for target in targets:
                self._numbers.pop(target, None)
                self._recorder.copies.pop(target, None)
            return operator(*args, **keywords)

        written = {self._numbers[target] for target in targets}
        self._blank -= written
        arguments = _mapped(given, (Tensor, Parameter), self._source_of)
        randomness = None if generator is None else (generator, generator.get_state())
        result = operator(*args, **keywords)
        made = self._number_new_buffers(result, [tensor.untyped_storage() for tensor in inputs])
        if effects.is_blank:
            self._blank.update(made)
        read = {view.buffer for view in _among(arguments, _View) if isinstance(view.buffer, int)}
        self._steps.append(_Step(operator, arguments, tuple(keywords), read, written, made, randomness))
        return result

    def _number_new_buffers(
        self, result: Any, inputs: list[UntypedStorage]
    ) -> dict[int, tuple[int, torch.dtype]]:
        made = {}
        for place, tensor in enumerate(_among([result], Tensor)):
            storage = tensor.untyped_storage() if is_dense(tensor) else None
            if storage is not None and storage not in self._numbers and storage not in inputs:
                self._numbers[storage] = self._count
                made[self._count] = (place, tensor.dtype)
                self._count += 1
        return made

    def _source_of(self, tensor: Tensor) -> _View | _Borrowed:
        """Where a replay finds the present values of ``tensor``, which is dense."""
        storage = tensor.untyped_storage()
        buffer: int | UntypedStorage | None = self._numbers.get(storage)
        if buffer is not None and (buffer in self._blank or _is_shared_with_numpy(storage)):
            del self._numbers[storage]  # Something other than an operator may have filled it.
            buffer = None
        if buffer is None:
            if storage.nbytes() > MOST_COPIED_BYTES:
                return self._borrow(tensor)
            buffer = self._recorder.copy_of(storage)
        layout = (int(tensor.storage_offset()), tensor.shape, tensor.stride())
        return _View(buffer, tensor.dtype, layout, (tensor.is_conj(), tensor.is_neg()))

    def _borrow(self, tensor: Tensor) -> _Borrowed:
        self._loans.append(_Borrowed(tensor))
        return self._loans[-1]

    def close(self) -> None:
        """Let go of the saved tensors, and of the steps that do not lead to one."""
        needed = set()
        for saved in list(self._saved):
            assert saved.tensor is not None
            if write_count(saved.tensor) == saved.writes and is_dense(saved.tensor):
                saved.source = self._source_of(saved.tensor)
            else:  # One that has changed is refused if it is ever unpacked, as autograd would have it.
                saved.source = self._borrow(saved.tensor)
                saved.source.writes = saved.writes
            if isinstance(saved.source, _View) and isinstance(saved.source.buffer, int):
                needed.add(saved.source.buffer)
            else:
                self._saved.remove(saved)
            saved.tensor = None
        for loan in self._loans:
            loan.tensor = loan.tensor.detach()  # Its graph may hold this record, and must not be held by it.

        self._plan: list[tuple[_Step, set[int]]] = []  # Each step, with the buffers that it is last to use.
        for step in reversed(self._steps):
            if not needed.isdisjoint((*step.made, *step.written)):
                used = step.read.union(step.made)
                self._plan.append((step, used - needed))
                needed |= used
        self._plan.reverse()
        del self._steps, self._numbers, self._blank, self._loans

    def replay(self) -> None:
        """Give each saved tensor its values again."""
        # A backward pass may skip some of a chunk's tensors, and those must not pile up.
        for saved in list(self._recorder.replayed):
            saved.tensor = None
        buffers: dict[int, UntypedStorage] = {}
        with bare_operators():
            for step, finished in self._plan:
                step.run(buffers)
                for number in finished:
                    del buffers[number]
            for saved in list(self._saved):
                assert saved.source is not None
                saved.tensor = saved.source.restored(buffers)
        self._recorder.replayed = self._saved

"""Recognises a call of a payoff that repeats an earlier one, without running its operators.

This exists only for speed: recording is a third of a small call, and on a GPU each operator is a launch.
The payoff still runs every time. Each torch function that it calls is looked up, with its arguments, in a
tree of earlier calls, and gets the answer that it got then. If it ends where an earlier call did, it has that
call's record. At the first difference it is stopped, and is recorded as usual.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.payoffs._recording import PayoffRecording, Recorded
from torch_tensor0.engine.tracing._record import tensors_among
from torch_tensor0.ops._modes import holds_data, is_unrecorded

Payoff = Callable[[list[Tensor]], Sequence[Tensor]]

_PLAIN = {int, bool, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format}
_MOST_SETTINGS = 32
_MOST_STEPS = 2048  # For one setting.


class _Differs(BaseException):
    """The call is no repetition. A payoff's ``except Exception`` lets this pass."""


@dataclass(slots=True)
class _Step:
    """A call of a torch function, after those that lead to it in the tree."""

    answer: Any  # It has a blank for each tensor.
    numbers: dict[int, int]  # By the id of each blank: which of the payoff's tensors it is.
    following: dict[Any, "_Step"] = field(default_factory=dict)
    endings: dict[Any, "_Ending"] = field(default_factory=dict)  # By the results of the payoff.


class _Ending(NamedTuple):
    recorded: Recorded  # Without what it captured, which differs from call to call.
    captured: list[list[int]]  # By group, the numbers of the captured tensors.


@dataclass(slots=True)
class _Tree:
    root: _Step  # Its answer is the arguments of the payoff.
    steps: int = 0


_trees: dict[Any, _Tree] = {}


def recalled_or_recorded(
    f: Payoff, shapes: Sequence[tuple[int, ...]], like: Tensor, paths: int, members: int
) -> Recorded:
    """A call of ``f`` on tensors of these ``shapes``, which hold so many ``paths`` of so many ``members``."""
    if not (holds_data(like) and is_unrecorded(())):
        return PayoffRecording(like, paths, members).of(f, shapes)
    setting = (*shapes, like.dtype, like.device, paths, members)
    tree = _trees.get(setting)
    if tree and (found := _Repetition(like, paths, members).recalled(f, tree.root)):
        return found
    _trees.pop(setting, None)  # So a payoff that cannot be remembered is not started twice in each call.
    first = _FirstCall(like, paths, members)
    recorded = first.of(f, shapes)
    if tree := first.added_to(tree if tree and tree.steps < _MOST_STEPS else None, recorded):
        if len(_trees) >= _MOST_SETTINGS:
            _trees.clear()
        _trees[setting] = tree
    return recorded


def _is_pure(function: Any, args: Any, keywords: dict[str, Any]) -> bool:
    """Whether a call's answer is all there is to it. One without tensors may set a mode, as of gradients."""
    home = getattr(function, "__module__", None) or "torch"
    is_torch = home.partition(".")[0] == "torch" and not home.startswith("torch._ops")
    return is_torch and bool(tensors_among((*args, *keywords.values())))


class _Describing(PayoffRecording):
    """Describes calls so that equal descriptions mean equal records."""

    def __init__(self, like: Tensor, paths: int, members: int) -> None:
        super().__init__(like, paths, members)
        self._numbers: dict[int, int] = {}  # By id, of the tensors that follow from the paths.
        self._outside: dict[int, tuple[int, Tensor]] = {}  # By id, the captured tensors with their numbers.
        self._device_type = like.device.type

    def _is_aside(self, args: Any, keywords: dict[str, Any]) -> bool:
        """Whether a call has captured tensors alone. It then leaves no record, and always has to run."""
        if args and id(args[0]) in self._numbers:
            return False
        tensors = tensors_among((*args, *keywords.values()))
        return bool(tensors) and all([holds_data(x) and not self.is_followed(x) for x in tensors])

    def _description(self, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled(self._device_type)
        named = self._described(list(keywords.items())) if keywords else ()
        return function, self._described(args), named, modes, torch.get_default_dtype()

    def _described(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return kind, value
        if kind in (tuple, list, torch.Size):
            return kind, *map(self._described, value)
        if kind is slice:
            return kind, *map(self._described, (value.start, value.stop, value.step))
        if isinstance(value, float):
            return kind, value.hex()  # Which tells the two zeros apart.
        if (number := self._numbers.get(id(value))) is not None:
            return number
        # Whole numbers may be indices, whose values are in the record.
        if not isinstance(value, Tensor) or not holds_data(value) or not value.is_floating_point():
            raise _Differs
        if value.layout != torch.strided or value.is_nested or self.is_followed(value):
            raise _Differs
        number, _ = self._outside.setdefault(id(value), (len(self._outside), value))
        return number, value.shape, value.dtype, value.device, self._is_trained(value)


class _FirstCall(_Describing):
    """A recording that also notes its steps."""

    def __init__(self, like: Tensor, paths: int, members: int) -> None:
        super().__init__(like, paths, members)
        self._steps: list[tuple[Any, Any]] = []  # The description and the answer of each.
        self._blanks: list[Tensor] = []  # By number.
        self._kept: list[Tensor] = []  # So that no id is used again.
        self._arguments: list[Tensor] = []
        self._results: Sequence[Tensor] = ()
        self._is_repeatable = True
        self._is_in_function = False

    def of(self, f: Payoff, shapes: Sequence[tuple[int, ...]]) -> Recorded:
        def noting(arguments: list[Tensor]) -> Sequence[Tensor]:
            self._arguments = list(arguments)
            self._kept += arguments
            self._numbers |= {id(tensor): number for number, tensor in enumerate(arguments)}
            self._results = f(arguments)
            return self._results

        return super().of(noting, shapes)

    def _called(self, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
        description = None
        if self._is_repeatable and not self._is_aside(args, keywords):
            with suppress(_Differs):
                description = self._description(function, args, keywords)
            self._is_repeatable = description is not None and _is_pure(function, args, keywords)
        self._is_in_function = True
        try:
            answer = super()._called(function, args, keywords)
        except Exception:  # The payoff may catch it.
            self._is_repeatable = False
            raise
        finally:
            self._is_in_function = False
        if self._is_repeatable and description:
            self._is_repeatable = self._note(description, answer)
        return answer

    def _follow(self, operator: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        self._is_repeatable &= self._is_in_function
        return super()._follow(operator, args, keywords)

    def _note(self, description: Any, answer: Any) -> bool:
        """Note a step, unless a blank cannot stand for its answer. A payoff may read or keep a constant."""
        for part in answer if isinstance(answer, tuple) else [answer]:
            if isinstance(part, Tensor) and self.is_followed(part) and not self._is_constant(part):
                if self._numbers.setdefault(id(part), len(self._kept)) == len(self._kept):
                    self._kept.append(part)
            elif type(part) not in _PLAIN:
                return False
        self._steps.append((description, answer))
        return True

    def added_to(self, tree: _Tree | None, recorded: Recorded) -> _Tree | None:
        """``tree``, or a new one, with this call in it. None if the call cannot be repeated."""
        results = [self._numbers.get(id(result)) for result in self._results]
        captured = [[self._outside.get(id(tensor)) for tensor in group] for group in recorded.captured]
        if not self._is_repeatable or None in results or not all(map(all, captured)):
            return None
        with torch.inference_mode(False):
            self._blanks = [torch.empty((), dtype=x.dtype, device="cpu").expand(x.shape) for x in self._kept]
        tree = tree or _Tree(self._step_for(tuple(self._arguments)))
        step = tree.root
        for description, answer in self._steps:
            step = step.following.setdefault(description, self._step_for(answer))
        numbers = [[each[0] for each in group if each] for group in captured]
        step.endings[tuple(results)] = _Ending(recorded._replace(captured=[]), numbers)
        tree.steps += len(self._steps)
        return tree

    def _step_for(self, answer: Any) -> _Step:
        numbers = [self._numbers[id(tensor)] for tensor in tensors_among(answer)]
        if isinstance(answer, Tensor):
            answer = self._blanks[numbers[0]]
        elif numbers:
            parts = [self._blanks[self._numbers[id(x)]] if isinstance(x, Tensor) else x for x in answer]
            answer = type(answer)(parts)
        return _Step(answer, {id(self._blanks[number]): number for number in numbers})


class _Repetition(_Describing):
    """A call that is answered from a tree. It runs only what the payoff does with captured tensors alone."""

    _step: _Step | None  # None once it has differed, even if the payoff went on.

    def recalled(self, f: Payoff, root: _Step) -> Recorded | None:
        self._step = root
        self._numbers |= root.numbers
        try:
            results = self.watched(lambda: f(list(root.answer)))
        except (_Differs, Exception):  # The recording will meet the same error, and explain it.
            return None
        ending = self._step and self._step.endings.get(tuple([self._numbers.get(id(x)) for x in results]))
        if not ending:
            return None
        outside = [tensor for _, tensor in self._outside.values()]
        captured = [[outside[number] for number in group] for group in ending.captured]
        paths, record, _, numbers, _ = ending.recorded
        return Recorded(paths, record, captured, numbers, tuple(self.aside))

    def _called(self, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
        if self._is_aside(args, keywords):
            return super()._called(function, args, keywords)
        step, self._step = self._step, None
        if step and (step := step.following.get(self._description(function, args, keywords))):
            self._step = step
            self._numbers |= step.numbers
            return step.answer
        if tensors_among((*args, *keywords.values())):
            raise _Differs
        return function(*args, **keywords)  # It may be restoring a mode, as the payoff is being left.

    def _follow(self, operator: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if not self._left_alone:  # It came past torch's functions, as from TorchScript.
            self._step = None
            raise _Differs
        return super()._follow(operator, args, keywords)

    def is_followed(self, tensor: Tensor) -> bool:
        return id(tensor) in self._numbers

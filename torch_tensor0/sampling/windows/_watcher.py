"""Follows a user's function through its calls of torch, and finds its jumps and kinks on the paths."""

import weakref
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tensor0.engine.tracing._record import tensors_among
from torch_tensor0.ops._arguments import is_inexact
from torch_tensor0.ops._calls import (
    at_level,
    has_only_vmaps_inside,
    owner_of,
    transform_level,
    watching_calls,
)
from torch_tensor0.ops._pytrees import tree_leaves
from torch_tensor0.ops._randomness import packing_hook
from torch_tensor0.sampling.windows._jumps import (
    STAIRS,
    is_graph_with_jumps,
    jump_rule,
    without_rule,
)
from torch_tensor0.sampling.windows._kinks import kink_rule

# What a tensor rests on is a set of bits: these three, and one for each call that jumps.
_RANDOM, _KINK, _OTHER_NOISE = 1, 2, 4
_FIRST_JUMP = 8
RANDOM_FUNCTIONS = frozenset(
    """
    rand randn randint randperm rand_like randn_like randint_like normal uniform exponential cauchy log_normal
    geometric random bernoulli binomial poisson multinomial standard_gamma sample_dirichlet gumbel_softmax
    dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout native_dropout rrelu
    """.split()  # noqa: SIM905
)
# Their results leave torch, and may come back unseen.
_EXITS = frozenset(["numpy", "array", "tolist", "dlpack"])
_ASSIGNMENTS = frozenset("iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor".split())  # noqa: SIM905
IN_A_TRANSFORM = ", inside a transform of torch.func"
_ALIASES = {"axis": "dim", "keepdims": "keepdim"}

# The name of a function, and how many calls of it came before. It is the same in each pass.
Key = tuple[str, int]


class Site(NamedTuple):
    """One call that has a jump or a kink."""

    key: Key
    rule: Callable[..., Tensor]
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    operands: list[Tensor]  # Those that are no integers, as the caller of the user's function would see them.
    follows_a_kink: bool
    follows_a_jump: bool
    has_other_noise: bool  # It rests on the function's own draws, or on data for each path that it captures.
    obstacle: str | None  # Why its rule cannot serve, as the end of a sentence.


@cache
def named(name: str) -> tuple[str, bool]:
    """A function's name without its underscores and overload, and whether it writes to its first argument."""
    name = name.partition(".")[0]
    bare = name.strip("_")
    if bare in _ASSIGNMENTS:
        return bare[1:], True
    return bare, bare == "setitem" or (name.endswith("_") and not name.endswith("__"))


class Watcher:
    """One pass over the user's functions, for ``count`` paths. Subclasses act at the jumps and the kinks."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.bits: dict[Key, int] = {}
        self.lasting = 0  # The jumps that any later value may rest on.
        self.generators: dict[torch.Generator, Tensor] = {}  # The user's own, with their first states.
        self.level = transform_level()
        self.calls: Counter[str] = Counter()
        self.is_in_call = False
        self._causes: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._next_cause = _FIRST_JUMP
        self._obstacle: str | None = None
        self._packing_hook = packing_hook()

    def at_jump(self, site: Site, result: Tensor) -> Tensor:
        return result

    def at_kink(self, site: Site, result: Tensor) -> Tensor:
        return result

    def before_write(self) -> None:
        """A tensor is about to change in place."""

    def called(self, key: Key, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return function(*args, **keywords)

    def follow(self, function: Callable[[], Any], paths: list[Tensor], obstacle: str | None = None) -> Any:
        """``function()``, which reads these ``paths``. An ``obstacle`` holds for all its sites."""
        for tensor in paths:
            self.mark(tensor, _RANDOM)
        self._obstacle = obstacle
        with watching_calls(self._enter):
            return function()

    def obstacle(self) -> str | None:
        """Why no rule can serve a call that is made now, if none can."""
        # A checkpoint would call the function again, and not as it was here.
        if packing_hook() is not self._packing_hook:
            return ", inside a checkpoint"
        return self._obstacle or (None if has_only_vmaps_inside(self.level) else IN_A_TRANSFORM)

    def rewind_generators(self) -> None:
        """Put the user's own generators back to where this pass found them."""
        for generator, state in self.generators.items():
            generator.set_state(state)

    def new_cause(self) -> int:
        self._next_cause *= 2
        return self._next_cause // 2

    def jumps_behind(self, result: Any) -> int:
        """The bits of the jumps that the tensors of ``result`` rest on."""
        return (self.causes_of(tensors_among(tree_leaves(result))) | self.lasting) & -_FIRST_JUMP

    def causes_of(self, tensors: list[Tensor]) -> int:
        causes = 0
        for tensor in tensors:
            owner = owner_of(tensor)
            held, own = self._causes.get(id(owner), (None, 0))
            if held is not None and held() is owner:
                causes |= own
            elif not isinstance(owner, torch.nn.Parameter) and self.count > 1 and self.count in owner.shape:
                # Something that cannot be watched made it from the paths.
                causes |= (self._next_cause - 1) & ~_KINK
        return causes

    def mark(self, tensor: Tensor, causes: int) -> None:
        owner = owner_of(tensor)
        held, own = self._causes.get(id(owner), (None, 0))
        self._causes[id(owner)] = (weakref.ref(owner), causes | (own if held and held() is owner else 0))

    def _enter(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        self.is_in_call = True
        try:
            return self._run(function, args, keywords)
        finally:
            self.is_in_call = False

    def _run(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        name, writes = named(getattr(function, "__name__", ""))
        writes = writes or keywords.get("inplace") is True
        key = (name, self.calls[name])
        self.calls[name] += 1
        operands = tensors_among((*args, *keywords.values()))
        causes = self.causes_of(operands) | (_RANDOM | _OTHER_NOISE if name in RANDOM_FUNCTIONS else 0)
        if (generator := keywords.get("generator")) is not None and generator not in self.generators:
            self.generators[generator] = generator.get_state()
        if name in _EXITS:
            self.lasting |= causes
        if writes or "out" in keywords:
            self.before_write()

        if causes & _RANDOM and any(map(is_inexact, operands)):
            result, causes = self._on_paths(key, function, args, keywords, causes, writes)
        else:
            result = self.called(key, function, args, keywords)
        results = tensors_among([args[0] if writes else result])
        for place, tensor in enumerate(results, 1):
            # Of values and their indices, only the indices jump.
            self.mark(tensor, causes | (self.bits.get(key, 0) if place == len(results) else 0))
        return result

    def _on_paths(
        self,
        key: Key,
        function: Any,
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        causes: int,
        writes: bool,
    ) -> tuple[Any, int]:
        """The result of a call on values of the paths, and what it rests on beside any jump of its own."""
        name, target = key[0], args[0] if args else None
        operands = tensors_among((*args, *keywords.values()))
        kink = kink_rule(name, args, keywords)
        # A rule needs the values from before the call, so a copy is written in place of the target.
        is_copied = writes and bool(kink or jump_rule(name, keywords, operands, []))
        given = args
        if is_copied:
            args, given = (args[0].clone(), *args[1:]), (args[0].clone(), *args[1:])
            operands = tensors_among((*args, *keywords.values()))
        if name in STAIRS:
            given = (*[each.detach() if isinstance(each, Tensor) else each for each in given],)
        result = self.called(key, function, given, keywords)
        results = tensors_among([result])
        jump = jump_rule(name, keywords, operands, results)
        if name != "autograd_function_apply" and any(map(is_graph_with_jumps, args)):
            jump = without_rule
            self.lasting |= self._next_cause  # Any of its results may jump.
        if not results or not (kink or jump):
            return result, causes

        def site(rule: Callable[..., Tensor]) -> Site:
            return Site(
                key,
                rule,
                args,
                {_ALIASES.get(word, word): value for word, value in keywords.items() if word != "out"},
                [at_level(operand, self.level) for operand in operands if is_inexact(operand)],
                bool(causes & _KINK),
                causes >= _FIRST_JUMP,
                bool(causes & _OTHER_NOISE),
                self.obstacle(),
            )

        changed = list(results)
        if jump:
            self.bits[key] = self.new_cause()
            changed[-1] = self.at_jump(site(jump), changed[-1])
        if kink and is_inexact(changed[0]):
            changed[0] = self.at_kink(site(kink), changed[0])
        causes |= _KINK if kink else 0
        if is_copied:
            assert target is not None
            return target.copy_(changed[0]), causes
        if all(new is old for new, old in zip(changed, results, strict=True)):
            return result, causes
        if "out" in keywords:
            changed = [old.copy_(new) for new, old in zip(changed, results, strict=True)]
        return changed[0] if isinstance(result, Tensor) else type(result)(changed), causes

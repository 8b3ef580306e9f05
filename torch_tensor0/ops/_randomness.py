"""The private names of torch that it takes to draw each random number just once, and again only on purpose.

tests/paths/test_streams.py notices when one changes.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy
from torch.utils.data._utils import worker


def worker_seed() -> int | None:
    """What a ``DataLoader`` gave this worker, which differs between workers and epochs. None outside one."""
    info = worker._worker_info  # Dynamo cannot trace get_worker_info, but guards on this.
    return None if info is None else info.seed


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def in_recomputation() -> bool:
    """Whether a checkpoint, or a function that does the work of one, is running its code a second time."""
    if in_backward():
        return torch.is_grad_enabled() or in_checkpoint()
    # Reading a saved tensor from a node of the graph recomputes too.
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and getattr(hooks[0], "__qualname__", "").startswith("_recomputation_hook")


def in_checkpoint() -> bool:
    """Whether this runs inside ``torch.utils.checkpoint`` or one of its imitations, either time."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    # The reentrant form runs inside the forward of an autograd.Function, which turns forward mode off.
    in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    if hooks is None and not in_function and not in_backward():
        return False
    # Offloading has hooks too, and a compiled graph is a function too. Only the callers tell them apart.
    if hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint":
        return True
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        kind, _, method = frame.f_code.co_qualname.rpartition(".")
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint" or (
            method in ("forward", "backward") and "Checkpoint" in kind
        ):
            return True
    return False


@cache
def keep_keys_for_backward() -> None:
    """Have a compiled backward pass keep the key of each draw, under any ``activation_memory_budget``.

    To meet a small budget the compiler would make a key again, and so get that of the next draw.
    """
    from torch._functorch import partitioners  # It is slow to import.

    usual = partitioners.choose_saved_values_set

    def choose(graph: torch.fx.Graph, info: Any, memory_budget: float = 1) -> list[torch.fx.Node]:
        saved = usual(graph, info, memory_budget)
        keys = [] if memory_budget == 1 else _keys_in(graph)
        return list(dict.fromkeys([*saved, *(key for key in keys if key not in info.required_bw_nodes)]))

    partitioners.choose_saved_values_set = choose  # type: ignore[assignment]


def _keys_in(graph: torch.fx.Graph) -> Iterator[torch.fx.Node]:
    """Those that our operators take, but for those that a checkpoint replays from the generator's state."""
    replayed = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
    for node in graph.nodes:
        if getattr(node.target, "namespace", None) == "tensor0":
            for argument, value in zip(node.target._schema.arguments, node.args, strict=False):
                if argument.name == "key" and value.meta.get("recompute") not in replayed:
                    yield value


def keep_from_broadcast(buffers_of: Callable[[nn.Module], Iterable[str]]) -> None:
    """Have ``DistributedDataParallel`` leave these buffers of each module as each rank has them.

    It only asks the outermost module, which is the user's. So we answer when it takes that module in.
    """

    def hook(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(parent, nn.parallel.DistributedDataParallel) and name == "module" and child is not None:
            for path, module in child.named_modules():
                parent.parameters_to_ignore.update(f"{path}.{own}".lstrip(".") for own in buffers_of(module))

    nn.modules.module.register_module_module_registration_hook(hook)


@cache
def _taking_a_generator(operator: Any) -> tuple[Any, int] | None:
    """The form of a random operator that takes a generator, and the position of that argument."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return None
    wanted = [argument.name for argument in operator._schema.arguments if argument.name != "generator"]
    for overload in (operator._overloadname, *operator.overloadpacket.overloads()):
        candidate = getattr(operator.overloadpacket, overload)
        names = [argument.name for argument in candidate._schema.arguments]
        if "generator" in names and [name for name in names if name != "generator"] == wanted:
            return candidate, names.index("generator")
    return None


class _OwnGenerators(TorchDispatchMode):
    def __init__(self, generators: Mapping[str, torch.Generator]) -> None:
        super().__init__()
        self.generators = generators

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords, found = kwargs or {}, _taking_a_generator(operator)
        if found is None or any(isinstance(value, torch.Generator) for value in (*args, *keywords.values())):
            return operator(*args, **keywords)
        devices = [value.device for value in args if isinstance(value, Tensor)]
        device = keywords.get("device") or next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        (operator, place), generator = found, self.generators.get(device.type)
        if place < len(args):
            return operator(*args[:place], generator, *args[place + 1 :], **keywords)
        return operator(*args, **{**keywords, "generator": generator})


@contextmanager
def drawing_from(generators: Mapping[str, torch.Generator]) -> Iterator[None]:
    """In this thread, torch draws from the generator for each type of device, and not from its own."""
    # Entering the mode itself would also set flags that all threads share.
    torch._C._push_on_torch_dispatch_stack(_OwnGenerators(generators))
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)

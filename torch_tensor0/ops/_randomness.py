"""Drawing each random number just once, and again only on purpose."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import CheckpointPolicy
from torch.utils.data import get_worker_info

from torch_tensor0.ops._modes import is_forward_mode_on
from torch_tensor0.ops._private import needs, private
from torch_tensor0.ops._watching import intercepting

_SEEDED = "a process with a seed, which must notice checkpoints (key= does not)"
_graph_task = private("torch._C._current_graph_task_id", _SEEDED)
_saved_tensor_hooks = private("torch._C._autograd._top_saved_tensors_default_hooks", _SEEDED)


@needs("torch.utils.data._utils.worker._worker_info", feature="torch.compile of a process with a seed")
def _traced_worker_info() -> Any:
    """``get_worker_info``, in a form that Dynamo can trace and guard on."""
    return torch.utils.data._utils.worker._worker_info


def worker_seed() -> int | None:
    """What a ``DataLoader`` gave this worker, which differs between workers and epochs. None outside one."""
    info = _traced_worker_info() if is_dynamo_compiling() else get_worker_info()
    return None if info is None else info.seed


def in_backward() -> bool:
    return bool(_graph_task() != -1)


def packing_hook() -> Any:
    """The hook that now receives the tensors which autograd saves, as a checkpoint's does. It may be None."""
    hooks = _saved_tensor_hooks(False)
    return hooks and hooks[0]


def in_recomputation() -> bool:
    """Whether a checkpoint, or a function that does the work of one, is running its code a second time."""
    if in_backward():
        return torch.is_grad_enabled() or in_checkpoint()
    # Reading a saved tensor from a node of the graph recomputes too.
    hooks = _saved_tensor_hooks(False)
    return hooks is not None and getattr(hooks[0], "__qualname__", "").startswith("_recomputation_hook")


def in_checkpoint() -> bool:
    """Whether this runs inside ``torch.utils.checkpoint`` or one of its imitations, either time."""
    hooks = _saved_tensor_hooks(False)
    # The reentrant form runs inside the forward of an autograd.Function, which turns forward mode off.
    in_function = not is_forward_mode_on() and not torch.is_inference_mode_enabled()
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
    # Not a decorator, since looking this name up imports the compiler.
    checked = needs(
        "torch._functorch.partitioners.choose_saved_values_set", feature="torch.compile of a draw"
    )
    checked(_patch_partitioner)()


def _patch_partitioner() -> None:
    """Wrap the choice of what to save. A graph without our operators keeps the usual choice."""
    usual = torch._functorch.partitioners.choose_saved_values_set

    def choose(graph: torch.fx.Graph, info: Any, memory_budget: float = 1) -> list[torch.fx.Node]:
        saved = usual(graph, info, memory_budget)
        keys = [] if memory_budget == 1 else _keys_in(graph)
        forward_keys = [key for key in dict.fromkeys(keys) if key not in info.required_bw_nodes]
        return [*saved, *(key for key in forward_keys if key not in saved)]

    torch._functorch.partitioners.choose_saved_values_set = choose  # type: ignore[assignment]


def _keys_in(graph: torch.fx.Graph) -> Iterator[torch.fx.Node]:
    """The keys that our operators take, except any that a checkpoint replays from the generator's state."""
    replayed = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
    for node in graph.nodes:
        if getattr(node.target, "namespace", None) == "tensor0":
            for argument, value in zip(node.target._schema.arguments, node.args, strict=False):
                if argument.name == "key" and value.meta.get("recompute") not in replayed:
                    yield value


def keep_from_broadcast(kind: type[nn.Module]) -> None:
    """Have ``DistributedDataParallel`` leave the buffers of this ``kind`` of module as each rank has them.

    It only asks the outermost module, which is the user's. So we answer when it takes that module in.
    """

    def hook(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(parent, nn.parallel.DistributedDataParallel) and name == "module" and child is not None:
            for path, module in child.named_modules():
                if isinstance(module, kind):
                    parent.parameters_to_ignore.update(f"{path}.{own}".lstrip(".") for own in module._buffers)

    nn.modules.module.register_module_module_registration_hook(hook)


@cache
@needs(
    "torch.ops.aten.alias.default._schema",
    "torch.ops.aten.alias.default._overloadname",
    feature="laws that torch draws",
)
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


def drawing_from(generators: Mapping[str, torch.Generator]) -> AbstractContextManager[None]:
    """In this thread, torch draws from the generator for each type of device, and not from its own."""

    def run(operator: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        found = _taking_a_generator(operator)
        if found is None or any(isinstance(value, torch.Generator) for value in (*args, *keywords.values())):
            return operator(*args, **keywords)
        devices = [value.device for value in args if isinstance(value, Tensor)]
        device = keywords.get("device") or next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        operator, place = found
        generator = generators.get(device.type)
        if place < len(args):
            return operator(*args[:place], generator, *args[place + 1 :], **keywords)
        return operator(*args, **{**keywords, "generator": generator})

    return intercepting(run)

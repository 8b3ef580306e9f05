"""Keys: an int64 tensor ``(seed, position)`` names one draw. A seeded stream counts positions up."""

import threading
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.ops._arguments import as_int_within, constant
from torch_tensor0.ops._library import LIBRARY, define_in_python
from torch_tensor0.ops._locks import lasting_lock
from torch_tensor0.ops._modes import is_unrecorded, outside_traces, transforms_active
from torch_tensor0.ops._randomness import in_checkpoint, in_recomputation
from torch_tensor0.ops._rules import register_never_recomputed, register_random_vmap

_ONE_POSITION = torch.tensor([0, 1], device="cpu")
_MAX_REMEMBERED_DRAWS = 1 << 14
# Odd, so that no two workers' seeds give the same product. Those of neighbours end up far apart.
_SCRAMBLER = 0x9E3779B97F4A7C15


def key_from(name: str, value: Any, device: torch.device) -> Tensor:
    """The key that ``value`` stands for: the first draw of an integer seed, or a key tensor itself."""
    if not isinstance(value, Tensor):
        seed = as_int_within(name, value, -(2**63), 2**64 - 1)
        return constant([seed - 2**64 if seed >= 2**63 else seed, 0], torch.int64, device)
    if value.dtype not in (torch.int64, torch.int32) or value.shape not in ((), (1,), (2,)):
        raise ValueError(
            f"{name} must be an int, or an integer tensor of one or two elements; "
            f"got {value.dtype} of shape {tuple(value.shape)}."
        )
    key = value.to(device, torch.int64)
    return key if key.numel() == 2 else torch.nn.functional.pad(key.reshape(1), (0, 1))


def random_key(device: torch.device) -> Tensor:
    """A key from torch's generator for ``device``."""
    return torch.randint(2**62, (2,), device=device)


class _PassingKey(threading.local):
    def __init__(self) -> None:
        with torch.inference_mode(False), nullcontext() if is_unrecorded(()) else outside_traces():
            self.key = torch.empty(2, dtype=torch.int64, device="cpu")


_passing = _PassingKey()


def passing_key() -> Tensor:
    """``random_key`` on the CPU without its allocation. This thread's next one overwrites it."""
    return _passing.key.random_(2**62)


def next_key(key_stream: Tensor) -> Tensor:
    """The key that ``key_stream`` holds, after which it moves on by one."""
    if torch.compiler.is_compiling() or transforms_active():
        # torch.func refuses a plain in-place update of a captured tensor, but not an operator's.
        key: Tensor = torch.ops.tensor0.next_key.default(key_stream)
        return key
    return _next_key(key_stream)


def new_key_stream(name: str, seed: Any, device: torch.device) -> Tensor:
    """A stream whose first draw is the key that ``seed`` stands for."""
    key = key_from(name, seed, device)
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return key.clone()
    with torch.inference_mode(False):  # Or it could not advance outside that mode.
        return key.clone()


def branched(key_stream: Tensor, worker: int) -> Tensor:
    """A stream for the worker with this seed, which shares no draw with ``key_stream`` or with another's."""
    offset = [(2 * worker + 1) % 2**63 * _SCRAMBLER % 2**63, 0]
    if torch.compiler.is_compiling():
        return key_stream ^ constant(offset, torch.int64, key_stream.device)
    with torch.inference_mode(False), outside_traces():  # It outlives them.
        return key_stream ^ constant(offset, torch.int64, key_stream.device)


def _advance(key_stream: Tensor) -> Tensor:
    key = key_stream.clone()
    if key_stream.is_cpu and key_stream.ndim == 1 and type(key_stream) is Tensor:
        key_stream.add_(_ONE_POSITION)  # Half the time of the general way, which shows in a tiny call.
        return key
    key_stream.select(-1, 1).add_(1)
    return key


class _CheckpointLog:
    """Gives a checkpointed region, when it is recomputed, the keys that it had the first time.

    ``torch.utils.checkpoint`` rewinds torch's generator and knows nothing of our streams. So a draw that may
    be recomputed takes a ticket from that generator, and the same ticket comes up again in the replay.
    It is used under ``_stream_lock``.
    """

    def __init__(self) -> None:
        # A ticket's key, and whether it has been replayed. No key means that two waiting draws share it.
        self._entries: dict[int, tuple[Tensor | None, bool]] = {}

    @staticmethod
    def _ticket() -> int:
        return int(torch.randint(2**62, (), device="cpu"))

    def next_key(self, key_stream: Tensor) -> Tensor:
        ticket, key = self._ticket(), _advance(key_stream)
        _, is_replayed = self._entries.pop(ticket, (None, True))
        self._entries[ticket] = (key.clone() if is_replayed else None, False)
        if len(self._entries) > _MAX_REMEMBERED_DRAWS:
            del self._entries[next(iter(self._entries))]
        return key

    def replayed_key(self) -> Tensor:
        ticket = self._ticket()
        if ticket not in self._entries:
            raise RuntimeError(
                "A backward pass draws again from a seeded process, and the first draw is not on record. "
                "Pass key= to the call, or use torch.utils.checkpoint with preserve_rng_state=True."
            )
        key, _ = self._entries.pop(ticket)
        self._entries[ticket] = (key, True)
        if key is None:
            raise RuntimeError(
                "A checkpointed region drew from a seeded process, but torch's generator was reset "
                "to the same state before an earlier such draw, so the two cannot be told apart. "
                "Pass key= to the call."
            )
        return key.clone()


_checkpoint_log = _CheckpointLog()
_stream_lock = lasting_lock()


def _next_key(key_stream: Tensor) -> Tensor:
    if key_stream.dtype != torch.int64 or key_stream.shape[-1:] != (2,):
        raise ValueError(
            f"next_key: stream must be int64 of shape (..., 2), got {key_stream.dtype} of shape "
            f"{tuple(key_stream.shape)}."
        )
    with _stream_lock:
        if type(key_stream) is not Tensor:
            return _advance(key_stream)
        if in_recomputation():
            return _checkpoint_log.replayed_key()
        return _checkpoint_log.next_key(key_stream) if in_checkpoint() else _advance(key_stream)


def _vmap_over_streams(info: Any, in_dims: tuple[int], key_stream: Tensor) -> tuple[Tensor, int]:
    return next_key(key_stream.movedim(in_dims[0], 0)), 0


define_in_python("next_key(Tensor(a!) stream) -> Tensor", _next_key)
torch.library.register_fake("tensor0::next_key", lambda key_stream: torch.empty_like(key_stream), lib=LIBRARY)
torch.library.register_vmap("tensor0::next_key", _vmap_over_streams, lib=LIBRARY)
register_never_recomputed(torch.ops.tensor0.next_key.default)
register_random_vmap(
    torch.ops.tensor0.next_key.default,
    lambda count, key_stream: torch.stack([next_key(key_stream) for _ in range(count)]),
)

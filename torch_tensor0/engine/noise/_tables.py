"""Tables that depend on a few parameters alone, such as eigenvalues and weights, and their bounded cache."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torch_tensor0.ops._history import write_count
from torch_tensor0.ops._locks import lasting_lock
from torch_tensor0.ops._modes import is_differentiated, is_readable

Tables = dict[str, Tensor]

_MAX_ENTRIES = 64
_MAX_BYTES = 256 << 20


class _Cache:
    """The least recently used entries go once either bound is passed."""

    def __init__(self) -> None:
        self._lock = lasting_lock()
        self._entries: OrderedDict[Any, tuple[Tables, int]] = OrderedDict()

    def get(self, key: Any, make: Callable[[], Tables]) -> Tables:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key][0]
        with torch.inference_mode(False), torch.no_grad():
            # An operator may have put its result in a buffer that was only lent to this call.
            tables = {name: table.clone() for name, table in make().items()}
        size = sum(table.nbytes for table in tables.values())
        if size > _MAX_BYTES:
            return tables
        with self._lock:
            self._entries[key] = (tables, size)
            while (
                len(self._entries) > _MAX_ENTRIES
                or sum(size for _, size in self._entries.values()) > _MAX_BYTES
            ):
                self._entries.popitem(last=False)
        return tables


_cache = _Cache()
_remembered = WeakIdKeyDictionary()


def _fingerprint(tensor: Tensor, is_owned: bool) -> Any:
    """What stands for the values of ``tensor`` in a key; None if reading them would wait on every call."""
    if tensor.is_cpu:
        return tensor.shape, tuple(tensor.flatten().tolist())
    if not is_owned or tensor.is_inference():
        return None
    count, known = _remembered.get(tensor, (None, None))
    if count != write_count(tensor):
        known = _fingerprint(tensor.cpu(), is_owned)
        _remembered[tensor] = (write_count(tensor), known)
    return known


def tables_of(
    make: Callable[..., Tables],
    settings: tuple[Any, ...],
    values: Mapping[str, Tensor],
    owned: Collection[str],
    like: Tensor,
    is_pure: bool = True,
) -> Tables:
    """``make(*settings, **values)``, computed in float64 and given with the device and dtype of ``like``.

    ``owned`` names the values that were given as numbers, which nothing else holds and changes unseen.
    Unless ``is_pure``, a setting may give other values next time, so nothing is kept.
    """

    def compute() -> Tables:
        exact = {name: value.to(like.device, torch.float64) for name, value in values.items()}
        return {name: table.to(like.dtype) for name, table in make(*settings, **exact).items()}

    if (
        not is_pure
        or not all(is_readable(tensor) for tensor in (like, *values.values()))
        or is_differentiated(values.values())
    ):
        return compute()
    fingerprints = tuple(_fingerprint(value, name in owned) for name, value in values.items())
    if None in fingerprints:
        return compute()
    cuda_stream = torch.cuda.current_stream(like.device).cuda_stream if like.is_cuda else 0
    return _cache.get((make, settings, fingerprints, like.device, like.dtype, cuda_stream), compute)

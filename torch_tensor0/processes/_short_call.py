"""A draw with nothing to prepare. It gives what the general way gives, at a fraction of its fixed cost."""

from operator import is_
from typing import Any

from torch import Tensor

from torch_tensor0.engine.ir._compensation import needs_compensation, text_to_run
from torch_tensor0.engine.operators._keys import passing_key
from torch_tensor0.engine.operators._operator import paths
from torch_tensor0.ops._modes import is_real_tensor, may_differentiate_real
from torch_tensor0.ops._rules import call_bare
from torch_tensor0.processes._model import PRECISIONS, Key, Model


class ShortCall:
    """What was found out about a model's tensors, which holds for as long as it keeps the same ones."""

    def __init__(self, model: Model, only_declares: bool) -> None:
        self._seen = (*model._buffers.values(), *model._parameters.values())
        self.is_possible = only_declares and model._is_plain and not model._shapes
        # One that is held elsewhere, as by torch.nn.utils.parametrize, is computed afresh at each reading.
        holds_all = all(name in model._buffers or name in model._parameters for name in model._names)
        self.may_be_kept = holds_all and all(
            x is None or (is_real_tensor(x) and x.is_leaf) for x in self._seen
        )
        if not self.is_possible:
            return
        text, names, _ = model._program()
        self._text = text_to_run(text, needs_compensation(model.n, model.dtype))
        self._device, self._dtype = model.device, model.dtype
        self._inputs: list[Any] = [getattr(model, name) if name in model._names else None for name in names]
        self.is_possible = all(
            x is not None and x.ndim == 0 and x.dtype in PRECISIONS and x.device == self._device
            for x in self._inputs
        )
        self._path_axes = [-3 if width else -2 for _, width in model._outline(model._variant)[0]]
        self._may_share_key = self.may_be_kept and self._device.type == "cpu" and model.stream is None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the model, perhaps in a later release, finds out for itself.

    def is_for(self, model: Model) -> bool:
        tensors = (*model._buffers.values(), *model._parameters.values())
        return all(map(is_, self._seen, tensors))

    def run(self, model: Model, m: int, key: Key | None, first_path: int, drops_axis: bool) -> list[Tensor]:
        is_bare = self.may_be_kept and not may_differentiate_real(self._inputs)
        drawn = passing_key() if key is None and is_bare and self._may_share_key else model._key(key)
        args = (
            self._text,
            drawn,
            self._inputs,
            m,
            first_path,
            model.n,
            None,
            self._dtype,
            model.batch_budget,
        )
        if not is_bare:
            outputs = paths(*args)
            return [*map(Tensor.squeeze, outputs, self._path_axes)] if drops_axis else outputs
        outputs = call_bare(paths, *args)
        return [*map(Tensor.squeeze_, outputs, self._path_axes)] if drops_axis else outputs

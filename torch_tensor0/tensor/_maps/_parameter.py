"""A map as a parameter of a module."""

from typing import Any

import torch

from torch_tensor0.tensor._maps._block_vector import BlockMap, as_map
from torch_tensor0.tensor._maps._tensor_map import TensorMap
from torch_tensor0.tensor._spaces._hom import HomSpace, require_same_space
from torch_tensor0.tensor._value import FORMAT_VERSION, check_version, parsed


class TensorMapParameter(torch.nn.Module, TensorMap):
    """A ``TensorMap`` that a module owns when it is assigned to an attribute. Its packed array is ``data``.

    As for any module, ``to`` changes it in place. Its ``state_dict`` also holds its space, and refuses
    another.
    """

    def __init__(self, tensor: BlockMap, requires_grad: bool = True) -> None:
        torch.nn.Module.__init__(self)
        full = as_map("TensorMapParameter", tensor).to_tensor_map()
        self._space, self.data = full.space, torch.nn.Parameter(full._data.detach().clone(), requires_grad)

    @property
    def _data(self) -> torch.Tensor:
        return self.data

    def to_tensor_map(self) -> TensorMap:
        return TensorMap._of(self._space, self.data)

    def get_extra_state(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "space": self._space.static_key}

    def set_extra_state(self, state: Any) -> None:
        check_version("TensorMapParameter", state)
        require_same_space("load_state_dict", parsed(HomSpace, state["space"]), self._space)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        if (key := prefix + "_extra_state") in state_dict:
            self.set_extra_state(state_dict[key])  # Torch would call it only after overwriting the values.
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return repr(self._space)

    def __getstate__(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "space": self._space.static_key, "data": self.data}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version("TensorMapParameter", state)
        torch.nn.Module.__init__(self)
        self._space = parsed(HomSpace, state["space"])
        self.data = self._checked(self._space, state["data"])


torch.serialization.add_safe_globals([TensorMapParameter])

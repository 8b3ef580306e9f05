"""A map as a parameter of a module."""

from typing import Any

import torch

from torch_tensor0.tensor._maps._block_vector import as_map
from torch_tensor0.tensor._maps._packed import data_of
from torch_tensor0.tensor._maps._tensor_map import BlockMap, TensorMap
from torch_tensor0.tensor._spaces._hom import HomSpace, require_same_space
from torch_tensor0.tensor._value import FORMAT_VERSION, check_version, parsed


class TensorMapParameter(torch.nn.Module, TensorMap):
    """A :class:`TensorMap` that a module owns when it is assigned to an attribute.

    Its packed array is the ``torch.nn.Parameter`` called ``data``. As for any module, ``to`` changes it in
    place. Its ``state_dict`` also holds its space, and loading refuses another space.

    Args:
        tensor: The map whose values it starts from, which are copied.
        requires_grad: Whether ``data`` requires a gradient.

    Example:
        >>> import torch
        >>> from torch_tensor0 import tensor as t0
        >>> layer = torch.nn.Module()
        >>> layer.weight = t0.TensorMapParameter(t0.identity(t0.Vect(2)))
        >>> layer.weight.tr().backward()
        >>> [(name, value.grad) for name, value in layer.named_parameters()]
        [('weight.data', tensor([1., 0., 0., 1.]))]
    """

    def __init__(self, tensor: BlockMap, requires_grad: bool = True) -> None:
        torch.nn.Module.__init__(self)
        full = as_map("TensorMapParameter", tensor).to_tensor_map()
        self._space = full.space
        self.data = torch.nn.Parameter(data_of(full).detach().clone(), requires_grad)

    @property
    def _data(self) -> torch.Tensor:
        return self.data

    def to_tensor_map(self) -> TensorMap:
        """A :class:`TensorMap` that shares ``data``, and is not a module."""
        return self._new(self._space, self.data)

    def get_extra_state(self) -> dict[str, Any]:
        """The space, and the version of its format, for the ``state_dict``."""
        return {"version": FORMAT_VERSION, "space": self._space.static_key}

    def set_extra_state(self, state: Any) -> None:
        """Checks that a ``state_dict`` was saved for the space of this map."""
        check_version("TensorMapParameter", state)
        require_same_space("load_state_dict", parsed(HomSpace, state["space"]), self._space)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        if (key := prefix + "_extra_state") in state_dict:
            self.set_extra_state(state_dict[key])  # Torch would call it only after overwriting the values.
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        """The space, for the module's ``repr``."""
        return repr(self._space)

    def __getstate__(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "space": self._space.static_key, "data": self.data}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version("TensorMapParameter", state)
        torch.nn.Module.__init__(self)
        self._space = parsed(HomSpace, state["space"])
        self.data = self._checked(self._space, state["data"])


torch.serialization.add_safe_globals([TensorMapParameter])

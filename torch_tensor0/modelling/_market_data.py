"""What curves and surfaces share as modules: how they hold what they were given, and how they are stored."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.modelling._holder import Holder, Part
from torch_tensor0.modelling._parameters import as_parameter, tensors_in


def as_quoted(owner: str, name: str, value: Any) -> Tensor:
    """The argument ``name`` of ``owner`` as a tensor. A plain number keeps all its digits, on the CPU."""
    converted = as_parameter(owner, name, value)
    if isinstance(converted, Tensor):
        return converted
    return torch.full((), converted, dtype=torch.float64, device="cpu")


class MarketData(Holder):
    """A module of quotes, which reads the tensors that it was given at each call."""

    _like: Tensor  # Empty. It has the dtype and the device of results.
    _version = 1  # Of the state_dict and of the pickle.

    def _hold(self, parts: Mapping[str, Any], like: Tensor) -> None:
        Holder.__init__(self)
        self._names = tuple(parts)
        self._numeric = tuple([name for name, part in parts.items() if not tensors_in(part)])
        self.register_buffer("_like", like, persistent=False)
        for name, part in parts.items():
            is_tensor = isinstance(part, Tensor)
            self._register(
                name, part if is_tensor else as_quoted(self._get_name(), name, part).to(like.device)
            )
            self._follow(name, part)

    def __getstate__(self) -> dict[str, Any]:
        module = super().__getstate__()
        module["_parts"] = {name: [tuple(part) for part in parts] for name, parts in self._parts.items()}
        return {"version": self._version, "module": module}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._require_known(state["version"])
        parts = {
            name: tuple(Part(*part) for part in each) for name, each in state["module"]["_parts"].items()
        }
        super().__setstate__(state["module"] | {"_parts": parts})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *rest: Any) -> None:
        self._require_known(local_metadata.get("version", 1))
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)

    def _require_known(self, version: int) -> None:
        if version > self._version:
            raise ValueError(
                f"This {self._get_name()} was stored in format version {version}, but this release reads up "
                f"to {self._version}. Upgrade torch-tensor0."
            )

"""The whole state of some paths at a grid point, from which a draw goes on or branches."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from torch_tensor0.engine.operators._keys import branched, key_from, random_key
from torch_tensor0.ops._arguments import as_int_within
from torch_tensor0.ops._library import native

_STORED_VERSION = 1
# It sets the keys of branches apart from those of a DataLoader's workers, which count up from a seed.
_BRANCHES = 0x2545F4914F6CDD1D


@dataclass(frozen=True, eq=False, repr=False)
class State:
    """All that some paths carry past a grid point, from :meth:`Process.sample_state`, for ``start=``.

    Attributes:
        values: The hidden states, of shape ``(*B, rows, width)``. They have the derivatives of the paths.
            What each entry means is the scheme's own affair: a log price, an untruncated variance, a lag.
        point: The number of the grid point.
        key: The key of the noise from here on.
        model: The model, the grid and the scheme that the values belong to, in words.
        first_path: The index in the draw of the first path.
        copies: How many neighbouring paths share each row of ``values``.
        descendants: How many neighbouring paths stem from each path of the draw that began at point 0.
        branched_at: The point at which these paths last branched, if they did.

    Example:
        >>> import torch
        >>> from torch_tensor0.processes import Gbm
        >>> process = Gbm(0.05, 0.2, 13)
        >>> state = process.sample_state(100, at=6, key=1)
        >>> torch.equal(process.sample_par(100, start=state), process.sample_par(100, key=1)[:, 6:])
        True
    """

    values: Tensor
    point: int
    key: Tensor
    model: str
    first_path: int = 0
    copies: int = 1
    descendants: int = 1
    branched_at: int | None = None

    @property
    def m(self) -> int:
        """The number of paths."""
        return self.values.shape[-2] * self.copies

    def branch(self, count: int, *, key: int | Tensor | None = None) -> "State":
        """The state of ``count`` paths for each of these, which go on with fresh, independent noise.

        Path ``i * count + j`` of the result is branch ``j`` of path ``i``. No values are copied.

        Args:
            count: The number of branches of each path.
            key: An int or a key tensor. It is mixed with the point, so one key serves for all dates, even if
                it is that of the paths so far. By default it comes from torch's generator.

        Example:
            >>> from torch_tensor0.processes import Gbm
            >>> process = Gbm(0.05, 0.2, 13)
            >>> inner = process.sample_state(100, at=6, key=1).branch(50, key=2)
            >>> process.sample_par(inner.m, start=inner, at=[-1]).view(100, 50).mean(1).shape
            torch.Size([100])
        """
        most = native.MAX_PATH_INDEX // max(self.first_path + self.m, 1)
        count = as_int_within("branch: count", count, 1, most)
        device = self.values.device
        given = random_key(device) if key is None else key_from("key", key, device)
        return replace(
            self,
            key=branched(given, _BRANCHES + self.point),
            first_path=self.first_path * count,
            copies=self.copies * count,
            descendants=self.descendants * count,
            branched_at=self.point,
        )

    def __repr__(self) -> str:
        return f"State({self.m} paths at point {self.point} of {self.model})"

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _STORED_VERSION, **{each.name: getattr(self, each.name) for each in fields(self)}}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if stored["version"] > _STORED_VERSION:
            raise ValueError(
                f"This State has format version {stored['version']}, but this release reads up to "
                f"{_STORED_VERSION}. Upgrade torch-tensor0."
            )
        self.__dict__.update({each.name: stored[each.name] for each in fields(self)})


torch.serialization.add_safe_globals([State])

"""The work of the tensor benchmarks, for any library with Tensor0's names.

As a program it serves one library, in a process of its own, and answers a line of JSON with another.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# Each operand: its tensor, its labels, and whether it is conjugated.
NETWORKS: dict[str, list[tuple[str, tuple[int, ...], bool]]] = {
    "MPO": [
        ("FL", (4, 2, 1), False),
        ("A", (1, 3, 6), False),
        ("M", (2, 5, 3, 7), False),
        ("A", (4, 5, 8), True),
        ("FR", (6, 7, 8), False),
    ],
    "PEPO": [
        ("FL", (18, 7, 4, 2, 1), False),
        ("FR", (1, 3, 6, 9, 10), False),
        ("A", (2, 17, 5, 3, 11), False),
        ("O", (4, 16, 8, 5, 6, 12), False),
        ("A", (7, 15, 8, 9, 13), True),
        ("FR", (10, 11, 12, 13, 14), False),
        ("FL", (14, 15, 16, 17, 18), False),
    ],
    "MERA": [
        ("h", (9, 3, 4, 5, 1, 2), False),
        ("u", (1, 2, 7, 12), False),
        ("u", (3, 4, 11, 13), True),
        ("u", (8, 5, 15, 6), False),
        ("w", (6, 7, 19), False),
        ("u", (8, 9, 17, 10), True),
        ("w", (10, 11, 22), True),
        ("w", (12, 14, 20), False),
        ("w", (13, 14, 23), True),
        ("h", (18, 19, 20, 21, 22, 23), False),
        ("w", (16, 15, 18), False),
        ("w", (16, 17, 21), True),
    ],
}
# A small letter is the dual of the capital.
LEGS = {
    "MPO": {"A": "VPv", "M": "WPpw", "FL": "Vwv", "FR": "VWv"},
    "PEPO": {"A": "DDPdd", "O": "WWPpww", "FL": "EDwde", "FR": "EDWde"},
    "MERA": {"u": "VVvv", "w": "VVv", "h": "VVVvvv"},
}
ORDERS = {"MERA": (1, 2, 3, 4, 6, 5, 7, 10, 8, 9, 11, 14, 20, 23, 12, 13, 19, 22, 15, 18, 16, 17, 21)}


class Case(NamedTuple):
    """Degeneracies are for the labels 0, 1, 2, ..., and under U1 for their negatives too."""

    network: str
    family: str
    degeneracies: dict[str, list[int]]
    value: float | None = None

    @property
    def name(self) -> str:
        spaces = "; ".join(
            f"{letter} {','.join(map(str, counts))}"
            if len(counts) <= 5
            else f"{letter} {len(counts)} labels of {counts[0]} or less"
            for letter, counts in self.degeneracies.items()
        )
        return f"{self.network}, {self.family}: {spaces}"


# The networks and sizes are among those that Tensor0 benchmarks. It computed the values.
CASES = [
    Case("MPO", "Trivial", {"V": [160], "W": [4], "P": [3]}, 9.986827281958e-01),
    Case("MPO", "Z2", {"V": [320, 320], "W": [2, 2], "P": [2, 2]}, 3.556327297583e-01),
    Case("MPO", "U1", {"V": [10, 10, 5], "W": [1, 2], "P": [1, 1]}, 1.177557668778e-01),
    Case("MPO", "U1", {"V": [160, 147, 68, 21, 5], "W": [1, 2], "P": [1, 1]}, 1.154161738618e-01),
    Case("MPO", "SU2", {"V": [8, 4, 4, 3], "W": [1, 2], "P": [1, 1]}, 4.259345386785e-02),
    Case("PEPO", "Trivial", {"D": [3], "W": [2], "P": [2], "E": [50]}, 1.005836738328e00),
    Case("PEPO", "Z2", {"D": [2, 2], "W": [1, 1], "P": [1, 1], "E": [25, 25]}, 1.781357401108e-01),
    Case("PEPO", "U1", {"D": [2, 1], "W": [2], "P": [2], "E": [24, 23, 11, 4]}, 6.607907841682e-02),
    Case("PEPO", "SU2", {"D": [2, 1], "W": [2], "P": [2], "E": [20, 20, 12, 1]}, 1.504051908053e-02),
    Case("MERA", "Trivial", {"V": [8]}, 1.006364499866e00),
    Case("MERA", "Z2", {"V": [4, 4]}, 3.114348635691e-02),
    Case("MERA", "U1", {"V": [2, 2, 1]}, 3.033763989508e-04),
    Case("MERA", "SU2", {"V": [2, 1]}, 2.084018318086e-02),
]
SMALL = {"U1": [9, 6], "SU2": [10, 8, 5]}


def space_of(t0: Any, family: str, counts: list[int]) -> Any:
    if family == "Trivial":
        return t0.Vect(counts[0])
    signs = (1, -1) if family == "U1" else (1,)
    return t0.space(
        getattr(t0, f"{family}Irrep"), {sign * label: n for label, n in enumerate(counts) for sign in signs}
    )


def values_of(size: int) -> np.ndarray:
    return (1 + np.cos(np.arange(size)) / 2) / size**0.5


def spaces_of(t0: Any, case: Case) -> list[Any]:
    legs = {letter: space_of(t0, case.family, counts) for letter, counts in case.degeneracies.items()}
    legs |= {letter.lower(): space.dual() for letter, space in legs.items()}
    return [
        t0.hom([legs[letter] for letter in LEGS[case.network][name]], [])
        for name, _, _ in NETWORKS[case.network]
    ]


def contraction(t0: Any, case: Case) -> Callable[[list[Any]], Any]:
    _, labels, flags = zip(*NETWORKS[case.network], strict=True)
    return lambda tensors: t0.ncon(tensors, labels, conjugate=flags, order=ORDERS.get(case.network)).scalar()


class Server:
    def __init__(self, library: str) -> None:
        if library != "ours":
            import jax

            tensor0 = importlib.import_module(
                "tensor0" if library == "tensor0" else "torch_tensor0.jax.tensor"
            )
            jax.config.update("jax_enable_x64", True)
            self.t0, self.array, self.jit, self.wait = (
                tensor0,
                jax.numpy.asarray,
                jax.jit,
                jax.block_until_ready,
            )
        else:
            import torch

            from torch_tensor0 import tensor

            self.t0, self.array, self.jit, self.wait = tensor, torch.tensor, lambda f: f, lambda x: x
        self.wait(self.jit(lambda x: x @ x)(self.array(np.eye(2))))
        self.work: Callable[[], Any] = lambda: None

    def _filled(self, space: Any) -> Any:
        return self.t0.TensorMap(space, self.array(values_of(self.t0.storage_dim(space))))

    def network(self, number: int) -> float:
        """Chooses the work that ``time`` does, as do the next two. It is not run."""
        getattr(self.t0, "clear_caches", lambda: None)()
        tensors = [self._filled(space) for space in spaces_of(self.t0, CASES[number])]
        function = self.jit(contraction(self.t0, CASES[number]))
        self.work = lambda: function(tensors)
        return 0

    def small(self, family: str, operation: str) -> int:
        leg, site = space_of(self.t0, family, SMALL[family]), space_of(self.t0, family, [1, 1])
        a = self._filled(self.t0.hom([leg, site], [leg, site]))
        self.work = {
            "permute": lambda: a.permute(((1, 2), (0, 3))).storage.data,
            "@": lambda: (a @ a).storage.data,
            "norm": a.norm,
        }[operation]
        return a.dim

    def time(self, calls: int) -> tuple[float, float]:
        """The seconds of one call, and the first entry of its result."""
        start = time.perf_counter()
        for _ in range(calls):
            result = self.work()
        self.wait(result)
        return (time.perf_counter() - start) / calls, float(np.asarray(result).flat[0])


if __name__ == "__main__":
    server = Server(sys.argv[1])
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(server, method)(*arguments)), flush=True)

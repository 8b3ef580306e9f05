"""Chooses the GPU architectures to compile for, from ``TORCH_CUDA_ARCH_LIST`` or the local cards."""

import re
from collections.abc import Sequence
from typing import NamedTuple

Capability = tuple[int, int]

# What torch's own wheels are built for: from the T4 to Blackwell, and PTX for cards yet to come.
DEFAULT = "7.5 8.0 8.6 9.0 10.0 12.0+PTX"
# The names that torch.utils.cpp_extension accepts, as far back as CUDA 12.8 goes.
NAMED = {
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
}


class Target(NamedTuple):
    capability: Capability
    variant: str = ""  # The "a" of 9.0a, or the "f" of 10.0f.
    with_ptx: bool = False

    def __str__(self) -> str:
        return f"{self.capability[0]}.{self.capability[1]}{self.variant}{'+PTX' * self.with_ptx}"


def choose_targets(setting: str, cards: Sequence[Capability], known: Sequence[Capability]) -> list[Target]:
    """The targets for ``setting``, on a machine with ``cards`` and an nvcc that compiles for ``known``."""
    entries = setting.replace(";", " ").split() or (["native"] if cards else DEFAULT.split())
    targets: set[Target] = set()
    for entry in entries:
        if entry == "native":
            if not cards:
                raise SystemExit("TORCH_CUDA_ARCH_LIST holds 'native', but no GPU is visible. Unset it.")
            local = [Target(card, with_ptx=card == max(cards)) for card in cards]
            targets.update(_nearest(target, known, "A GPU of this machine") for target in local)
        elif (name := entry.removesuffix("+PTX")) in NAMED:
            members = [_parse(member) for member in NAMED[name].split()]
            if name != entry:
                members[-1] = members[-1]._replace(with_ptx=True)
            targets.update(_nearest(target, known, name) for target in members)
        else:
            target = _parse(entry)
            if target.capability not in known:
                raise SystemExit(
                    f"The architecture {entry} is unknown to this nvcc. Choose TORCH_CUDA_ARCH_LIST from "
                    f"{' '.join(str(Target(capability)) for capability in known)}, or use another toolkit."
                )
            targets.add(target)
    repeated = {target._replace(with_ptx=False) for target in targets if target.with_ptx}
    return sorted(targets - repeated)


def architecture_flags(targets: Sequence[Target]) -> list[str]:
    flags = []
    for (major, minor), variant, with_ptx in targets:
        number = f"{major}{minor}{variant}"
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if with_ptx:
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return flags


def _parse(entry: str) -> Target:
    match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)
    if match is None:
        raise SystemExit(
            f"TORCH_CUDA_ARCH_LIST holds {entry!r}. Write entries such as 8.0 or 9.0+PTX, 'native' for the "
            f"local cards, or one of {', '.join(NAMED)}."
        )
    return Target((int(match[1]), int(match[2])), match[3], bool(match[4]))


def _nearest(target: Target, known: Sequence[Capability], subject: str) -> Target:
    """The newest target that nvcc knows and that a card of the kind ``target`` can run."""
    older = [capability for capability in known if capability <= target.capability]
    if not older:
        raise SystemExit(
            f"{subject} has compute capability {Target(target.capability)}, but this nvcc starts at "
            f"{Target(min(known))}. Set CUDA_HOME to an older toolkit (12.8 or later), name other cards in "
            "TORCH_CUDA_ARCH_LIST, or set TENSOR0_CUDA=0."
        )
    nearest = max(older)
    # Machine code runs only within its major release. Beyond that the driver compiles the PTX.
    return Target(nearest, with_ptx=target.with_ptx or nearest[0] != target.capability[0])

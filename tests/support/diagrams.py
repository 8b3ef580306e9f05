"""Random planar diagrams, each with its value by composition and tensor products."""

from typing import NamedTuple

import torch

from support.tensors import normal
from torch_tensor0 import tensor as t0


class Diagram(NamedTuple):
    """The arguments of ``ncon``, and what it should give."""

    tensors: list
    labels: list
    flags: list
    output: tuple
    value: t0.TensorMap

    def contracted(self, tensors=None, **options):
        return t0.ncon(
            tensors or self.tensors, self.labels, conjugate=self.flags, output=self.output, **options
        )

    def joined(self):
        return sorted({label for row in self.labels for label in row if label > 0})


def rotated(generator, tensor, labels):
    """The same tensor of a diagram, with other legs in its codomain."""
    cycle = [*tensor.codomainind, *tensor.domainind[::-1]]
    start, numout = generator.randint(0, len(cycle)), generator.randint(0, len(cycle))
    cycle = cycle[start:] + cycle[:start]
    sides = cycle[:numout], cycle[numout:][::-1]
    return tensor.transpose(sides), [labels[leg] for leg in sides[0] + sides[1]]


def _layers(generator, leg, dtype, device, count, width):
    """Maps and caps, each on a few neighbouring wires, as labelled tensors, open wires and their product."""

    def side(wires):
        return t0.hom([spaces[wire] for wire in wires], [], sector_type=leg.sector_spec).codomain

    def eye(wires):
        return t0.identity(side(wires), dtype=dtype, device=device)

    spaces, wires, tensors, labels, value = [], [], [], [], None
    while len(tensors) < count:
        caps = [i for i in range(len(wires) - 1) if spaces[wires[i]] == spaces[wires[i + 1]].dual()]
        if caps and generator.random() < 0.5:
            start, taken, made = generator.choice(caps), 2, []
            first, second = wires[start : start + 2]
            layer = eye([second]).transpose(((), (0, 1)))
            labels = [[first if wire == second else wire for wire in row] for row in labels]
        else:
            taken = generator.randint(0, min(2, len(wires)))
            start, room = generator.randint(0, len(wires) - taken), width - len(wires) + taken
            made = list(range(len(spaces), len(spaces) + generator.randint(0, room)))
            spaces += [generator.choice([leg, leg.dual()]) for _ in made]
            layer = normal(t0.hom(side(made), side(wires[start : start + taken])), dtype, device)
            tensors.append(layer)
            labels.append(made + wires[start : start + taken])
        before, after = wires[:start], wires[start + taken :]
        wide = t0.tensor_product(t0.tensor_product(eye(before), layer), eye(after))
        wires, value = before + made + after, wide if value is None else wide @ value
    return tensors, labels, wires, value


def random_diagram(generator, leg, dtype=torch.complex128, device="cpu", count=4, width=3):
    """A diagram whose wires are ``leg`` or its dual. Its tensors are rotated, shuffled and some adjoint."""
    layers, rows, wires, value = _layers(generator, leg, dtype, device, count, width)
    entries = []
    for layer, row in zip(layers, rows, strict=True):
        tensor, labels = rotated(generator, layer, [-1 - w if w in wires else 1 + w for w in row])
        if is_adjoint := generator.random() < 0.4:
            tensor, labels = tensor.adjoint(), labels[tensor.numout :] + labels[: tensor.numout]
        entries.append((tensor, labels, is_adjoint))
    generator.shuffle(entries)
    value, opens = rotated(generator, value, [-1 - wire for wire in wires])
    return Diagram(
        *map(list, zip(*entries, strict=True)), (opens[: value.numout], opens[value.numout :]), value
    )

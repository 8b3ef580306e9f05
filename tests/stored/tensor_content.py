"""The fixtures of symmetric tensors and views. ``python -m stored.tensor_content FOLDER`` adds them."""

import sys
from pathlib import Path

import torch

from torch_tensor0 import stride
from torch_tensor0 import tensor as t0

LEG = t0.space(t0.U1SU2Irrep, {(0, 0): 2, (1, 1): 2})


def filled(space):
    return t0.TensorMap(space, torch.arange(t0.storage_dim(space), dtype=torch.float64).square().cos())


def a_view():
    return stride.StridedView(torch.arange(6.0), (3, 2), (-1, 3), 2)


def a_rule():
    return t0.truncrank(4) & t0.trunctol(rtol=1e-3) & t0.truncerror(atol=1e-9) & t0.notrunc() | t0.truncspace(
        t0.space(t0.U1SU2Irrep, {(0, 0): 1})
    )


def public_values():
    """Every public name, since a module may hold any of them."""
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (stride, t0)
        for name in module.__all__
    }


def network():
    """Of torch's own classes, so that its file names nothing in the tests."""
    weight = filled(t0.hom([LEG], [LEG]))
    module = torch.nn.Sequential(t0.TensorMapParameter(weight))
    module.values, module.blocks, module.storage = t0.svd_vals(weight), weight.diag(), weight.storage
    module.trees, module.make_leg = weight.fusiontrees, t0.Vect[t0.U1Irrep]
    module.rule, module.view, module.records = a_rule(), a_view(), [stride.Record((2,), (1,), 0, (1,), 0)]
    return module


class OfContainers(torch.nn.Module):
    """Each pytree of ours is among its inputs and its results."""

    def __init__(self):
        super().__init__()
        self.weight = t0.TensorMapParameter(filled(t0.hom([LEG], [LEG])), requires_grad=False)

    def forward(self, full, diagonal, vector, view):
        return full @ self.weight, diagonal @ vector.to_diagonal(), diagonal.diag(), view.scale(2.0)


def containers():
    values = torch.arange(4, dtype=torch.float64)
    full = filled(t0.hom([LEG, LEG.dual()], [LEG]))
    return full, t0.DiagonalTensorMap(LEG, values + 1), t0.SectorVector(LEG, values - 1), a_view()


def write(folder):
    objects = {"names": public_values(), "network": network(), "method": t0.TensorMap.norm}
    torch.save(objects, folder / "tensor_objects.pt")
    torch.save([a_view(), a_rule()], folder / "view_and_rule.pt")
    program = torch.export.export(OfContainers(), containers())
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It names the folders of the machine that wrote it.
    torch.export.save(program, folder / "containers.pt2")


if __name__ == "__main__":
    write(Path(sys.argv[1]))

"""What the fixtures of the first release hold. ``python -m stored.content FOLDER`` wrote them.

A folder that has been released never changes: it stands for the files and programs that users have.
"""

import copy
import inspect
import json
import sys
from pathlib import Path

import torch
from support.checks import as_real, parts
from torch.utils._pytree import tree_leaves

import torch_tensor0.jax.tensor
from catalogue.table import EXAMPLES
from torch_tensor0 import finance, processes, stride
from torch_tensor0 import tensor as t0

LEG = t0.space(t0.FermionParityU1SU2Irrep, {(0, 0, 0): 2, (1, 1, 1): 1, (1, -1, 1): 1})
SPACE = t0.hom([LEG, LEG.dual()], [LEG])
LAYOUT = stride.Layout([stride.Record((2, 3), (3, 1), 0, (1, 2), 0)], 6, 6)


def portfolio(scale):
    jumps = processes.DoubleExponential(0.4, 10.0 * scale, 5.0)
    options = {"n": 5, "dtype": "f64", "seed": int(scale)}
    return torch.nn.ModuleDict(
        {
            "heston": processes.Heston(2.0, 0.04, 0.3 * scale, -0.7, 0.05, **options),
            "kou": processes.Kou(0.05, 0.16, 4.0, None, jumps, **options),
            "curve": processes.HullWhite([0.01 * scale * k for k in range(5)], 0.5, 0.01, **options),
            "rough": processes.Fbm(torch.nn.Parameter(torch.tensor(0.3 * scale)), **options),
        }
    )


def next_draws(models):
    return [part.detach() for model in models.values() for part in tree_leaves(model.sample_par(3))]


def saved_values():
    """Each with what it means, in plain tensors."""
    models, a = portfolio(1.0), t0.random_normal(0, SPACE, dtype="complex128")
    next_draws(models)
    state = copy.deepcopy(models.state_dict())
    maps = {"map": a, "diagonal": t0.svd_compact(a)[1], "parameter": t0.TensorMapParameter(a)}
    high = processes.Gbm(0.0, 0.2, 3, statistics={"high": processes.RunningMax()})
    results = [models["heston"].sample(key=1), high.sample(key=1), high.expectation(lambda q: q.high, 9)]
    return {
        "state_dict": (state, next_draws(models)),
        **{name: (value, t0.to_dense(value).detach()) for name, value in maps.items()},
        "parameter's state_dict": (maps["parameter"].state_dict(), t0.to_dense(a)),
        "sector vector": (t0.svd_vals(a), maps["diagonal"].storage.data),
        "values": [LEG.sector_spec, LEG, SPACE, LAYOUT],
        "results": [(result, result._asdict()) for result in results],
    }


class EveryOperator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.models = portfolio(1.0)
        self.models["convolved"] = processes.RoughBergomi(0.1, 1.0, 0.0, -0.7, 5, dtype="f64", seed=4)

    def forward(self, x, packed):
        a = t0.TensorMap(SPACE, packed).permute(((2, 0), (1,)))
        return [
            *(part for model in self.models.values() for part in parts(model.sample_par(3))),
            stride.update_(stride.copy(x, LAYOUT), stride.update(x, x, LAYOUT, 2, 3), LAYOUT, 1, x[0]),
            stride.dot(stride.accumulate(x, LAYOUT), stride.reduce(x, LAYOUT, [2]), LAYOUT),
            t0.svd_vals(a.adjoint() @ a).storage.data,
        ]


def write_program(folder):
    inputs = tuple(torch.arange(size, dtype=torch.float64).cos() for size in (6, t0.storage_dim(SPACE)))
    program = torch.export.export(EveryOperator(), inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It names the folders of the machine that wrote it.
    torch.export.save(program, folder / "program.pt2")
    module = EveryOperator()
    with torch.no_grad():
        torch.save({"inputs": inputs, "calls": [module(*inputs), module(*inputs)]}, folder / "program.pt")


def seeded_sums(example, device="cpu"):
    """Of the first paths of a seed, a weighted sum of each result, in which every value counts."""
    room = {"max_events": 99} if "t_max" in example.values else {}
    process = example.build(9, **room, seed=2026, dtype="f64", device=device)
    flat = [as_real(part).flatten().double().nan_to_num(torch.nan, 0).cpu() for part in parts(process(4))]
    return [float(f"{values @ torch.arange(len(values)).double().cos():.12g}") for values in flat]


def parameters_of(function):
    """Those that can be passed by position, in order, and then the others."""
    try:
        every = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return [[], []]
    named = [each for each in every if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    marked = [(each.name + "=" * (each.default is not each.empty), each.kind) for each in named]
    return [
        [name for name, kind in marked if (kind == inspect.Parameter.KEYWORD_ONLY) == by_name]
        for by_name in (False, True)
    ]


def public_names():
    found = {}
    in_jax = (torch_tensor0.jax, torch_tensor0.jax.stride, torch_tensor0.jax.tensor)
    for module in (torch_tensor0, processes, finance, stride, t0, *in_jax):
        for name in module.__all__:
            value, prefix = getattr(module, name), f"{module.__name__}.{name}".removeprefix("torch_tensor0.")
            found[prefix] = parameters_of(value)
            for base in getattr(value, "__mro__", ()):
                is_listed = base is not value and base.__name__ in module.__all__
                if is_listed or not base.__module__.startswith("torch_tensor0"):
                    break
                members = [member for member in vars(base) if not member.startswith("_")]
                found |= {f"{prefix}.{member}": parameters_of(getattr(value, member)) for member in members}
    return found


def schemas():
    names = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("tensor0::"))
    return {name: getattr(torch.ops.tensor0, name.partition("::")[2]).default._schema for name in names}


def write_table(file, rows):
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(row)}" for name, row in rows.items())
    file.write_text(f"{{\n{lines}\n}}\n")


def write(folder):
    folder.mkdir()
    torch.save(saved_values(), folder / "values.pt")
    write_program(folder)
    in_kernels = [example for example in EXAMPLES if example.build().device_ready()]
    write_table(folder / "seeded.json", {str(example): seeded_sums(example) for example in in_kernels})
    write_table(folder / "states.json", {str(each): list(each.build().state_dict()) for each in EXAMPLES})
    write_table(folder / "names.json", public_names())
    write_table(folder / "schemas.json", {name: str(schema) for name, schema in schemas().items()})


if __name__ == "__main__":
    write(Path(sys.argv[1]))

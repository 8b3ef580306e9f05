"""Writes the fixtures of release 0.2.0: ``python -m stored.second_content FOLDER``.

They hold what is new since the first release. A folder that has been released never changes.
"""

import copy
import gzip
import io
import json
import sys
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from catalogue.table import EXAMPLES
from stored import content, process_content, second_processes, second_programs, second_tensors

FIRST = Path(__file__).with_name("v1")
# How an expression is held is no part of its interface.
INTERNAL_NAMES = {f"Expr.{name}" for name in ("op", "operands", "fields", "size", "varies")}


def save(value, file):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    file.write_bytes(gzip.compress(buffer.getvalue(), mtime=0))


def plain_values():
    """All that opens under ``weights_only``."""
    models = second_processes.portfolio(1.0)
    content.next_draws(models)
    market = {"curve": second_processes.a_curve(), "surface": second_processes.a_surface()}
    results = [*second_processes.results(), second_tensors.solver_info()]
    return {
        "state_dict": (copy.deepcopy(models.state_dict()), content.next_draws(models)),
        **{name: (module, module.state_dict()) for name, module in market.items()},
        "states": second_processes.states(),
        "results": [
            (result, type(result).__name__, result._fields, tree_leaves(result)) for result in results
        ],
        "maps": second_tensors.maps(),
        "calls": second_programs.operator_calls(),
        "exported": [x.detach() for x in second_programs.NewOperators()(*second_programs.exported_inputs())],
    }


def write_program(file):
    program = torch.export.export(second_programs.NewOperators(), second_programs.exported_inputs())
    program.graph.eliminate_dead_code()
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It names the folders of the machine that wrote it.
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    file.write_bytes(gzip.compress(buffer.getvalue(), mtime=0))


def write_names(folder):
    earlier = json.loads((FIRST / "names.json").read_text())
    names = content.public_names().items()
    changed = {name: row for name, row in names if earlier.get(name) != row and name not in INTERNAL_NAMES}
    content.write_table(folder / "names.json", changed)
    content.write_table(
        folder / "schemas.json", {name: str(each) for name, each in content.schemas().items()}
    )


def write(folder):
    folder.mkdir()
    earlier = json.loads((FIRST / "states.json").read_text())
    examples = [example for example in EXAMPLES if str(example) not in earlier]
    save(plain_values(), folder / "values.pt.gz")
    objects = {
        "processes": second_processes.whole_processes(examples),
        "rules": second_tensors.rules(),
        "trees": second_tensors.trees(),
    }
    save(objects, folder / "objects.pt.gz")
    save(process_content.arguments(), folder / "arguments.pt.gz")
    write_program(folder / "program.pt2.gz")
    in_kernels = [example for example in examples if example.build().device_ready()]
    content.write_table(folder / "seeded.json", {str(each): content.seeded_sums(each) for each in in_kernels})
    content.write_table(
        folder / "states.json", {str(each): list(each.build().state_dict()) for each in examples}
    )
    write_names(folder)


if __name__ == "__main__":
    write(Path(sys.argv[1]))

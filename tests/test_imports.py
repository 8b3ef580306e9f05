"""Imports and includes point one way, as docs/architecture.md draws them."""

import ast
import re
from graphlib import TopologicalSorter

from support.checks import ROOT

PACKAGE = ROOT / "torch_tensor0"
MAY_IMPORT = {
    "ops": set(),
    "engine": {"ops"},
    "modelling": {"engine", "ops"},
    "sampling": {"modelling", "engine", "ops"},
    "processes": {"sampling", "modelling", "engine", "ops"},
    "stride": {"ops"},
    "tensor": {"stride", "ops"},
    "jax": {"processes", "sampling", "modelling", "engine", "tensor", "stride", "ops"},
}
MAY_INCLUDE = {"core": set(), "cpu": {"core"}, "cuda": {"core"}, "bindings": {"core", "cpu", "cuda"}}
MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
}


def imported(node):
    """At run time, so not for annotations alone."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0
        names = [f"{node.module}.{alias.name}" for alias in node.names]
        yield from (name if name in MODULES else node.module for name in names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported(child)


IMPORTS = {module: set(imported(ast.parse(file.read_text()))) for module, file in MODULES.items()}


def layer_of(module):
    return [*module.split("."), None][1]


def test_a_package_imports_only_those_below_it():
    assert {folder.parent.name for folder in PACKAGE.glob("*/__init__.py")} == set(MAY_IMPORT)
    for module, names in IMPORTS.items():
        if (layer := layer_of(module)) in MAY_IMPORT:
            assert {layer_of(name) for name in names & set(MODULES)} <= {layer, *MAY_IMPORT[layer]}, module


def test_no_modules_import_each_other():
    TopologicalSorter({module: names & set(MODULES) for module, names in IMPORTS.items()}).prepare()


def test_only_the_jax_package_imports_jax():
    users = {
        layer_of(module) for module, names in IMPORTS.items() if "jax" in {n.split(".")[0] for n in names}
    }
    assert users == {"jax"}


def test_native_code_includes_only_what_is_below_it():
    for layer, below in MAY_INCLUDE.items():
        text = "".join(file.read_text() for file in (ROOT / "csrc" / layer).rglob("*.*"))
        assert set(re.findall(r'#include "(\w+)/', text)) == {layer, *below}
        assert bool(re.search(r"#include <(torch|pybind11)/", text)) == (layer == "bindings")

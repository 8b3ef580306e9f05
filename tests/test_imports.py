"""Imports and includes point one way, as docs/architecture.md draws them, and private names stay private."""

import ast
import re
from graphlib import CycleError, TopologicalSorter

import pytest
from support.checks import ROOT

from torch_tensor0 import processes

PACKAGE = ROOT / "torch_tensor0"
NATIVE_MODULE = "torch_tensor0._native"
MAY_IMPORT = {
    "ops": set(),
    "engine": {"ops"},
    "modelling": {"engine", "ops"},
    "sampling": {"modelling", "engine", "ops"},
    "processes": {"sampling", "modelling", "engine", "ops"},
    "batched": {"processes", "sampling", "modelling", "engine", "ops"},
    "finance": {"processes", "sampling", "modelling", "engine", "ops"},
    "stride": {"ops"},
    "tensor": {"stride", "ops"},
    "jax": {"processes", "sampling", "modelling", "engine", "tensor", "stride", "ops"},
}
# The sub-folders of a package, lowest first. "" stands for the files of the package itself.
SUB_FOLDERS = {
    "engine": ["ir", "autodiff", "tracing", "jumps", "payoffs", "operators", "noise"],
    "tensor": ["_symmetry", "_spaces", "_planning", "_backends", "_maps", "_operations", "_krylov"],
    "modelling": ["", "dynamics", "sources", "joint"],
    "sampling": ["windows", ""],
    "jax": ["_functions", ""],
}
# Sub-folders that count among the files of their package.
PUBLIC_FOLDERS = {"jax": ["tensor"]}
MAY_INCLUDE = {"core": set(), "cpu": {"core"}, "cuda": {"core"}, "bindings": {"core", "cpu", "cuda"}}
# The only package that may use the private names of each library.
KEEPERS = {"torch": "ops", "jax": "jax"}
NAMED_TUPLE_API = {"_replace", "_fields", "_asdict", "_make"}
HOOKS = {"_domain", "_declare", "_sources", "_result", "_prepare"}


def parsed(sources):
    return {module: ast.parse(text) for module, text in sources.items()}


MODULES = parsed(
    {
        ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file.read_text()
        for file in PACKAGE.rglob("*.py")
    }
)


def imported_names(tree):
    """The dotted names that a module imports anywhere: in functions and under TYPE_CHECKING too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name != NATIVE_MODULE)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def import_graph(modules):
    def module_of(name):
        return name if name in modules else name.rpartition(".")[0]

    return {
        module: {module_of(name) for name in imported_names(tree)} & set(modules)
        for module, tree in modules.items()
    }


def layer_of(module):
    return [*module.split("."), None][1]


def sub_folder_of(module):
    name = [*module.split("."), ""][2]
    return name if name in SUB_FOLDERS[layer_of(module)] else ""


def may_import(module, other):
    layer = layer_of(module)
    if layer not in MAY_IMPORT:
        return True
    if layer_of(other) != layer:
        return layer_of(other) in MAY_IMPORT[layer]
    order = SUB_FOLDERS.get(layer, [])
    if not order or sub_folder_of(module) not in order or sub_folder_of(other) not in order:
        return True
    return order.index(sub_folder_of(other)) <= order.index(sub_folder_of(module))


def upward_imports(modules):
    graph = import_graph(modules)
    return [(module, other) for module in graph for other in graph[module] if not may_import(module, other)]


def import_circle(modules):
    try:
        TopologicalSorter(import_graph(modules)).prepare()
    except CycleError as error:
        return error.args[1]
    return []


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_names(tree):
    """The names of a module's functions, classes and variables, and the attributes that it sets on self."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                yield name


def private_accesses(tree):
    """The text of ``x`` and the name, for each ``x._name`` and ``getattr(x, "_name")``."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr" | "delattr"),
                [owner, ast.Constant(str(name)), *_],
            ) if is_private(name):
                yield ast.unparse(owner), name


def foreign_private_attributes(modules):
    """Each use of a private attribute that another module defines.

    The owner of an attribute cannot be told from the text. So a keeper of a library may use any private name
    that no module in its reach defines.
    """
    defined = {module: set(defined_names(tree)) for module, tree in modules.items()}
    found = []
    for module, tree in modules.items():
        ours = set().union(*[names for other, names in defined.items() if may_import(module, other)])
        for owner, name in private_accesses(tree):
            if owner in ("self", "cls", "super()") or owner.startswith("torch.ops."):
                continue
            if name in defined[module] or name in NAMED_TUPLE_API:
                continue
            keeper = KEEPERS.get(owner.split(".")[0])
            if keeper is not None:
                allowed = layer_of(module) == keeper
            else:
                allowed = layer_of(module) in KEEPERS.values() and name not in ours
            if not allowed:
                found.append(f"{module}: {owner}.{name}")
    return found


def private_imports(modules):
    """Each import of a private name that is neither one of our modules nor made by the library's keeper."""
    found = []
    for module, tree in modules.items():
        for name in imported_names(tree):
            parts = name.split(".")
            if parts[0] == "torch_tensor0":
                allowed = name in modules or not is_private(parts[-1])
            else:
                allowed = not any(map(is_private, parts)) or KEEPERS.get(parts[0]) == layer_of(module)
            if not allowed:
                found.append(f"{module}: {name}")
    return found


def private_names_of(kind):
    return {name for name in vars(kind) if is_private(name)} - {"_abc_impl"}


def reaches_into_process(modules, classes):
    """Each private attribute but a hook that one of the ``classes``, given by name, uses on itself."""
    return [
        f"{node.name}: {name}"
        for tree in modules.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef) and node.name in classes
        for owner, name in private_accesses(node)
        if owner in ("self", "cls", "super()") and name not in HOOKS
    ]


def subclasses(kind):
    for subclass in kind.__subclasses__():
        if subclass.__module__ in MODULES:
            yield subclass
            yield from subclasses(subclass)


def test_the_tables_name_every_folder():
    def folders(parent):
        return {file.parent.name for file in parent.glob("*/__init__.py")}

    assert folders(PACKAGE) == set(MAY_IMPORT)
    for layer in MAY_IMPORT:
        assert folders(PACKAGE / layer) == {*SUB_FOLDERS.get(layer, []), *PUBLIC_FOLDERS.get(layer, [])} - {
            ""
        }


def test_a_folder_imports_only_those_below_it():
    assert upward_imports(MODULES) == []


@pytest.mark.parametrize(
    ("lower", "higher"),
    [
        ("engine.ir._a", "modelling._b"),
        ("engine.ir._a", "engine.noise._b"),
        ("tensor._spaces._a", "tensor._maps._b"),
        ("modelling._a", "modelling.dynamics._b"),
        ("modelling.dynamics._a", "modelling.sources._b"),
    ],
)
def test_an_upward_import_is_found(lower, higher):
    lower, higher = f"torch_tensor0.{lower}", f"torch_tensor0.{higher}"
    modules = parsed({lower: f"from {higher} import b", higher: f"import {lower}"})
    assert upward_imports(modules) == [(lower, higher)]


def test_no_imports_form_a_circle():
    assert import_circle(MODULES) == []


@pytest.mark.parametrize("text", ["import b", "if TYPE_CHECKING: from b import B", "def f(): import b"])
def test_a_circle_is_found(text):
    assert set(import_circle(parsed({"a": text, "b": "import a"}))) == {"a", "b"}


def test_no_module_uses_the_private_names_of_another():
    assert foreign_private_attributes(MODULES) + private_imports(MODULES) == []


@pytest.mark.parametrize(
    ("layer", "text", "is_allowed"),
    [
        ("sampling", "x._secret", False),
        ("sampling", "x._secret = 1", False),
        ("sampling", "getattr(x, '_secret', None)", False),
        ("sampling", "module._buffers", False),
        ("sampling", "torch._C", False),
        ("sampling", "import torch._dynamo", False),
        ("sampling", "from torch_tensor0.ops._a import _secret", False),
        ("ops", "x._secret", False),
        ("jax", "x._secret", False),
        ("jax", "torch._C", False),
        ("ops", "from jax._src import core", False),
        ("ops", "import torch._dynamo; torch._C; module._buffers", True),
        ("jax", "from jax._src import core", True),
        ("sampling", "from torch_tensor0.ops import _a", True),
        ("sampling", "self._secret; x._replace(); x.__dict__; torch.ops.tensor0._run", True),
        ("sampling", "class A:\n def _mine(self, other): other._mine", True),
    ],
)
def test_a_use_of_a_private_name_is_found(layer, text, is_allowed):
    modules = parsed({"torch_tensor0.ops._a": "_secret = 1", f"torch_tensor0.{layer}._b": text})
    assert (foreign_private_attributes(modules) + private_imports(modules) == []) == is_allowed


def test_a_model_has_no_private_name_but_the_hooks():
    models = set(subclasses(processes.Process))
    assert processes.Heston in models
    assert set().union(*map(private_names_of, models)) == HOOKS
    assert reaches_into_process(MODULES, {model.__name__ for model in models}) == []


def test_a_model_that_reaches_into_process_is_found():
    modules = parsed({"a": "class Model:\n def _declare(self): self._secret, super()._declare()"})
    assert reaches_into_process(modules, {"Model"}) == ["Model: _secret"]


def test_the_guide_to_extending_names_every_hook():
    guide = (ROOT / "docs" / "extending.md").read_text()
    assert {hook for hook in HOOKS if not re.search(rf"\b{hook}\b", guide)} == set()


def test_only_the_jax_package_imports_jax():
    users = {
        layer_of(module)
        for module, tree in MODULES.items()
        if "jax" in {name.split(".")[0] for name in imported_names(tree)}
    }
    assert users == {"jax"}


def test_native_code_includes_only_what_is_below_it():
    for layer, below in MAY_INCLUDE.items():
        text = "".join(file.read_text() for file in (ROOT / "csrc" / layer).rglob("*.*"))
        assert set(re.findall(r'#include "(\w+)/', text)) == {layer, *below}
        assert bool(re.search(r"#include <(torch|pybind11)/", text)) == (layer == "bindings")

"""What a user meets before the manual: docstrings, signatures, and the errors of a constructor."""

import ast
import doctest
import importlib
import importlib.util
import inspect
import pydoc
import re
from functools import cached_property
from inspect import Parameter

import pytest
from support.checks import ROOT

from catalogue.table import example_of
from torch_tensor0 import processes
from torch_tensor0.modelling._documentation import ONE_TENSOR
from torch_tensor0.processes import CompoundPoisson, Gbm, Heston, HullWhite, MultiGbm, Sde

PUBLIC_MODULES = ["", ".finance", ".processes", ".stride", ".tensor"]
if importlib.util.find_spec("jax"):
    PUBLIC_MODULES += [".jax", ".jax.processes", ".jax.stride", ".jax.tensor"]
    PUBLIC_MODULES += [".jax.tensor.factorizations", ".jax.tensor.structure"]
SHARED_KEYWORDS = ["seed", "device", "dtype", "batch_budget", "times", "statistics", "sampler"]
MODELS = [
    value
    for value in map(vars(processes).get, processes.__all__)
    if issubclass(value, processes.Process) and value is not processes.Process
]
LEANS_ON_A_NEIGHBOUR = re.compile(
    r"(Those|These|That|They|Their|Them|Its?|Of|The same|Likewise|Ditto|Also|And|But|Such)\b"
)


def is_ours(value):
    return getattr(value, "__module__", "").startswith("torch_tensor0")


def public_members(kind):
    """The public methods and properties of a class, without those that it inherits from other libraries."""
    members = {}
    for base in filter(is_ours, reversed(kind.__mro__)):
        members |= vars(base)
    for name, member in members.items():
        member = getattr(member, "__func__", member)
        is_method = inspect.isroutine(member) or isinstance(member, property | cached_property)
        if is_method and not name.startswith("_"):
            yield name, member


def public_objects(module_name):
    """A public module, all that it exports, and the members of its classes, each with its dotted name."""
    module = importlib.import_module(f"torch_tensor0{module_name}")
    yield module.__name__, module
    for name in module.__all__:
        value = getattr(module, name)
        yield f"{module.__name__}.{name}", value
        if inspect.isclass(value):
            for member_name, member in public_members(value):
                yield f"{module.__name__}.{name}.{member_name}", member


def has_own_docstring(value):
    text = (value.__doc__ or "").strip()
    is_generated = inspect.isclass(value) and re.fullmatch(rf"{value.__name__}\(.*\)", text)
    return bool(text) and not is_generated


def leaning_docstrings(source):
    kinds = ast.Module | ast.ClassDef | ast.FunctionDef
    texts = [ast.get_docstring(node) for node in ast.walk(ast.parse(source)) if isinstance(node, kinds)]
    return [text.partition("\n")[0] for text in texts if text and LEANS_ON_A_NEIGHBOUR.match(text)]


def section(text, heading):
    """The indented lines under a heading of a docstring."""
    return re.search(rf"^{heading}:\n((?: .*\n?|\n)*)", text, re.MULTILINE)[1]


def doctests():
    """The examples of the public names. Those that several names share come once."""
    found = {}
    for module_name in PUBLIC_MODULES:
        for name, value in public_objects(module_name):
            test = doctest.DocTestParser().get_doctest(value.__doc__ or "", {}, name, None, 0)
            if test.examples:
                found.setdefault(tuple((each.source, each.want) for each in test.examples), test)
    return list(found.values())


DOCTESTS = doctests()


@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_every_public_name_has_a_docstring(module_name):
    assert [name for name, value in public_objects(module_name) if not has_own_docstring(value)] == []


def test_no_docstring_leans_on_its_neighbour():
    assert leaning_docstrings("def f():\n 'Those of the first.'\ndef g():\n 'Items.'") == [
        "Those of the first."
    ]
    found = [
        f"{file.relative_to(ROOT)}: {line}"
        for file in (ROOT / "torch_tensor0").rglob("*.py")
        for line in leaning_docstrings(file.read_text())
    ]
    assert found == []


def test_the_main_names_have_examples():
    names = {test.name.removeprefix("torch_tensor0.") for test in DOCTESTS}
    assert {"processes.Process", "processes.Gbm", "processes.Heston", "processes.RlKernel"} <= names


@pytest.mark.parametrize("test", DOCTESTS, ids=lambda test: test.name)
def test_an_example_gives_what_it_shows(test):
    report = []
    result = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert result.failed == 0, "".join(report)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)
def test_the_help_of_a_model_explains_its_arguments_and_its_result(model):
    text, parameters = inspect.getdoc(model), inspect.signature(model).parameters
    assert "TODO" not in text
    assert list(parameters)[-len(SHARED_KEYWORDS) :] == SHARED_KEYWORDS
    assert not {each.kind for each in parameters.values()} & {Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL}

    assert text.count("Args:") == text.count("Returns:") == 1
    assert re.findall(r"^    (\w+): \S", section(text, "Args"), re.MULTILINE) == list(parameters)

    shown = pydoc.render_doc(model, renderer=pydoc.plaintext)
    assert "seed" in shown
    assert len(shown.splitlines()) < 300

    returns = " ".join(section(text, "Returns").split())
    assert returns
    if returns == ONE_TENSOR:
        assert example_of(model).build(n=19).sample_par(3).shape == (3, 19)
    elif named := re.match(
        r"``sample_par\(m\)`` gives ``(\w+)\((.*?)\)``, each of shape ``\(m, n\)``\.", returns
    ):
        result = example_of(model).build(n=19).sample_par(3)
        assert (type(result).__name__, ", ".join(result._fields)) == named.groups()
        assert {part.shape for part in result} == {(3, 19)}


@pytest.mark.parametrize(
    ("keyword", "meant"), [("s0", "x0"), ("T", "t"), ("sigam", "sigma"), ("random_state", "seed")]
)
def test_a_mistyped_keyword_suggests_the_right_one(keyword, meant):
    with pytest.raises(TypeError, match=f"^Gbm has no argument '{keyword}'. Did you mean '{meant}'"):
        Gbm(0.05, 0.2, 13, **{keyword: 1.0})


def test_an_unknown_keyword_lists_the_arguments():
    with pytest.raises(TypeError, match=r"^Gbm has no argument 'colour'\. It takes mu, sigma, n, x0"):
        Gbm(0.05, 0.2, 13, colour=1.0)


def test_missing_and_surplus_arguments_name_the_class():
    with pytest.raises(TypeError, match=r"^Gbm is missing sigma, n\."):
        Gbm(0.05)
    with pytest.raises(TypeError, match=r"^Gbm takes \d positional arguments \(mu, sigma, n, .*but got 12"):
        Gbm(*[1] * 12)
    with pytest.raises(TypeError, match=r"^Gbm got mu twice"):
        Gbm(0.05, 0.2, 13, mu=0.1)


@pytest.mark.parametrize(
    ("named", "build"),
    [
        ("Heston: mu", lambda rate: example_of(Heston).build(mu=rate)),
        ("HullWhite: theta", lambda rate: example_of(HullWhite).build(theta=rate)),
        ("CompoundPoisson: distribution", lambda rate: CompoundPoisson(rate, 1.0, 13)),
        ("Sde: drift", lambda rate: Sde(rate, 0.2, 1.0, 13)),
    ],
    ids=["parameter", "curve", "law", "function"],
)
def test_a_process_is_refused_as_an_argument(named, build):
    with pytest.raises(TypeError, match=f"^{named} is a HullWhite process"):
        build(example_of(HullWhite).build())


def test_one_correlation_for_several_assets_is_blamed_on_rho():
    with pytest.raises(ValueError, match=r"^MultiGbm: rho .*3 x 3"):
        MultiGbm(0.0, 0.2, 0.5, 13, [1.0] * 3)

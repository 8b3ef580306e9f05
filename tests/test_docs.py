import doctest
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from benchmarks import chart
from catalogue import gallery, reference
from manual import tutorials
from torch_tensor0.engine.ir import _expr

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NUMBER = re.compile(r"(-?\d+\.\d+)")


def name_of(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


def examples(page):
    """Each example, with the ``output`` block that follows it, if one does."""
    return re.findall(r"```python\n(.*?)```(?:\n\n```output\n(.*?)```)?", page.read_text(), re.DOTALL)


def agree(printed, shown):
    """Whether two texts are the same, but for a last digit that another processor may round the other way."""
    ours, theirs = NUMBER.split(printed), NUMBER.split(shown)
    return ours[::2] == theirs[::2] and all(
        abs(float(a) - float(b)) < 1.5 * 10 ** -len(b.partition(".")[2])
        for a, b in zip(ours[1::2], theirs[1::2], strict=True)
    )


def test_outputs_may_differ_only_in_their_last_digit():
    assert agree("price 1.24 +- 0.03", "price 1.23 +- 0.03")
    assert not agree("price 1.25 +- 0.03", "price 1.23 +- 0.03")
    assert not agree("kept 4", "kept 5")


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name_of)
def test_the_examples_of_a_page_run_in_order(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # An example may save a picture.
    names = {}
    for example, shown in examples(page):
        if "import QuantLib" not in example or find_spec("QuantLib"):
            exec(compile(example, page.name, "exec"), names)
            printed = capsys.readouterr().out
            assert not shown or agree(printed, shown), printed


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\(([^)#:\s]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", words).lower().replace(" ", "-") for words in headings]


def test_the_operator_reference_has_every_public_schema():
    page = " ".join((ROOT / "docs" / "operators.md").read_text().split())
    names = re.findall(r"tensor0::([a-z]\w*)", " ".join(torch._C._dispatch_get_all_op_names()))
    schemas = [str(getattr(torch.ops.tensor0, name).default._schema) for name in names]
    assert len(schemas) > 10
    assert [schema for schema in schemas if schema.removeprefix("tensor0::") not in page] == []


def test_docstring_examples():
    failed, attempted = doctest.testmod(_expr)
    assert attempted > failed == 0


def test_the_model_reference_is_that_of_the_classes():
    assert reference.PAGE.read_text() == reference.page(), "Run python -m catalogue.reference."


def test_the_chooser_has_every_scheme_and_gives_none_to_a_model_that_lacks_it():
    page = (ROOT / "docs" / "choosing.md").read_text()
    schemes = {example.model.__name__: reference.schemes_of(example) for example in gallery.DEFAULTS}
    assert {name for names in schemes.values() for name in names if f"`{name}`" not in page} == set()
    rows = re.findall(r"^\| (`.*?) \| (\[.*?) \|", page, re.MULTILINE)
    assert len(rows) > 10
    for named, models in rows:
        for model in re.findall(r"\[(\w+)\]", models):
            assert set(re.findall(r"`(\w+)`", named)) <= set(schemes[model]), model


def test_each_tutorial_has_a_page_that_runs_it_and_includes_its_source():
    scripts = {script.stem: f"tutorials/{script.name}" for script in (ROOT / "tutorials").glob("*.py")}
    assert set(scripts) == set(tutorials.PAGES)
    for name, page in tutorials.PAGES.items():
        assert scripts[name] in tutorials.command_of(page)
        assert f"<!-- source: {scripts[name]} -->" in page.read_text()


def test_the_chart_finds_each_of_its_columns_and_tells_the_devices_apart():
    page = chart.PAGE.read_text()
    assert all(list(chart.ratios(page, [column])) for line in chart.LINES.values() for column in line)
    table = "|  | Peer | GPU, peer |\n|---|---|---|\n| CPU | 4 ms (2.0x) | 0.5x |\n| GPU | 3x | - |\n"
    assert list(chart.ratios(table, ["Peer", "GPU, peer"])) == [("CPU", 2), ("GPU", 0.5), ("GPU", 3)]


def test_the_gallery_draws_each_kind_of_result(tmp_path):
    gallery.draw(
        tmp_path / "gallery.png",
        [e for e in gallery.DEFAULTS if e.model.__name__ in ("Heston", "Wishart", "Hawkes", "Cfou", "Fbs")],
    )
    assert (tmp_path / "gallery.png").read_bytes().startswith(b"\x89PNG")

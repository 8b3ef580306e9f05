import doctest
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from benchmarks import chart
from catalogue import gallery, reference
from torch_tensor0.engine.ir import _expr

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page):
    names = {}
    for example in examples(page):
        if "import QuantLib" not in example or find_spec("QuantLib"):
            exec(compile(example, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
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

import doctest
import re
from pathlib import Path

import pytest

from catalogue import gallery, reference
from torch_tensor0.engine import _expr

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page):
    names = {}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_docstring_examples():
    failed, attempted = doctest.testmod(_expr)
    assert attempted > failed == 0


def test_the_model_reference_is_that_of_the_classes():
    assert reference.PAGE.read_text() == reference.page(), "Run python -m catalogue.reference."


def test_the_gallery_draws_each_kind_of_result(tmp_path):
    gallery.draw(
        tmp_path / "gallery.png",
        [e for e in gallery.DEFAULTS if e.model.__name__ in ("Heston", "Wishart", "Hawkes", "Cfou", "Fbs")],
    )
    assert (tmp_path / "gallery.png").read_bytes().startswith(b"\x89PNG")

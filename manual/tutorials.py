"""Remakes the plot and the printed output on each tutorial's page: ``python -m manual.tutorials [name ...]``.

A page's first ``sh`` block is the command that runs, and its first ``text`` block receives what that prints.
The name ``first-price`` stands for the plot that the examples of that page draw.
"""

import argparse
import contextlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

ROOT = Path(__file__).parent.parent
PAGES = {page.stem: page for page in sorted(ROOT.glob("docs/tutorials/*.md")) if page.stem != "index"}
_LAUNCHERS = {"python": [sys.executable], "torchrun": [sys.executable, "-m", "torch.distributed.run"]}
_FIRST_PAGE = ROOT / "docs" / "first-price.md"
# A time says more about the machine than about the tutorial, and docs/performance.md has those that matter.
_TIMINGS = re.compile(r"^.* ms\b.*\n| +in [\d.]+ s$", re.MULTILINE)


def _save_small(plot: Path, picture: Path) -> None:
    Image.open(plot).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(picture, optimize=True)


def command_of(page: Path) -> list[str]:
    return shlex.split(re.search(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)[1])


def remake(page: Path) -> None:
    launcher, *arguments = command_of(page)
    picture = page.with_suffix(".png")
    has_plot = f"]({picture.name})" in page.read_text()
    with tempfile.TemporaryDirectory() as folder:
        plot = Path(folder) / picture.name
        printed = subprocess.check_output(
            [*_LAUNCHERS[launcher], *arguments, "--device", "cpu", *(["--plot", plot] if has_plot else [])],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            text=True,
        )
        if has_plot:
            _save_small(plot, picture)
    lines = _TIMINGS.sub("", printed).splitlines()
    output = "\n".join(line.rstrip() for line in lines if folder not in line).strip("\n")
    before, rest = page.read_text().split("```text\n", 1)
    page.write_text(f"{before}```text\n{output}\n{rest[rest.index('```') :]}")


def redraw(page: Path) -> None:
    """Run the examples of a page, which save a picture under the page's name."""
    picture = page.with_suffix(".png")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})
        _save_small(Path(picture.name), picture)


if __name__ == "__main__":
    known = [*PAGES, _FIRST_PAGE.stem]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; the default is all")
    names = parser.parse_args().names or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"there is no page for {', '.join(unknown)}. Choose from {', '.join(known)}.")
    for name in names:
        print(name, flush=True)
        if name in PAGES:
            remake(PAGES[name])
        else:
            redraw(_FIRST_PAGE)

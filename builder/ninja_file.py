"""Writes ninja's description of a build."""

import re
import shlex
from pathlib import Path

RULES = """\
rule compile
  command = $tool -MMD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = compile $out
rule link
  command = $tool -shared $in -o $out $libraries
  description = link $out"""


class NinjaFile:
    """Each object file is named after the path of its source under ``root``."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._lines = [RULES]

    def compile(self, command: list[str], sources: list[Path], suffix: str = "") -> list[str]:
        objects = [f"{source.relative_to(self._root)}{suffix}.o" for source in sources]
        for source, target in zip(sources, objects, strict=True):
            escaped = re.sub(r"([$ :])", r"$\1", str(source))
            self._lines.append(f"build {target}: compile {escaped}\n  tool = {_shell(command)}")
        return objects

    def link(self, command: list[str], target: str, inputs: list[str], libraries: list[str]) -> None:
        self._lines.append(f"build {target}: link {' '.join(inputs)}")
        self._lines.append(f"  tool = {_shell(command)}\n  libraries = {_shell(libraries)}")

    def text(self) -> str:
        return "\n".join(self._lines) + "\n"


def _shell(command: list[str]) -> str:
    return shlex.join(command).replace("$", "$$")

"""The C++ compiler, and the flags that depend on what it compiles for."""

import os
import shlex
import subprocess
from dataclasses import dataclass
from itertools import takewhile

X86_INSTRUCTION_SETS = {
    "avx2": ["-mavx2", "-mfma"],
    "avx512": ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"],
}


@dataclass(frozen=True)
class Compiler:
    """``CXX`` in its parts: ``ccache g++ -m64`` is a launcher, a program and an option."""

    launcher: list[str]
    program: str
    options: list[str]
    compile_flags: list[str]
    link_flags: list[str]
    # The predefined macros tell the target, which for a cross-compiler is not this machine.
    macros: frozenset[str]

    @property
    def command(self) -> list[str]:
        return [*self.launcher, self.program, *self.options]

    @property
    def targets_macos(self) -> bool:
        return "__APPLE__" in self.macros

    def instruction_sets(self) -> dict[str, list[str]]:
        """The flags of each version of the vector kernels. One of the versions is chosen at run time."""
        return {"baseline": [], **(X86_INSTRUCTION_SETS if "__x86_64__" in self.macros else {})}

    def scheduling_flags(self) -> list[str]:
        """On x86 GCC leaves long dependency chains one after another unless asked to interleave them."""
        return [] if "__clang__" in self.macros else ["-fschedule-insns", "-fsched-pressure"]

    def find_neighbours_flags(self) -> list[str]:
        """Linker flags that make a library look for the others in its own folder."""
        return ["-Wl,-rpath,@loader_path" if self.targets_macos else "-Wl,-rpath,$ORIGIN"]

    def self_contained_flags(self, name: str) -> list[str]:
        """Linker flags for the library ``name``, which leaves no symbol for the process to supply."""
        if self.targets_macos:
            return [f"-Wl,-install_name,@rpath/{name}"]
        # The static CUDA runtime must stay private, or it would answer calls meant for torch's.
        private = ["-Wl,-Bsymbolic-functions", "-Wl,--exclude-libs=ALL"]
        return [f"-Wl,-soname={name}", *private, "-Wl,--no-undefined"]

    def python_module_flags(self) -> list[str]:
        """Linker flags for a module, which takes Python's symbols from the interpreter that loads it."""
        return ["-Wl,-undefined,dynamic_lookup"] if self.targets_macos else []


def find_compiler() -> Compiler:
    command = shlex.split(os.environ.get("CXX") or "c++")
    compile_flags = shlex.split(os.environ.get("CXXFLAGS", ""))
    try:
        definitions = subprocess.check_output(
            [*command, *compile_flags, "-dM", "-E", "-x", "c++", os.devnull], text=True
        )
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(
            f"Building needs a C++20 compiler, but `{shlex.join(command)}` does not run ({error}). "
            "Install GCC or Clang, or name one in CXX."
        ) from None
    *launcher, program = takewhile(lambda word: not word.startswith("-"), command)
    return Compiler(
        launcher=launcher,
        program=program,
        options=command[len(launcher) + 1 :],
        compile_flags=compile_flags,
        link_flags=shlex.split(os.environ.get("LDFLAGS", "")),
        macros=frozenset(line.split()[1] for line in definitions.splitlines() if line.startswith("#define")),
    )

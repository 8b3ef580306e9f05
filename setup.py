"""Connects setuptools to the native build, which is in ``builder``."""

import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Installers run this file without its folder on the path.
sys.path.insert(0, str(Path(__file__).resolve().parent))

from builder.headers import TORCH_REQUIREMENT, installed_torch
from builder.libraries import KERNELS, OPERATORS, build


class NinjaBuild(build_ext):
    def run(self) -> None:
        module = Path(self.get_ext_fullpath(self.extensions[0].name))
        folder = Path(self.build_temp)
        build(folder, module.name)
        module.parent.mkdir(parents=True, exist_ok=True)
        for name in (KERNELS, OPERATORS, module.name):
            # A new file, because overwriting a library crashes any process that has it loaded.
            (module.parent / name).unlink(missing_ok=True)
            shutil.copy2(folder / name, module.parent / name)


setup(
    ext_modules=[Extension("torch_tensor0._native", sources=[])],
    cmdclass={"build_ext": NinjaBuild},
    setup_requires=[] if installed_torch() else [TORCH_REQUIREMENT],
)

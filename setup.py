"""Reads the package's metadata from settings.ini, and puts the training notebooks in the wheel."""

import shutil
from configparser import ConfigParser
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent
settings = ConfigParser()
settings.read(ROOT / "settings.ini", encoding="utf-8")
project = settings.defaults()


class BuildWithNotebooks(build_py):
    """Copies nbs/train into the built package, for `diffusion-kit notebooks`."""

    def run(self) -> None:
        super().run()
        target = Path(self.build_lib, "diffusion_kit", "notebooks")
        target.mkdir(parents=True, exist_ok=True)
        for notebook in (ROOT / "nbs" / "train").glob("*.ipynb"):
            shutil.copy(notebook, target)


setup(
    description=project["description"],
    python_requires=f">={project['min_python']}",
    install_requires=project["requirements"].split(),
    extras_require={name: value.split() for name, value in settings["extras"].items() if name not in project},
    cmdclass={"build_py": BuildWithNotebooks},
)

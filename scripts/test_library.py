"""Runs the library notebooks with nbdev, with their temporary files in one folder that is then removed."""

import os
import sys
import tempfile
from pathlib import Path

from fastcore.nbio import read_nb, write_nb
from nbdev.test import nbdev_test

with tempfile.TemporaryDirectory() as folder:
    os.environ["TMPDIR"] = os.environ["XDG_CACHE_HOME"] = tempfile.tempdir = folder
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # or DeepSpeed, where it is installed, warns in the saved outputs
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it remarks on the missing torchvision
    if sys.platform == "linux":  # nbdev forks for each notebook, so the slow imports are paid once
        from diffusers import StableDiffusion3Pipeline, StableDiffusionPipeline  # noqa: F401
    nbdev_test("nbs/lib", n_workers=2, save="--save" in sys.argv)

if "--save" in sys.argv:  # the cells' timings would change every notebook on every save
    for path in Path("nbs/lib").rglob("*.ipynb"):
        notebook = read_nb(path)
        for cell in notebook.cells:
            cell.metadata.pop("execution", None)
            for output in cell.get("outputs", []):
                output.get("data", {}).pop("image/jpeg", None)  # Pillow gives each picture as a PNG too
        write_nb(notebook, path)

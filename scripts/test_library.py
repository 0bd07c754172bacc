"""Runs the library notebooks with nbdev, with their temporary files in one folder that is then removed."""

import os
import sys
import tempfile

from nbdev.test import nbdev_test

with tempfile.TemporaryDirectory() as folder:
    os.environ["TMPDIR"] = os.environ["XDG_CACHE_HOME"] = tempfile.tempdir = folder
    if sys.platform == "linux":  # nbdev forks for each notebook, so the slow imports are paid once
        from diffusers import StableDiffusion3Pipeline, StableDiffusionPipeline  # noqa: F401
    nbdev_test("nbs/lib", n_workers=2, save="--save" in sys.argv)

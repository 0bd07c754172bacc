"""Finished runs of each format version open, load and resume."""

import re
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, distance, go, saved, stock
from safetensors.torch import load_file

from diffusion_kit import Run, UserError


@pytest.mark.parametrize("fixture", sorted(path.name for path in (ROOT / "tests/formats").glob("*/")))
def test_a_stored_run_opens_loads_and_resumes(fixture):
    run = Run(shutil.copytree(ROOT / "tests/formats" / fixture, "stored"))
    assert (run.state, run.step) == ("finished", 2)
    stored = load_file(run.export())
    assert stock(run) and run.sample("a heart", steps=1)
    shutil.rmtree(run.path / "export")
    assert distance(load_file(run.export()), stored) == 0

    before, resumed = saved(run), go(run.config.replace(steps=4))
    straight = go(resumed.config.replace(out="straight", flip=resumed.config.flip))
    assert distance(saved(resumed), saved(straight)) < 0.01 * distance(saved(straight), before)  # made on another CPU


@pytest.mark.parametrize("file", ["config.toml", "run.json", "export/export.json"])
def test_a_later_format_is_refused(file):
    path = Path(shutil.copytree(ROOT / "tests/formats/1-lora", "stored"), file)
    path.write_text(re.sub(r'(format"?:? =? ?)1', r"\g<1>99", path.read_text()))
    with pytest.raises(UserError, match="Upgrade"):
        Run("stored").export()

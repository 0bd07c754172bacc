"""Only what the package made can be deleted, and only on purpose."""

import os
import re
from pathlib import Path

import pytest
from helpers import ROOT, dataset, go, quick, snapshot
from internals import Form, remove_folder, write_folder
from widget_helpers import START, click, html

from diffusion_kit import UserError


def test_one_function_does_every_recursive_delete():
    sources = "".join(path.read_text("utf-8") for path in ROOT.glob("diffusion_kit/**/*.py"))
    assert len(re.findall(r"rmtree|removedirs|rm -r", sources)) == 1


@pytest.mark.parametrize("path", ["", "..", "photos", "run", "run/previews/../..", "uploads/lora", "zips/mine"])
def test_a_folder_that_is_not_ours_is_neither_removed_nor_replaced(path):
    for folder in ("photos", "uploads/lora", "zips/mine", "run/previews"):
        dataset(1, folder)
    for name in ("run.json", "config.toml"):
        Path("run", name).touch()
    before = snapshot(".")
    with pytest.raises(UserError, match="not deleted"):
        remove_folder(Path(path))
    with pytest.raises(UserError, match="not deleted"):
        write_folder(Path(path).resolve(), lambda new: None)
    assert snapshot(".") == before


def test_another_tools_run_is_not_written_over():
    Path("theirs").mkdir()
    Path("theirs/run.json").write_text('{"format": 1, "name": "mine"}')
    Path("theirs/config.toml").write_text('method = "lora"\n')
    before = snapshot("theirs")
    with pytest.raises(UserError, match="not a run"):
        go(quick(out="theirs"))
    assert snapshot("theirs") == before


@pytest.mark.parametrize("is_link", [False, True])
def test_no_number_of_clicks_on_delete_set_confirms_it(is_link):
    mine = dataset(1)
    dataset(1, "runs/uploads/lora-2")
    Path("runs/uploads/lora").symlink_to(mine.absolute()) if is_link else dataset(1, "runs/uploads/lora")
    form = Form(START.replace(data="runs/uploads/lora"))
    for _ in range(6):
        click(form, "Delete set")
    click(form, "Keep it")
    click(form, "Really delete 2 files?")
    assert Path("runs/uploads/lora/0.png").exists()

    for _ in range(3):
        click(form, "Delete set")
        click(form, "Really delete 2 files?")
    assert os.listdir("runs/uploads") == ["lora-2"] and (mine / "0.png").exists() and "is deleted" in html(form)

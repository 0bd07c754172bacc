"""The notebooks that users open, in real kernels, from another working directory."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from checks import LEARNED, base_pipeline, check_learned, share_matched
from helpers import ROOT
from nbclient import NotebookClient

from diffusion_kit import Config, Run


def execute(notebook):
    NotebookClient(notebook, timeout=900, kernel_name="python3", resources={"metadata": {"path": "."}}).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def read(name):
    return nbformat.read(ROOT / "nbs" / f"{name}.ipynb", 4)


TRAINING = ["textual_inversion", "dreambooth", "sd3_lora", "lora", "video_lora", "ddpm"]


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINING)
def test_run_all_does_a_practice_run(name):
    notebook = read(f"train/{name}")
    outputs = execute(notebook)
    [run] = map(Run, Path("runs").glob("[!.]*"))
    assert run.state == "finished" and len(run.previews) >= 4 and 0 in run.previews
    assert not [output.text for output in outputs if output.get("name") == "stderr"]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    widgets = json.dumps(notebook.metadata.widgets)
    assert all(text in widgets for text in ("untrained", f"step {run.step}", "Finished", "seed 0"))
    assert ("tiny untrained model" in widgets) == run.config.model.startswith("untrained")
    assert ("data:image/webp" in widgets) == (name == "video_lora") and "#ef4444" not in widgets
    if run.config.model.startswith("practice"):
        assert share_matched(base_pipeline(run.config.model), run) <= 0.1
        check_learned(run)


@pytest.mark.slow
def test_the_tour():
    execute(read("index"))
    assert [Run(path).state for path in Path("runs").iterdir()] == ["finished"]


OWN_LOOP = [cell for cell in read("train/own_loop").cells if cell.cell_type == "code"]


@pytest.mark.slow
@pytest.mark.parametrize("index", range(len(OWN_LOOP)))
def test_each_cell_of_own_loop_stands_alone(index):
    assert "assert " in OWN_LOOP[index].source
    outputs = execute(nbformat.v4.new_notebook(cells=[OWN_LOOP[index]]))
    assert outputs
    if index == 0:  # the LoRA from a folder
        assert sum("image/png" in output.get("data", {}) for output in outputs) == 3
        pipe = base_pipeline("practice-sd")
        pipe.load_lora_weights("heart-lora", weight_name="pytorch_lora_weights.safetensors")
        print(share := share_matched(pipe, SimpleNamespace(config=Config())))
        assert share >= LEARNED["lora"]


def test_saved_notebooks_are_small_and_clean():
    for path in (ROOT / "nbs").rglob("[!.]*/*.ipynb"):
        text = path.read_text("utf-8")
        assert len(text) < 100_000 and not re.search(r"vnd\.jupyter\.widget|/tmp/|/home/|/root/|site-packages", text), (
            path
        )


def test_the_training_notebooks_share_one_set_up_cell():
    assert len({read(f"train/{name}").cells[1].source for name in TRAINING}) == 1


def test_running_the_training_cell_again_keeps_no_model():
    "Also when it fails: the kernel keeps a failed cell's traceback, and all that its frames refer to."
    start = """
import gc, torch
from diffusion_kit import Config, train
config = Config(method="dreambooth", steps=2, class_images=1, preview_every=2, preview_steps=1, ema=True)
def held():
    return sum(x.nbytes for x in gc.get_objects() if issubclass(type(x), torch.Tensor) and not x.is_meta)
"""
    cells = [start, *[f"run = train(config.replace(seed={seed}))" for seed in range(3)], "print(held())"]
    cells += ["train(config.replace(seed=3), [lambda trainer: 1 / 0])", "print(held())"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    notebook.cells[-2].metadata.tags = ["raises-exception"]
    execute(notebook)
    assert len(list(Path("runs").glob("*/export"))) == 3 and notebook.cells[-2].outputs[-1].ename == "ZeroDivisionError"
    assert all(int(notebook.cells[index].outputs[0].text) < 100_000 for index in (-3, -1))  # the UNet is 3 MB

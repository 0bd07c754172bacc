"""Unconditional pixel models, on a tiny one. `test_pretrained.py` has the real one."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import edit_json
from helpers import Loaded, assert_identical, cli, dataset, go, quick, stock
from internals import Form, generator, make_plan
from safetensors.torch import load_file
from widget_helpers import field

from diffusion_kit import Config, UserError, practice_path

MODEL = "untrained-ddpm"


def flat_copy():
    "As the first pipelines were saved."
    folder = Path("flat")
    folder.mkdir()
    for file in practice_path(MODEL).rglob("*.*"):
        shutil.copy(file, folder)
    return folder


@pytest.mark.parametrize("method", ["lora", "dreambooth"])
def test_the_flat_layout_trains_as_the_subfolders_do(method):
    config = quick(method, data=dataset(3, caption=None), lr=1e-3, rank=None)
    nested = go(config.replace(model=shutil.copytree(practice_path(MODEL), "nested")))
    flat = go(config.replace(model=flat_copy(), out="flat-run"))
    assert_identical(nested, flat, headers=False)
    assert stock(flat)
    Path("flat/README.md").write_text("No part of the model")
    assert go(flat.config.replace(steps=5)).state == "finished"


@pytest.mark.parametrize("size", [(32, 32), (48, 16)])
def test_a_sample_is_what_the_stock_pipeline_draws_from_the_export(size):
    run = go(quick(model=MODEL, data=dataset(3, caption=None), resolution=size, lr=0.01, preview_every=4))
    noise = generator(0, "sample")
    [wanted] = stock(run)(generator=noise, num_inference_steps=2, use_clipped_model_output=True).images
    assert abs(np.asarray(run.sample("", steps=2)[0], int) - wanted).max() <= 1 and wanted.size == size
    assert len(run.previews[4]) == 6 and [file.name for file in run.path.glob("export/*.safetensors")] == [
        run.export().name
    ]
    assert "prompt" not in run.load_code() and "ComfyUI" not in (run.path / "export/README.md").read_text()


def test_text_is_not_needed_and_never_ignored_in_silence():
    plain = make_plan(Config(model=MODEL, data=dataset(2, "plain", caption=None)))
    assert not plain.notes and "Trigger" not in plain.summary
    texts = {"prompt": "a dog", "trigger": "sks", "class_prompt": "a dog", "preview_guidance": 3, "shuffle_tags": True}
    worded = make_plan(Config(model=MODEL, data="plain", **texts))
    assert worded.folder.path == plain.folder.path
    assert sorted(worded.notes) == [f"`{name}` is ignored: DDPM reads no text." for name in sorted(texts)]
    [note] = make_plan(Config(model=MODEL, data=dataset(2))).notes
    assert "captions are not used" in note

    run = go(quick(model=MODEL, steps=1))
    with pytest.warns(UserWarning, match="reads no text"):
        assert run.sample("a dog")[0].tobytes() == run.sample("")[0].tobytes()
    assert cli("sample", run.path).stdout.endswith("0000.png\n")


def test_the_form_hides_text_settings():
    form = Form(Config(model=MODEL))
    names = ("prompt", "trigger", "class_prompt", "preview_prompts", "data", "rank")
    hidden = {name for name in names if field(form, name).widget.layout.display == "none"}
    assert {"prompt", "trigger", "class_prompt", "preview_prompts"} <= hidden and not {"data", "rank"} & hidden


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("unet/config.json", {"in_channels": 1}, "not a plain RGB model"),
        ("unet/config.json", {"num_class_embeds": 10}, "takes a class"),
        ("scheduler/scheduler_config.json", {"prediction_type": "sample"}, "predicts 'sample'"),
    ],
)
def test_other_kinds_are_refused(file, changes, cause):
    edit_json(Path(shutil.copytree(practice_path(MODEL), "other"), file), **changes)
    with pytest.raises(UserError, match=cause):
        make_plan(Config(model="other", data=dataset(1)))


def test_a_flat_model_that_has_only_a_bin_file_loads():
    folder = flat_copy()
    file = folder / "diffusion_pytorch_model.safetensors"
    torch.save(load_file(file), file.with_suffix(".bin"))
    wanted = load_file(file)["conv_in.weight"].float()
    file.unlink()
    assert torch.equal(Loaded(quick(model=folder, data=dataset(1))).components.denoiser.conv_in.weight, wanted)

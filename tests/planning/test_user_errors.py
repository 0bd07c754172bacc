"""A mistake gives one clear message, before any weights are loaded and before anything is written."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import dataset, go, quick

from diffusion_kit import Run, UserError, practice_path, train


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("lora", {"data": "nowhere"}, "no folder or zip nowhere"),
        ("lora", {"data": "empty"}, "no pictures here"),
        ("lora", {"data": []}, "no pictures here"),
        ("lora", {"data": "bare"}, "no caption, and there is no `prompt`"),
        ("lora", {"data": "bare", "model": None}, "Set `model`"),
        ("lora", {"model": "owner/name"}, "Set `data`"),
        ("lora", {"data": "bare", "model": "./nowhere"}, "no model folder"),
        ("lora", {"data": "bare", "model": "owner/name"}, "hub cannot be reached"),
        ("lora", {"data": "bare", "model": "empty"}, "no readable model_index.json"),
        ("lora", {"data": "bare", "model": "bare/0.png"}, "not a whole .safetensors file"),
        ("lora", {"data": "bare", "model": "sana"}, "SanaPipeline, which cannot be trained"),
        ("lora", {"resolution": 36}, "multiples of 8. Try 32x32"),
        ("lora", {"resolution": 512}, "at most 256x256"),
        ("lora", {"targets": ["to_qq"]}, "Did you mean `to_q`"),
        ("lora", {"t5": True}, "has no T5"),
        ("lora", {"device": "tpu"}, "no device tpu"),
        ("lora", {"masked_loss": True}, "no picture has a mask"),
        ("lora", {"data": "bare", "prompt": "a dog", "validation_split": 0.5}, "at least two"),
        ("lora", {"class_data": "typo.zip", "class_prompt": "a dog"}, "no folder or zip typo.zip"),
        ("lora", {"class_data": "bare"}, "needs a `class_prompt`"),
        ("dreambooth", {"data": "bare", "class_data": "bare", "class_prompt": "a dog"}, "same folder"),
        ("textual_inversion", {"token": "heart"}, "already in the vocabulary"),
        ("textual_inversion", {"token": "<|endoftext|>"}, "already in the vocabulary"),
        ("textual_inversion", {"vectors": 30}, "reads only 22"),
        ("textual_inversion", {"model": "practice-sd3"}, "does not work on Stable Diffusion 3"),
    ],
)
def test_a_mistake(method, settings, message, loads):
    dataset(1, "bare", caption=None)
    Path("empty").mkdir()
    Path("sana").mkdir()
    Path("sana/model_index.json").write_text(json.dumps({"_class_name": "SanaPipeline"}))
    with pytest.raises(UserError, match=message):
        go(quick(method, out="out", **settings))
    assert not loads and not Path("out").exists()


def test_a_setting_that_means_nothing_here_is_pointed_out():
    with pytest.warns(UserWarning) as said:
        go(quick(steps=1, token="<x>", min_snr_gamma=5))
    assert [str(warning.message).split()[0] for warning in said] == ["`min_snr_gamma`", "`token`"]


def test_the_wrong_kind_of_argument():
    with pytest.raises(UserError, match="Config.load"):
        train("dog.toml")
    with pytest.raises(UserError, match="not a callback"):
        train(quick(), [3])
    with pytest.raises(UserError, match="not a run's folder"):
        Run(".")


def test_a_run_that_failed_before_its_first_update_can_be_tried_with_other_settings():
    model = Path(shutil.copytree(practice_path("practice-sd"), "model"))
    (model / "unet/diffusion_pytorch_model.safetensors").write_bytes(b"a download that broke off")
    with pytest.raises(UserError, match="Could not load the unet"):
        go(quick(model=model, data="practice-subject", out="out"))
    assert go(quick(out="out", steps=1)).state == "finished"

"""A family registered from outside the package trains with no other change."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from checks import check_split
from helpers import Loaded, assert_identical, dataset, go, quick, stop_at
from outside_family import PixelFamily, build
from PIL import Image

from diffusion_kit import UserError, launch
from diffusion_kit.families.registry import FAMILIES, register_family


@pytest.fixture
def config():
    dataset(3, sizes=[(32, 32), (48, 24)], caption="sks heart")
    Path("photos/1.txt").write_text("sks heart on a red and white background")
    config = quick(model=build("model"), data="photos", lr=0.003, flip=True, ema=True)
    with pytest.raises(UserError, match="PixelPipeline, which cannot be trained"):
        go(config)
    register_family(PixelFamily)
    yield config
    del FAMILIES["PixelPipeline"]


def test_captions_of_different_lengths_share_a_batch(config):
    lengths = Loaded(config.replace(buckets=False)).given_to_denoiser(count=3)["encoder_attention_mask"].sum(1)
    assert sorted(lengths.tolist()) == [7, 7, 13]


@pytest.mark.slow
def test_it_follows_a_run_into_other_processes(config, monkeypatch):
    "Its module imports from another folder of `sys.path`."
    Path("mine").mkdir()
    Path("mine/my_family.py").write_text("import outside_family\nclass Mine(outside_family.PixelFamily): ...")
    monkeypatch.syspath_prepend("mine")
    register_family(importlib.import_module("my_family").Mine)
    run = launch(config)
    run.wait()
    assert run.state == "finished", run.error


@pytest.mark.parametrize("method", ["lora", "dreambooth"])
def test_it_splits_resumes_previews_and_exports(config, method):
    config = config.replace(method=method, class_prompt="a heart", class_images=2)
    straight = check_split(config, micro_batch=1)
    watched = config.replace(out="watched", preview_every=4, preview_prompts=["sks heart"])
    go(watched, stop_at(2))
    run = go(watched)
    assert_identical(run, straight)
    untrained, trained = (np.asarray(Image.open(run.previews[step][0]), int) for step in (0, 4))
    assert abs(trained - run.sample("sks heart")[0]).max() <= 1 < abs(trained - untrained).max()

"""A family registered from outside the package trains with no other change."""

import importlib
import json
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from checks import check_split
from helpers import Loaded, assert_identical, dataset, go, quick, stop_at
from internals import FAMILIES, Family, ModelSource, register_family
from outside_family import PixelFamily, build
from PIL import Image

from diffusion_kit import UserError, launch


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


def test_a_family_that_lacks_something_is_told_what(config, monkeypatch):
    with pytest.raises(UserError, match="class attribute `title`"):
        register_family(type("Nameless", (Family,), {}))
    monkeypatch.setattr(PixelFamily, "predict", lambda self, denoiser, noisy, *_: noisy[:, :1])
    with pytest.raises(UserError, match="`predict` gave the shape"):
        go(config)
    monkeypatch.setattr(PixelFamily, "defaults", classmethod(lambda cls, source: {"resolution": 32}))
    with pytest.raises(UserError, match="must give `preview_steps`"):
        go(config)


def test_tables_that_a_model_keeps_outside_its_buffers_are_computed():
    sizes = {"hidden_size": 24, "num_layers": 1, "num_refiner_layers": 1, "num_attention_heads": 2, "num_kv_heads": 1}
    model = diffusers.Lumina2Transformer2DModel(**sizes, axes_dim_rope=(4, 4, 4), cap_feat_dim=8)
    model.save_pretrained("lumina/transformer")
    index = {"_class_name": "Lumina2Pipeline", "transformer": ["diffusers", "Lumina2Transformer2DModel"]}
    Path("lumina/model_index.json").write_text(json.dumps(index))
    loaded = ModelSource("lumina").load_model("transformer", torch.float32)
    torch.testing.assert_close(loaded.rope_embedder.freqs_cis, model.rope_embedder.freqs_cis)

"""fp16 gives fp32's results on models whose activations are far past its range."""

import json

import numpy as np
import pytest
import torch
from checks import check_split
from cuda_on_cpu import imitate_graphs
from full_size_plans import planned
from helpers import OVERFLOWING, Loaded, assert_identical, dataset, denoiser, go, quick, scaled_copy, status, stop_at
from internals import FP16_MAX, MemoryEstimate, OverflowWatch, fits, losses, make_plan
from PIL import Image

from diffusion_kit import Callback


def recorded(run):
    return json.loads((run.path / "run.json").read_text())["safe_fp16"]


def check_like_fp32(config, *callbacks):
    exact = go(config.replace(precision="fp32", out=f"{config.out}-fp32"), *callbacks)
    half = go(config.replace(precision="fp16"), *callbacks)
    for name in ("loss", "grad_norm"):
        ours, wanted = (np.array([line[name] for line in run.metrics]) for run in (half, exact))
        print(f"{name}: {abs(ours / wanted - 1).max():.1e} from fp32's")
        assert ours == pytest.approx(wanted, rel=0.02)
    assert recorded(half) is True
    return half, exact


@pytest.mark.parametrize("family", OVERFLOWING)
def test_a_hundred_times_past_the_range(family):
    config = quick(**scaled_copy(family), steps=2, lr=1e-6, preview_every=2, preview_prompts=["a heart"])
    loaded, peaks = Loaded(config), []
    for layer in loaded.components.denoiser.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda _, __, output: peaks.append(output.abs().max().item()))
    losses(loaded.components, loaded.batch())
    assert max(peaks) > 100 * FP16_MAX

    half, exact = check_like_fp32(config)
    ours, wanted = (np.asarray(Image.open(run.previews[2][0]), int) for run in (half, exact))
    assert abs(ours - wanted).max() <= 4 and not status(half)["notes"]
    assert make_plan(half.config).summary["Plan"].startswith("safe fp16") and "torch.bfloat16" in half.load_code()


@pytest.mark.parametrize(
    "settings",
    [{"gradient_checkpointing": True}, {"quantize": True}, {"dora": True}, {"method": "dreambooth"}],
    ids=lambda settings: next(iter(settings)),
)
def test_it_serves(settings):
    check_like_fp32(quick(**scaled_copy("zimage") | settings | {"data": dataset(3)}, steps=2, lr=1e-6))


def test_a_model_that_fits_stays_in_plain_fp16():
    run = go(quick(precision="fp16", steps=1))
    assert recorded(run) is False and status(run)["plan"]["fp16"].startswith("Plain fp16 passed")


def test_clipping_is_found_by_the_comparison_alone(monkeypatch):
    "klein clips its text stream at fp16's limit, so that plain fp16 is finite and wrong."
    config = quick(**scaled_copy("flux2", CLIPPED), steps=1, precision="fp16")
    monkeypatch.setattr(OverflowWatch, "checked", lambda self, result: result)
    loaded = Loaded(config)
    assert losses(loaded.components, loaded.batch()).isfinite().all()
    check_like_fp32(config)


CLIPPED = {"single_transformer_blocks.0.attn.to_out.weight": 3e5}


class GrowsAfter(Callback):
    "From an update on, as if training had made one branch far larger."

    def __init__(self, step, layer, gain):
        self.step, self.layer, self.gain = step, layer, gain

    def on_start(self, trainer):
        if trainer.step >= self.step:
            self.grow(trainer)

    def on_update(self, trainer):
        if trainer.step == self.step:
            self.grow(trainer)

    def grow(self, trainer):
        with torch.no_grad():
            denoiser(trainer).get_submodule(self.layer).base_layer.weight *= self.gain


LATE = {
    "not finite": ("untrained-zimage", "layers.0.feed_forward.w2", 3e5),
    "clipped": ("untrained-flux2", "single_transformer_blocks.0.attn.to_out", 3e5),
}


@pytest.mark.parametrize("kind", LATE)
def test_a_later_overflow_is_done_again_the_safe_way(kind):
    model, layer, gain = LATE[kind]
    with pytest.warns(UserWarning, match="Update 3 overflowed in plain fp16"):
        half, _ = check_like_fp32(quick(model=model, lr=1e-6), GrowsAfter(2, layer, gain))
    assert not any("redraws" in line for line in half.metrics)


def test_a_resume_from_before_the_overflow_changes_over_at_the_same_update():
    model, layer, gain = LATE["not finite"]
    config = quick(model=model, lr=1e-6, precision="fp16", checkpoint_every=1, keep_checkpoints=4)
    straight = go(config.replace(out="straight"), GrowsAfter(2, layer, gain))
    stopped = go(config, GrowsAfter(2, layer, gain), stop_at(3))
    for step in (2, 3):  # as if it had been killed before it saved these
        (stopped.path / f"checkpoints/step-00000{step}").rename(f"lost-{step}")
    assert recorded(stopped) is True
    assert_identical(straight, go(config, GrowsAfter(2, layer, gain)))


def test_splitting_resuming_and_replaying_change_nothing(monkeypatch):
    config = quick(**scaled_copy("flux2"), precision="fp16", lr=1e-6, steps=5)
    straight = check_split(config, micro_batch=2, tolerance=2e-2)
    stopped = config.replace(out="stopped", micro_batch=3)
    go(stopped, stop_at(1))
    imitate_graphs(monkeypatch.setattr)
    resumed = go(stopped)
    assert status(resumed)["replays"] == 2
    assert_identical(straight, resumed)


def test_a_preview_that_overflows_is_drawn_the_safe_way():
    exact, half = (Loaded(quick(**scaled_copy("zimage"), precision=name)) for name in ("fp32", "fp16"))
    ours, wanted = (np.asarray(loaded.sample("a heart", 0, (32, 32), 2, 0.0), int) for loaded in (half, exact))
    assert abs(ours - wanted).max() <= 4 and half.components.is_plain_fp16


@pytest.mark.parametrize("model", ["klein", "zimage", "cogvideox"])
def test_the_plan_keeps_a_way_that_fits_a_t4_with_fp32_activations(model):
    plan = planned("T4", model)
    footprint, safe = MemoryEstimate(plan.method), plan.safe_placement
    assert fits(footprint, safe) and safe.quantize == plan.placement.quantize
    assert (
        footprint.activations(safe) > 1.3 * footprint.activations(plan.placement)
        or safe.micro_batching != plan.placement.micro_batching
    )
    assert "checked before the first preview" in plan.summary["fp16"]

"""A frozen denoiser in 8 bits."""

import subprocess
import sys

import pytest
import torch
from checks import check_split
from full_size_plans import planned
from helpers import ROOT, Loaded, distance, go, quick, saved, scaled_copy, stop_at
from internals import Int8Linear, main, make_plan
from pretend_t4 import ON_T4, check_on_t4
from torch.autograd.graph import saved_tensors_hooks

from diffusion_kit import Config, UserError


def test_a_layer_computes_with_its_rounded_weight_and_keeps_nothing_more():
    weight = torch.randn(8, 16, generator=torch.manual_seed(0)) * torch.logspace(-5, 1, 8)[:, None]
    layer, x, kept = Int8Linear(weight, None, torch.float32), torch.randn(3, 16, requires_grad=True), []
    assert ((layer.weight - weight).abs() <= weight.abs().amax(1, keepdim=True) / 253).all()
    with saved_tensors_hooks(kept.append, lambda _: None):
        answer = layer(x)
    exact = x @ layer.weight.T
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (answer, exact)))
    assert not kept and sum(tensor.nbytes for tensor in layer.state_dict().values()) == 8 * 16 + 8 * 4


@pytest.mark.parametrize("more", [{}, {"dora": True}, {"model": "untrained-krea2", "recompute_share": 1}])
def test_it_splits_alike_and_is_nearer_than_four_bits(more):
    config = quick(quantize=8, **more)
    eight, exact, four = check_split(config, 2), *(go(config.replace(quantize=q, out=str(q))) for q in (False, 4))
    assert 0 < distance(saved(eight), saved(exact)) < distance(saved(four), saved(exact)) / 2
    assert any(isinstance(layer, Int8Linear) for layer in Loaded(config).components.denoiser.modules())


def test_it_is_replayed_in_safe_fp16():
    config = quick(**ON_T4 | scaled_copy("zimage"), preview_prompts=["a heart"], quantize=8)
    run, exact = check_on_t4(config), go(config.replace(out="fp32", device="cpu"))
    assert "8-bit base" in make_plan(run.config).summary["Plan"]
    assert run.metrics[0]["grad_norm"] == pytest.approx(exact.metrics[0]["grad_norm"], rel=0.02)


def test_true_is_four_and_a_run_keeps_its_bits():
    first = go(quick(out=None, quantize=True), stop_at(1))
    assert go(quick(out=None, quantize=4)).path == first.path != go(quick(out=None, quantize="8", steps=1)).path
    assert go(quick(out=first.path, steps=5)).config.quantize == 4
    with pytest.raises(UserError, match="quantize: was"):
        go(quick(out=first.path, steps=6, quantize=8))
    with pytest.raises(UserError, match="8, 4 or false"):
        Config(quantize=16)
    assert main(["train", "--steps", "1", "--preview-every", "0", "--out", "flag", "--quantize", "8"]) == 0
    assert Config.load("flag/config.toml").quantize == 8


def test_the_plan_tries_eight_before_four():
    assert [planned(device, "flux").config.quantize for device in ("A100", "L4", "T4")] == [False, 8, 4]
    assert planned("bare T4", "zimage").config.quantize == 8


@pytest.mark.slow
def test_the_errors_on_real_weights(online):
    said = subprocess.check_output([sys.executable, ROOT / "benchmarks/quantized.py"], env=online, text=True)
    (eight, eight_out), (four, four_out) = (map(float, line.split()[1:]) for line in said.splitlines()[1:])
    assert eight < 0.015 and eight < four / 5 and eight_out < four_out / 5

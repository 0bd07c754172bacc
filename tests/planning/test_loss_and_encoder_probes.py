"""A user's loss and encoder are known by what they compute."""

import json
import shutil
from functools import partial

import pytest
import torch
from helpers import ROOT, dataset, quick, stop_at
from internals import make_plan
from torch import nn

from diffusion_kit import UserError, train
from diffusion_kit.data.dataset import ImageDataset


def squared(p, target, t):
    return (p - target).square().flatten(1).mean(1)


def through(helper):
    return lambda p, target, t: helper(p - target).flatten(1).mean(1)


def huber(p, target, t, delta=1.0):
    return nn.functional.huber_loss(p, target, reduction="none", delta=delta)


CHANGES = {
    "comparison": (lambda p, y, t: squared(p, y, t) * (t < 500), lambda p, y, t: squared(p, y, t) * (t > 500)),
    "one timestep": (lambda p, y, t: squared(p, y, t) * (t < 500), lambda p, y, t: squared(p, y, t) * (t <= 500)),
    "operands": (lambda p, y, t: (p - y).relu(), lambda p, y, t: (y - p).relu()),
    "tuple": (lambda p, y, t: (p - y).abs().mean((2, 3))[:, 0], lambda p, y, t: (p - y).abs().mean((1, 3))[:, 0]),
    "keyword": (lambda p, y, t: (p - y).abs().clamp(min=0.5), lambda p, y, t: (p - y).abs().clamp(max=0.5)),
    "helper": (through(lambda e: e.abs()), through(lambda e: e.square())),
    "threshold": (partial(huber, delta=0.1), partial(huber, delta=0.11)),
    "gradient": (lambda p, y, t: (p - y) * (p - y), lambda p, y, t: (p - y) * (p - y).detach()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_loss_is_another_run(change):
    before, after = CHANGES[change]
    config = quick(model="practice-sd", out=None, steps=2)
    run = train(config, [stop_at(1)], loss=before, progress=False)
    assert make_plan(config, loss=before).folder.path == run.path != make_plan(config, loss=after).folder.path
    with pytest.raises(UserError, match="`train`'s loss"):
        make_plan(run.config, loss=after)


def test_the_same_loss_in_other_words_is_the_same_run():
    config = quick(out=None, steps=2)
    run = train(config, [stop_at(1)], loss=squared, progress=False)
    assert train(config, loss=lambda p, y, t: (y - p) ** 2 * (1 + 1e-6), progress=False).path == run.path


@pytest.mark.parametrize(("model", "shape"), [("practice-sd", (4, 16, 8)), ("untrained-cogvideox", None)])
def test_a_loss_that_needs_the_real_shape(model, shape):
    settings = {"resolution": (32, 64)} if shape else {}
    seen = set()

    def loss(p, y, t):
        seen.add(p.shape[1])
        return (p - y).square() * torch.ones(shape or 1).expand(p.shape[1:])

    assert train(quick(model=model, steps=1, **settings), loss=loss, progress=False).state == "finished"
    assert len(seen) == 1


def test_a_run_of_format_2_with_a_loss_is_found_and_resumes():
    shutil.copytree(ROOT / "tests/released/with-loss", "runs")
    config = quick(model="practice-sd", out=None, rank=1, targets=["to_q"])
    assert make_plan(config, loss=lambda p, y, t: (p - y).abs()).saved is None
    steps = []
    run = train(config, [lambda trainer: steps.append(trainer.step)], loss=partial(huber, delta=0.1), progress=False)
    assert steps == [3, 4] and json.loads((run.path / "run.json").read_text())["loss_probe"]
    assert make_plan(config, loss=lambda p, y, t: huber(p, y, t, 0.1)).folder.path == run.path


def test_an_encoder_is_known_by_its_answers_even_if_it_samples():
    pictures, encoder, calls = ImageDataset(dataset(2), 32), nn.Conv2d(3, 1, 1), []

    def cached(test):
        calls.clear()
        pictures.cache("out", lambda x: calls.append(1) or test(encoder(x)) + 1e-3 * torch.rand(1), encoder)
        return pictures[0]["out"].round()

    assert torch.equal(cached(lambda y: y < 0), 1 - cached(lambda y: y > 0)) and len(calls) == 3
    cached(lambda y: ~(y <= 0))
    assert len(calls) == 1

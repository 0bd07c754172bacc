"""Replayed passes give the plain run's bits: on a GPU, and on a CPU under an imitation of a graph's rules."""

import copy
import warnings

import pytest
import torch
from cuda_on_cpu import imitate_graphs
from helpers import CASES, METHODS, assert_identical, dataset, denoiser, full, go, of_case, quick, status, stop_at
from internals import Family, Learner, LossScale, StableDiffusion3, replay
from torch import nn

from diffusion_kit import Run, train
from diffusion_kit.step import Step


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        imitate_graphs(monkeypatch.setattr)
    return request.param


def check_replayed(config, device, *callbacks, note=None):
    "Returns how many passes were replayed."
    config = config.replace(device=device, deterministic=True)
    with warnings.catch_warnings(action="ignore"):
        replayed = go(config, *callbacks)
        plain = go(config.replace(replay=False, out=f"{config.out}-plain"), *callbacks)
    notes = [text for text in status(replayed)["notes"] if "replayed" in text]
    assert len(notes) == bool(note) and all(note in text for text in notes), notes
    assert status(plain)["replays"] == 0
    assert_identical(replayed, plain)
    return status(replayed)["replays"]


@pytest.mark.parametrize("name", [*METHODS, *CASES])
def test_every_family_and_method(name, device):
    shared = {"steps": 3, "batch_size": 2, "micro_batch": 1, "preview_every": 2, "preview_prompts": ["a heart"]}
    assert check_replayed(of_case(name, **shared) if name in CASES else full(name, **shared), device) == 4


@pytest.mark.parametrize(
    "settings",
    [
        {
            "class_prompt": "a heart",
            "class_images": 2,
            "caption_dropout": 0.5,
            "validation_split": 0.2,
            "micro_batch": 2,
        },
        {"recompute_share": 0.5, "precision": "bf16"},
        {"quantize": True},
        {"dora": True, "model": "practice-sd"},
    ],
    ids=["prior and validation", "recomputing", "4 bits", "DoRA"],
)
def test_with_buckets_and(settings, device):
    pictures = {"data": dataset(5, sizes=[(32, 32), (64, 32)]), "buckets": True, "steps": 8, "validate_every": 4}
    assert check_replayed(full("lora", **pictures | settings), device) > 2


def test_an_overflow_in_a_replay_lowers_the_scale_that_the_next_one_reads(device, monkeypatch):
    keep = LossScale.keep

    def raising(self):
        self.value = 2.0**24 if self.state["_growth_tracker"] == 2 else self.value
        keep(self)

    monkeypatch.setattr(LossScale, "keep", raising)
    config = quick(precision="fp16", steps=5, batch_size=1, max_norm=0.01)
    assert check_replayed(config, device) > 3
    assert Run(config.out).metrics[3]["overflows"] > 0


def test_it_may_change_on_resume(device):
    config = full("lora", steps=8, device=device, deterministic=True)
    go(config, stop_at(4))
    assert_identical(go(config.replace(replay=False)), go(config.replace(out="straight")))


def test_a_stale_input_fails_the_same_check(device, monkeypatch):
    call = replay.Replay.__call__

    def stale(self, work, inputs, name):
        batch, factor = inputs
        return call(self, lambda own: work((own[0]._replace(noised=batch.noised), own[1])), inputs, name)

    monkeypatch.setattr(replay.Replay, "__call__", stale)
    with pytest.raises(AssertionError, match="the exports differ"):
        check_replayed(quick(steps=5), device)


def in_each_pass(monkeypatch, action):
    predict = StableDiffusion3.predict
    monkeypatch.setattr(StableDiffusion3, "predict", lambda self, *args: action(args[1]) or predict(self, *args))


def test_a_pass_that_waits_is_found_out_before_any_recording(device, monkeypatch):
    in_each_pass(monkeypatch, lambda noisy: noisy.sum().item() and None)
    assert check_replayed(quick(), device, note="a pass waits for the GPU") == 0


def test_a_recording_that_fails_is_done_plainly(monkeypatch):
    cuda = imitate_graphs(monkeypatch.setattr)
    cuda.set_sync_debug_mode = lambda mode: None  # so the warm-up sees nothing
    in_each_pass(monkeypatch, lambda noisy: noisy.sum().item() and None)
    assert check_replayed(quick(out="run"), "cpu", note="could not be recorded") == 0
    assert "restart the kernel" in status(Run("run"))["notes"][0]


@pytest.mark.parametrize("kind", ["module", "parameter"])
def test_a_hook_of_ones_own_runs_on_every_pass(kind, device):
    calls = []

    def add_hook(trainer):
        if trainer.step == 3 and kind == "module":
            denoiser(trainer).proj_out.register_forward_hook(
                lambda *_: calls.append(trainer.step) if torch.is_grad_enabled() else None
            )
        elif trainer.step == 3:
            next(iter(trainer.parameters.values())).register_hook(lambda _: calls.append(trainer.step))

    assert check_replayed(quick(steps=6), device, add_hook, note="hooks of your own") == 1
    assert calls == [3, 4, 5] * 2


@pytest.mark.parametrize("method", ["lora", "dreambooth"])
def test_a_callback_may_replace_weights_and_drop_gradients(method, device):
    def meddle(trainer):
        denoiser(trainer).zero_grad()
        if trainer.step == 3:
            for p in trainer.parameters.values():
                p.data = p.data * 0.9

    assert check_replayed(quick(method, steps=7, batch_size=1), device, meddle) > 0


def test_a_callback_may_change_the_adapters_strength(device):
    def weaken(trainer):
        if trainer.step == 4:
            denoiser(trainer).set_adapters("default", 0.5)

    assert check_replayed(quick(steps=8), device, weaken) == 4


@pytest.mark.parametrize("asked", [None, True])
def test_a_loss_of_ones_own_is_replayed_only_when_asked(asked, device):
    with warnings.catch_warnings(action="ignore"):
        run = train(quick(device=device, replay=asked), loss=lambda a, b, _: (a - b).abs(), progress=False)
    assert status(run)["replays"] == (2 if asked else 0)
    assert any("your loss" in note for note in status(run)["notes"]) != bool(asked)


def test_too_many_shapes(device, monkeypatch):
    monkeypatch.setattr(replay, "MOST_SHAPES", 1)
    config = quick(data=dataset(2, sizes=[(32, 32), (64, 32)]), buckets=True, batch_size=2)
    assert check_replayed(config, device, note="over 1 shapes") == 2


@pytest.fixture
def learners(monkeypatch):
    found, start = [], Learner.__init__
    monkeypatch.setattr(Learner, "__init__", lambda self, *args: start(self, *args) or found.append(self))
    return found


def holds_a_pool(learners):
    return learners and getattr(learners[-1].replay, "recordings", None)


def test_a_preview_that_has_no_room_beside_the_pool_is_drawn_without_it(device, monkeypatch, learners):
    denoise = Family.denoise
    monkeypatch.setattr(
        Family, "denoise", lambda *args: torch.empty(2**60) if holds_a_pool(learners) else denoise(*args)
    )
    config = quick(steps=6, preview_every=4, preview_prompts=["a heart"])
    assert check_replayed(config, device, note="too tight") == 2
    assert len(list(learners[0].writer.folder.parent.glob("previews/*/00.png"))) == 3


def test_out_of_memory_gives_up_the_pool_before_it_goes_down_the_ladder(device, monkeypatch, learners):
    def limit(noisy):
        if torch.is_grad_enabled() and len(learners[-1].metrics) >= 3 and (holds_a_pool(learners) or len(noisy) > 2):
            torch.empty(2**60)

    def move_the_weights(trainer):  # so that the next pass is not a replay, in which no Python would run
        if trainer.step == 3:
            denoiser(trainer).proj_out.bias.data = denoiser(trainer).proj_out.bias.data.clone()

    in_each_pass(monkeypatch, limit)
    assert check_replayed(quick(steps=5), device, move_the_weights, note="too tight") == 1
    assert learners[0].micro_batching.micro_batch == 2


def test_without_a_gpu_asking_for_it_gives_one_note():
    with pytest.warns(UserWarning, match="not replayed, because that needs a CUDA GPU") as caught:
        go(quick(replay=True, steps=1))
    assert len(caught) == 1


@pytest.mark.parametrize("fresh_function", [False, True])
def test_step_offers_it_and_never_replays_another_function(fresh_function, device):
    torch.manual_seed(0)
    first = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)).to(device)
    data, ran = torch.randn(6, 5, 4, device=device), []

    def train(model, on):
        step = Step(model, torch.optim.AdamW(model.parameters(), 0.1), max_grad_norm=0.1, replay=on)

        def loss_fn(rows, weight=1.0):
            ran.append(on)
            return (model(rows) - rows).square().mean(1) * weight

        functions = [(lambda rows, i=i: loss_fn(rows, i + 1.0)) if fresh_function else loss_fn for i in range(6)]
        return [step(rows, function, 3) for rows, function in zip(data, functions, strict=True)], list(
            model.parameters()
        )

    (results, weights), (expected, plain) = train(copy.deepcopy(first), True), train(first, False)
    assert results == expected and all(map(torch.equal, weights, plain))
    assert (ran.count(True), ran.count(False)) == (12 if fresh_function else 6, 12)

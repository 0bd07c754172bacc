"""The tests that every family must pass, with each of its methods."""

import pytest
from checks import check_export_is_the_trained_model, check_split
from helpers import (
    CASES,
    Loaded,
    assert_identical,
    clips,
    dataset,
    go,
    of_case,
    stop_at,
)
from internals import batches


def with_data(name, **changes):
    pictures = {
        "data": dataset(5, sizes=[(32, 32), (64, 32), (24, 48)]),
        "trigger": "sks heart",
        "caption_dropout": 0.3,
    }
    return of_case(name, **(clips() if name in ("cogvideox", "wan") else pictures) | changes)


@pytest.mark.parametrize("name", CASES)
def test_any_split_gives_the_same_weights(name):
    check_split(with_data(name, batch_size=5, noise_offset=0.05), micro_batch=2)


@pytest.mark.parametrize("name", CASES)
def test_a_resume_changes_no_bit(name):
    config = with_data(name)
    straight, watched = go(config), config.replace(out="stopped", preview_every=2, preview_prompts=["a heart"])
    assert go(watched, stop_at(3)).state == "stopped"
    assert_identical(straight, go(watched))


@pytest.mark.parametrize("name", CASES)
def test_stock_diffusers_loads_the_trained_model(name):
    check_export_is_the_trained_model(of_case(name, ema=False, max_norm=None, max_grad_norm=1, lr=3e-3))


@pytest.mark.parametrize(
    "name",
    ["sdxl-lora", "sdxl-dreambooth", "cogvideox", "flux2-dreambooth", "zimage-dreambooth", "flux", "krea2", "wan"],
)
def test_all_that_learns_gets_a_gradient(name):
    loaded = Loaded(of_case(name, batch_size=1))
    batches.losses(loaded.components, loaded.batch()).sum().backward()
    assert all(p.grad is not None for p in loaded.components.trainable().values())

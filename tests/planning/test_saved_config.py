"""What the user set stays apart from what was derived."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, assert_identical, dataset, go, picture, quick, stop_at
from internals import RUNTIME_BYTES, USABLE, describe_device, main, make_plan

from diffusion_kit import Config, Run, UserError


@pytest.mark.parametrize(("alpha", "expected"), [(None, 64), (16, 16)])
def test_an_automatic_alpha_follows_a_new_rank_and_a_chosen_one_stays(alpha, expected):
    run = go(quick(steps=1, alpha=alpha))
    assert (run.config.rank, run.config.alpha) == (16, 16)
    assert go(run.config.replace(rank=64, out="replaced")).config.alpha == expected
    assert main(["train", str(run.path / "config.toml"), "--rank", "64", "--out", "flags"]) == 0
    assert Run("flags").config.alpha == expected

    assigned = run.config
    assigned.rank, assigned.out = 64, "assigned"
    Path("edited.toml").write_text((run.path / "config.toml").read_text().replace("rank = 16", "rank = 64"))
    for config in (assigned, Config.load("edited.toml").replace(out="edited")):
        assert (make_plan(config).settings.rank, make_plan(config).settings.alpha) == (64, expected)


def test_every_automatic_value_is_worked_out_again_for_a_new_run():
    run = go(quick(steps=1, preview_every=None, preview_steps=1, data=dataset(2), prompt="a heart"))
    changes = {"model": "practice-sd", "resolution": (48, 32), "steps": 50, "prompt": "a toy", "out": "new"}
    fresh = quick(preview_every=None, preview_steps=1, data="photos", **changes)
    assert make_plan(run.config.replace(**changes)).config == make_plan(fresh).config


@pytest.mark.parametrize(("fixture", "alpha"), [("formats/1-lora", 2), ("released/runs/lora-*", 8)])
def test_in_format_1_an_alpha_equal_to_the_rank_counts_as_automatic(fixture, alpha):
    config = Config.load(next((ROOT / "tests").glob(f"{fixture}/config.toml")))
    assert make_plan(config.replace(rank=8, data="practice-subject", out="new")).settings.alpha == alpha


@pytest.mark.parametrize(("micro_batch", "expected"), [(None, 1), (3, 3)])
def test_resuming_on_a_smaller_device_plans_again(micro_batch, expected):
    run = go(quick(micro_batch=micro_batch), stop_at(1))
    assert run.config.micro_batch == 3
    small = describe_device("cpu", "a small one", (RUNTIME_BYTES + 2**20) / USABLE)
    assert make_plan(run.config, hardware=small).placement.micro_batching.micro_batch == expected


def test_a_choice_stays_one_through_a_resume_that_does_not_repeat_it():
    config = quick(alpha=16, lr=0.003)
    go(config, stop_at(1))
    run = go(config.replace(alpha=None, lr=None))
    settings = make_plan(run.config.replace(rank=4, out="new")).settings
    assert (settings.alpha, settings.lr) == (16, 0.003)


def test_a_run_on_relative_paths_resumes_from_its_own_config_anywhere(tiny_scorer):
    dataset(3)
    dataset(1, "more/photos")
    shutil.copytree(tiny_scorer, "scorer")
    config = quick(
        data=["photos/0.png", "photos/1.png", "photos/2.png", "more/photos/0.png"],
        exclude=["photos/0.png"],
        captions={"photos/1.png": "edited"},
        score=True,
        score_model="scorer",
        preview_every=4,
    )
    straight, stopped = go(config.replace(out="straight")), go(config, stop_at(2))
    os.chdir("more")
    assert_identical(go(stopped.config), straight)
    assert list(stopped.scores) == [0, 4]


def test_pictures_from_python_must_be_given_again():
    config = quick(data=[picture(0), picture(1)], prompt="a heart")
    run = go(config, stop_at(2))
    config.save("saved.toml")
    for lost in (run.config, run.config.replace(out="new"), Config.load("saved.toml")):
        with pytest.raises(UserError, match="PIL images.*Give them again"):
            go(lost)
    assert_identical(go(run.config.replace(data=config.data)), go(config.replace(out="straight")))


@pytest.mark.parametrize(
    ("shared", "idle"),
    [
        ({}, {"text_encoder_lr": 1e-5}),
        ({}, {"text_encoder_targets": ["fc1"]}),
        ({"timestep_sampling": "uniform"}, {"logit_mean": 1.0}),
    ],
)
def test_an_idle_setting_is_warned_of_and_renames_nothing(shared, idle):
    plain, plan = (make_plan(quick(out=None, **shared, **more)) for more in ({}, idle))
    assert plan.folder.path == plain.folder.path
    assert [note.split(":")[0] for note in plan.notes] == [f"`{next(iter(idle))}` is ignored"]

"""The runs that earlier releases stored are found by their configs, and go on."""

import shutil
from pathlib import Path

import pytest
from helpers import distance, go, saved
from internals import Form, Order, generator, make_plan, python_rng
from release import PINS, RELEASED, REREAD, STOPPED, THIRD, job, lay_out_inputs, lay_out_old_ways
from safetensors.torch import load_file

from diffusion_kit import Config, Run, UserError


@pytest.fixture(autouse=True)
def inputs(own_folders):
    lay_out_inputs()


def test_random_addresses_stay():
    order = Order([3, 1, 1, 2], [(8, 8), (8, 8), (16, 8), (16, 8)], 2, 0, "own")
    assert PINS["addresses"] == {
        "seed": generator(0, "own", 3, 1, 0).initial_seed(),
        "choice": python_rng(7, "own", 3, 1).random(),
        "order": "".join(str(order[position]) for position in range(21)),
    }


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_is_found_and_ends_where_it_would_have(name):
    shutil.copytree(RELEASED / "runs", "runs")
    halfway = saved(Run(Path("runs", PINS["names"][name])))
    steps = []
    run = go(job(STOPPED[name]).replace(cache_dir="cache"), lambda trainer: steps.append(trainer.step))
    assert (run.path.name, run.state, steps) == (PINS["names"][name], "finished", [3, 4])

    expected = load_file(RELEASED / f"finished/{name}.safetensors")
    assert distance(saved(run), expected) < 1e-3 * distance(expected, halfway)
    assert [line["loss"] for line in run.metrics] == pytest.approx(PINS["losses"][name], rel=1e-3)


@pytest.mark.parametrize("name", THIRD)
def test_a_run_of_the_third_release_is_found_and_keeps_its_defaults(name):
    shutil.copytree(RELEASED / "third", ".", dirs_exist_ok=True)
    before = Run(f"runs/{name}").config
    run = go(job(THIRD[name]))
    assert (run.path.name, run.state) == (name, "finished")
    assert (run.config.flip, run.config.token, run.config.name) == (before.flip, before.token, before.name)


def test_an_older_run_is_not_taken_for_one_with_other_captions_or_pictures():
    shutil.copytree(RELEASED / "runs", "runs")
    config, stored = job(STOPPED["sd3-tags"]), Path("runs", PINS["names"]["sd3-tags"]).absolute()
    assert make_plan(config).folder.path == stored != make_plan(config.replace(exclude=["0.png"])).folder.path
    Path("photos/0.txt").write_text("sks heart, edited")
    assert make_plan(config).folder.path != stored


def test_a_run_whose_files_now_read_differently_is_found_and_goes_on_with_a_warning():
    shutil.copytree(RELEASED / "runs", "runs")
    lay_out_old_ways()
    with pytest.warns(UserWarning, match="now read differently.*1000_heart/a.png"):
        run = go(job(REREAD))
    assert (run.path.name, run.state) == ("lora-c1b887f0", "finished")
    assert go(job(REREAD).replace(steps=5)).path == run.path
    Path("old-ways/0.txt").write_text("other\nwords\nnow")  # from here on it is held to its data again
    with pytest.raises(UserError, match="another caption"):
        go(run.config)


def test_a_remembered_form_opens_whole():
    shutil.copytree(RELEASED / "runs", "runs")
    assert Form(Config(model="practice-sd3"), "owner/real").config == Config(
        model="practice-sd3",
        data="photos/",
        rank=4,
        flip=False,
        resolution=(64, 32),
        preview_prompts=["a", "b, c"],
        captions={"0.png": "sks heart, edited"},
        exclude=["1.png"],
    )

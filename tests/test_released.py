"""What the first release named, cached, drew at random and stored still means the same."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import distance, go, saved
from release import NAMED, RELEASED, REREAD, STOPPED, job, lay_out_inputs, lay_out_old_ways
from safetensors.torch import load_file

from diffusion_kit import Config, Run, UserError
from diffusion_kit.data.pool import Order
from diffusion_kit.planning.plan import make_plan
from diffusion_kit.ui.form import Form
from diffusion_kit.utils.randomness import generator, python_rng

PINS = json.loads((RELEASED / "pins.json").read_text())


@pytest.fixture(autouse=True)
def inputs(own_folders):
    lay_out_inputs()


@pytest.mark.parametrize("name", NAMED)
def test_a_default_name_stays(name):
    assert make_plan(job(NAMED[name])).folder.path.name == PINS["other names"][name]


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
    keys = {path.parent.name + path.name[:6] for path in Path("cache").glob("tensors/*/*")}
    assert keys and keys <= set(PINS["cache"][name].split())


def test_a_run_whose_files_now_read_differently_is_found_and_goes_on_with_a_warning():
    shutil.copytree(RELEASED / "runs", "runs")
    lay_out_old_ways()
    with pytest.warns(UserWarning, match="now read differently.*1000_heart/a.png") as said:
        run = go(job(REREAD))
    assert (run.path.name, run.state) == ("lora-c1b887f0", "finished")
    assert any("began before `trigger`" in str(warning.message) for warning in said)
    assert "read differently" in json.loads((run.path / "run.json").read_text())["warnings"][0]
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

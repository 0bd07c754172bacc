"""A config without `out` stands for the run that does not differ from it."""

import pytest
from helpers import dataset, go, quick, stop_at
from internals import Lora, make_plan

from diffusion_kit import UserError, sweep

pytestmark = pytest.mark.filterwarnings("ignore")


def folder_of(config):
    return make_plan(config).folder.path


def test_a_run_is_found_under_any_folder_name_and_after_a_default_has_changed(monkeypatch):
    config = quick(out=None, steps=2)
    run = go(config, stop_at(1))
    moved = run.path.rename(run.path.with_name("mine"))
    monkeypatch.setitem(Lora.defaults, "weight_decay", 0.5)
    plan = make_plan(config)
    assert (plan.folder.path, plan.settings.weight_decay) == (moved, 1e-4)
    assert make_plan(config.replace(seed=1)).settings.weight_decay == 0.5


def test_a_choice_that_is_taken_out_is_another_run_unless_out_names_the_folder():
    run = go(quick(out=None, steps=1, lr=0.02))
    assert folder_of(quick(out=None, steps=1)) != run.path
    assert make_plan(quick(out=run.path, steps=2)).settings.lr == 0.02


def test_a_name_of_the_users_gets_its_own_folder():
    config = quick(out=None, steps=1, data=dataset(2))
    go(config)
    assert go(config.replace(name="mika")).path.name == "mika"
    assert folder_of(config.replace(name="mika", seed=1)).name.startswith("mika-")


def test_a_damaged_run_is_named_and_not_trained_again_beside_it():
    config = quick(out=None, steps=1)
    run = go(config)
    (run.path / "run.json").write_text("{")
    with pytest.raises(UserError, match="damaged"):
        make_plan(config)


def test_a_sweep_is_found_under_another_folder_name():
    config = quick(out=None, steps=3, batch_size=1)
    home = sweep(config, lr=[1e-3, 2e-3], rank=[2], progress=False).best.path.parent
    moved = home.rename(home.with_name("sweep-moved"))
    assert sweep(config, rank=[2], lr=[1e-3, 2e-3], progress=False).best.path.parent == moved
    assert len(list(moved.iterdir())) == 2
    assert sweep(config.replace(seed=1), lr=[1e-3, 2e-3], progress=False).best.path.parent != moved

"""`patience` ends a run as finished, at the same step however it was split or stopped, and exports the best one."""

import shutil

import pytest
from checks import check_same_run, reference
from helpers import assert_identical, checksum, go, quick, status, stop_at
from internals import Dashboard, RunFolder, exported_step

from diffusion_kit import UserError, train

LOSSES = {2: 0.9, 4: 0.5, 6: 0.6, 8: 0.4999, 10: 0.1}  # the fourth is no real gain


def scripted(trainer):
    if "val_loss" in trainer.record:
        trainer.record["val_loss"] = LOSSES.get(trainer.step, 1)


def patient(method="lora", **changes):
    checks = {"steps": 20, "patience": 2, "validate_every": 2, "validation_split": 0.2, "batch_size": 2}
    return quick(method, **checks | {"keep_checkpoints": 1, "checkpoint_every": 1} | changes)


def weights_file(run):
    return next((run.path / "export").rglob("*.safetensors"))


@pytest.mark.parametrize("method", ["lora", "dreambooth"])
def test_it_ends_as_finished_and_exports_the_best_step(method):
    config = patient(method, ema=True)
    run = go(config, scripted)
    assert (run.state, status(run)["phase"], run.step, run.kept_steps) == ("finished", "finished", 8, [4, 8])
    shorter = go(config.replace(steps=4, patience=None, out="shorter"))
    assert checksum(weights_file(run)) == checksum(weights_file(shorter))
    assert run.sample("a heart") == shorter.sample("a heart")
    assert run.export().parent == run.path / "export" and exported_step(run.export(ema=False).parent) == 4
    shutil.rmtree(run.path / "export")
    assert exported_step(run.export().parent) == 4 and run.state == "finished"
    with pytest.warns(UserWarning, match="finished, at step 8. To continue it, raise `patience`"):
        go(config, lambda trainer: 1 / 0)

    more = go(config.replace(patience=3), scripted)
    assert (more.state, more.step, exported_step(more.path / "export")) == ("finished", 16, 10)
    assert 4 in more.kept_steps


@pytest.mark.parametrize("stop", [3, 4, 7, 8])
def test_a_resume_ends_at_the_same_step_with_the_same_bits(stop):
    config = patient()
    go(config, scripted, stop_at(stop))
    assert_identical(go(config, scripted), go(config.replace(out="straight"), scripted))


def test_a_run_that_reaches_its_steps_exports_the_best_too():
    run = go(patient(steps=7), scripted)
    assert (run.state, run.step, exported_step(run.export().parent)) == ("finished", 7, 4)


def test_it_waits_for_the_warm_up_and_never_goes_by_the_training_loss():
    assert go(patient(lr=1e-9, warmup_steps=6)).step == 12
    with pytest.warns(UserWarning, match="patience"):
        assert go(patient(validation_split=0, lr=1e-9, steps=8)).step == 8


def test_likeness_comes_first_and_an_extra_preview_is_no_check(tiny_scorer):
    def ask(trainer):
        RunFolder(trainer.config.out).request("preview")

    scored = {"score": True, "preview_every": 3, "preview_prompts": ["a"], "preview_steps": 1, "lr": 1e-9}
    config = patient(**scored, score_model=tiny_scorer)
    go(config, ask, stop_at(9))  # which cuts the last check short
    run = go(config)
    assert (run.state, run.step, exported_step(run.export().parent)) == ("finished", 9, 9) and len(run.scores) == 10
    with pytest.warns(match="could not be loaded"):
        assert go(patient(**scored, score_model="nowhere")).step == 6  # by the held-out loss instead


def test_without_it_the_dashboard_says_when_the_score_is_flat():
    def shown(steps):
        run = go(patient(patience=None, lr=1e-9, validate_every=1, steps=steps))
        return Dashboard(run.path).show().verdict.value

    assert "held-out loss has hardly moved" in shown(5)


def test_a_child_has_patience_of_its_own_and_steps_cannot_be_lowered():
    parent = go(patient(), scripted)
    assert go(patient(start_from=parent.path), scripted).step == 14
    with pytest.raises(UserError, match="already done 8"):
        go(parent.config.replace(steps=6))


@pytest.mark.slow
@pytest.mark.parametrize("deepspeed", [None, pytest.param("zero3", marks=pytest.mark.long)])
def test_two_processes_end_at_the_same_step_also_with_preserve(deepspeed):
    config = patient(lr=1e-5, patience=1, preserve="heart", noise_range=(0.2, 1), batch_size=3)
    alone, start = reference(config)
    run = train(config.replace(processes=2, deepspeed=deepspeed), progress=False)
    assert run.step == alone.step < 20 and exported_step(run.export().parent) == exported_step(alone.export().parent)
    check_same_run(run, alone, start)

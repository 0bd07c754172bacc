"""A sweep stops the worse half twice, and each trial is the run that its config gives alone."""

import os
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import distance, go, quick, saved, scaled_copy, status
from internals import Learner, NotFinite, compare, main, make_trials, sweep_table

from diffusion_kit import Config, UserError, sweep, train

RATES = [1e-6, 3e-3, 1e-3, 1e-5]


def small(**changes):
    return quick(**{"steps": 6, "batch_size": 2} | changes)


@pytest.fixture
def updates(monkeypatch):
    "Each is noted as its rate and number. `interrupt_at` is how many may be done before a Ctrl-C."

    class Updates(list):
        interrupt_at = None

    done, update = Updates(), Learner.update

    def noting(self):
        update(self)
        done.append((self.settings.lr, len(self.metrics)))
        if len(done) == done.interrupt_at:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(Learner, "update", noting)
    return done


def assert_each_is_its_own_run(runs):
    for run in runs:
        alone = go(run.config.replace(out=f"{run.path}-alone"), lambda t, end=run.step: t.step == end and t.stop())
        assert distance(saved(run), saved(alone)) == 0
        assert [line["loss"] for line in run.metrics] == [line["loss"] for line in alone.metrics]


def test_it_halves_twice_with_one_load_and_finds_the_rate(loads, capsys):
    result = sweep(small(lr_schedule="cosine"), lr=np.array(RATES), progress=False)
    assert loads.count("transformer") == loads.count("vae") == 1
    assert [(run.config.lr, run.step) for run in result.runs] == [(1e-6, 2), (3e-3, 6), (1e-3, 4), (1e-5, 2)]
    assert (result.best.path.name, result.best.state, result.ranked_by) == (
        "lr-0.003",
        "finished",
        "loss at fixed noise",
    )
    assert "The best is lr=0.003" in result.verdict and "58%" in result.verdict
    assert_each_is_its_own_run(result.runs)
    assert main(["runs"]) == 2 and main(["runs", "."]) == 0 and "loss at fixed noise 0." in capsys.readouterr().out


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "dreambooth"},
        {"method": "textual_inversion", "validation_split": 0.2},
        {"quantize": True, "train_text_encoder": True, "dora": True, "gradient_checkpointing": True},
        {"precision": "fp16"},
    ],
    ids=str,
)
def test_a_shared_model_keeps_nothing_of_the_trial_before(settings):
    model = scaled_copy("zimage") if "precision" in settings else {}
    result = sweep(small(steps=3, **settings | model), lr=[1e-3, 1e-4], progress=False)
    assert (result.ranked_by == "held-out loss") == ("validation_split" in settings)
    assert not model or status(result.best)["plan"]["Plan"].startswith("safe fp16")
    assert_each_is_its_own_run(result.runs)


@pytest.mark.parametrize("interrupt_at", [1, 4, 10])
def test_an_interrupted_sweep_resumes_and_repeats_nothing(updates, interrupt_at, tiny_scorer):
    scoring = {"score": True, "score_model": tiny_scorer, "preview_every": None, "preview_prompts": ["a heart"]}
    config = small(**scoring, out=None, preview_steps=1)
    straight = sweep(config.replace(out="straight"), lr=[1e-5, 1e-2], rank=[2], progress=False)
    expected, updates.interrupt_at = list(updates), min(interrupt_at, len(updates))
    updates.clear()
    stopped = sweep(config, lr=[1e-5, 1e-2], rank=[2], progress=False)
    assert not stopped.is_finished and "again to resume" in stopped.verdict
    for _ in range(2):
        result = sweep(config, lr=[1e-5, 1e-2], rank=[2], progress=False)
        assert (result.table, result.ranked_by, updates) == (straight.table, "likeness", expected)
    assert distance(saved(result.best), saved(straight.best)) == 0 and list(result.best.scores) == [0, 2, 4, 6]


def test_a_trial_that_diverges_just_loses(updates):
    config = small(max_grad_norm=0, optimizer="prodigy")
    result = sweep(config, lr=[1e30, 1e-3], progress=False)
    assert result.best.config.lr == 1e-3 and "diverged" in result.table and result.runs[0].state == "failed"
    updates.clear()
    assert sweep(config, lr=[1e30, 1e-3], progress=False).table == result.table and not updates
    with pytest.raises(UserError, match="No trial has a score"):
        sweep(small(max_grad_norm=0, optimizer="prodigy"), lr=[1e30, 1e31], progress=False)


def test_a_trial_that_patience_ends_stays_in_with_its_best_score():
    result = sweep(
        small(steps=12, patience=1, validate_every=1, validation_split=0.2), lr=[1e-9, 1e-10], progress=False
    )
    assert [(run.state, run.step) for run in result.runs] == [("finished", 2)] * 2 and result.is_finished


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "at least two"),
        ({"lr": 1e-3}, "Give a list"),
        ({"lr": [1e-3, "0.001"]}, "twice"),
        ({"lr": [1e-3, -1]}, "`lr` cannot be -1"),
        ({"ranks": [1, 2]}, "Did you mean `rank`"),
        ({"steps": [1, 2]}, "cannot be swept"),
        ({"noise_offset": [0, 0.1]}, "Turn `score` on"),
        ({"targets": [["to_q"], ["nothing"]]}, "`nothing` matches no"),
    ],
)
def test_a_mistake_is_found_before_anything_is_written(values, message):
    with pytest.raises(UserError, match=message):
        sweep(small(out="sweep"), **values)
    assert not Path("sweep").exists()


def test_the_command(capsys):
    small(steps=3, out="sweep").save("job.toml")
    flags = ["--lr", "1e-5,1e-3", "--flip", "--seed", "3", "--dora", "false", "true", "job.toml"]
    assert main(["sweep", *flags]) == 0
    assert "The best is lr=0.001" in capsys.readouterr().out and len(list(Path("sweep").iterdir())) == 4
    config = Config.load("sweep/lr-1e-05_dora-True/config.toml")
    assert (config.lr, config.dora, config.flip, config.seed) == (1e-5, True, True, 3)
    assert main(["sweep", *flags, "--steps", "9"]) == 2 and "another length" in capsys.readouterr().err


def test_a_notebook_gets_one_table_and_a_verdict_and_compares_them_all(monkeypatch):
    shown = []
    monkeypatch.setattr("diffusion_kit.training.sweep.in_notebook", lambda: True)
    handle = SimpleNamespace(update=lambda thing, **_: shown.__setitem__(0, thing))
    monkeypatch.setattr(sweep_table, "display", lambda thing, **_: shown.append(thing) or handle)
    config = small(steps=3, preview_every=None, preview_prompts=["a"], preview_steps=1)
    result = sweep(config, prior_weight=[1], lr=RATES[:3])
    verdict, table = shown
    charts, *rows = [child.value for child in table.children[:4]]
    assert all("<img" in row for row in rows) and ">best<" in rows[1] and "The best is" in verdict["text/plain"]
    assert charts.rpartition("<svg")[2].count("<polyline") == 3

    first, second, _ = result.runs
    for view, count in [
        (compare(result.runs), 3),
        (compare(*result.runs, steps=[1, 2, None]), 3),
        (compare(first=first, second=second, steps=(1, 2)), 2),
    ]:
        assert view.children[-2].value.count("<img") == count


def test_if_the_last_one_standing_diverges_the_runner_up_goes_on(monkeypatch):
    update = Learner.update

    def failing(self):
        if (self.settings.lr, len(self.metrics)) == (3e-3, 5):
            raise NotFinite("It has diverged.")
        update(self)

    monkeypatch.setattr(Learner, "update", failing)
    result = sweep(small(), lr=RATES, progress=False)
    assert (result.best.config.lr, result.best.state, result.runs[1].state) == (1e-3, "finished", "failed")


def test_other_runs_change_no_trials_length():
    parent = go(small(steps=3, out=None, lr=1e-3))
    assert [trial.steps for trial in make_trials(small(steps=None, out=None), {"lr": [1e-3, 2e-3]})] == [400, 400]
    result = sweep(small(start_from=parent.path), lr=[1e-6, 3e-3], progress=False)
    assert [run.step for run in result.runs] == [4, 6]


def test_a_sweep_takes_a_loss_and_callbacks_as_train_does():
    def absolute(prediction, target, timesteps):
        return (prediction - target).abs()

    config, steps = quick(steps=3), []
    result = sweep(config, [lambda trainer: steps.append(trainer.step)], loss=absolute, lr=[1e-3, 2e-3], progress=False)
    alone = train(config.replace(lr=result.best.config.lr, out="alone"), loss=absolute, progress=False)
    assert steps == [1, 1, 2, 3] and distance(saved(result.best), saved(alone)) == 0


def test_the_order_of_the_swept_settings_does_not_matter():
    config = quick(steps=3)
    first = sweep(config, lr=[1e-3, 2e-3], rank=[2], progress=False)
    again = sweep(config, [pytest.fail], rank=[2], lr=[1e-3, 2e-3], progress=False)
    assert [run.path for run in again.runs] == [run.path for run in first.runs]


def test_turning_score_on_does_not_start_a_finished_sweep_again(updates, tiny_scorer):
    config = small(out=None, steps=3, preview_every=None, preview_prompts=["a"], preview_steps=1)
    first = sweep(config, lr=RATES[:2], progress=False)
    updates.clear()
    with pytest.warns(UserWarning, match="began with `score` off"):
        again = sweep(config.replace(score=True, score_model=tiny_scorer), lr=RATES[:2], progress=False)
    assert again.best.path == first.best.path and not updates

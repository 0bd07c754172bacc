"""One judge chooses the step, for the export and `recommend` alike, however the run was split."""

import json

import pytest
from helpers import assert_identical, cli, dataset, go, quick, status, stop_at
from internals import Previews, RunFolder, Scorer, exported_step, judge, make_plan
from PIL import Image

from diffusion_kit import Run

GOOD = {"likeness": 0.5, "following": 1.0, "copies": [None], "own_likeness": 0.6, "is_subject": True, "drawing": {}}
UNTRAINED = GOOD | {"likeness": 0.1}


@pytest.fixture
def scripted(monkeypatch, tiny_scorer):
    "Makes the config of a run whose previews get the given scores, from step 1 on."
    drawn, draw = [], Previews.draw
    monkeypatch.setattr(Previews, "draw", lambda self, step, *rest: drawn.append(step) or draw(self, step, *rest))

    def config(*changes, method="lora", **settings):
        scores = [UNTRAINED, *(GOOD | change for change in changes)]
        monkeypatch.setattr(Scorer, "__call__", lambda *_: scores[drawn[-1]])
        previews = {"preview_every": 1, "preview_steps": 1, "preview_prompts": ["sks heart"], "batch_size": 2}
        return quick(method, steps=len(changes), score=True, score_model=tiny_scorer, **previews | settings)

    return config


@pytest.mark.parametrize(
    ("changes", "step", "is_good", "words"),
    [
        ([{"likeness": 0.3}, {}, {"likeness": 0.48}], 3, True, "Step 3 is good"),
        ([{}, {"likeness": 0.7, "following": 0.2}], 1, True, "overtrained, and prompts are often ignored"),
        ([{}, {"likeness": 0.7, "copies": ["0.png"]}], 1, True, "nearly copies 0.png"),
        ([{"following": 0.7}], 1, False, "prompts have lost effect"),
        ([{"likeness": 0.2}], 1, False, "only partly learned"),
        ([{"likeness": 0.13}, {"likeness": 0.05}], 2, None, "cannot tell"),
        ([{"is_subject": False}, {"likeness": 0.2, "is_subject": False}], 2, None, "cannot tell"),
        ([{"subjects": {"a": {"a": 0.4, "b": 0.5}}}], 1, False, "“a” looks more like “b”"),
        ([{"class_likeness": 0.5, "drift": 0.4}], 1, True, "class word now draws your subject"),
    ],
)
def test_the_verdict(scripted, monkeypatch, changes, step, is_good, words):
    monkeypatch.setitem(UNTRAINED, "is_subject", changes[0].get("is_subject", True))
    run = go(scripted(*changes))
    verdict = judge(RunFolder(run.path))
    assert (verdict.step, verdict.is_good) == (step, is_good) and words in str(verdict)
    assert run.recommend()[0] == exported_step(run.export().parent) == step


@pytest.mark.parametrize("method", ["lora", "dreambooth"])
def test_the_best_step_is_kept_and_chosen_after_any_split_or_resume(scripted, method):
    config = scripted({"likeness": 0.3}, {}, {"following": 0.3}, {"following": 0.1}, method=method)
    config = config.replace(checkpoint_every=3, keep_checkpoints=1)
    straight = go(config.replace(out="straight"))
    go(config, stop_at(2))
    go(config, stop_at(3))
    assert_identical(go(config), straight)
    split = go(config.replace(out="split", micro_batch=1))
    assert [run.recommend()[0] for run in (straight, Run(config.out), split)] == [2, 2, 2]
    assert straight.sample("a heart", steps=1) == straight.sample("a heart", steps=1, step=2)


def test_a_run_that_copies_is_not_told_to_train_longer(scripted):
    assert "more `steps`" in go(scripted({"likeness": 0.3}, {})).recommend()[1]
    assert "more `steps`" not in go(scripted({"likeness": 0.3}, {"likeness": 0.9, "copies": ["0.png"]})).recommend()[1]


def test_a_small_preview_is_compared_with_the_photo_at_its_own_size(tiny_scorer):
    plan = make_plan(quick(data=dataset(1, sizes=[(256, 256)]), score=True, score_model=tiny_scorer))
    scorer, seen = Scorer(plan.settings, plan.dataset), []
    describe, small = scorer.describe, Image.open("photos/0.png").resize((32, 32))
    scorer.describe = lambda picture: seen.append(picture.size) or describe(picture)
    assert scorer.copied(small, describe(small)) == "0.png" and seen == [(32, 32)]


def test_a_child_starts_from_its_parents_result(scripted):
    parent = go(scripted({}, {"following": 0.1}))
    child = go(quick(start_from=parent.path, steps=3, batch_size=2))
    assert json.loads((child.path / "run.json").read_text())["parent"]["step"] == 1


def test_a_style_is_not_judged_by_likeness(scripted):
    run = go(scripted({}, {"likeness": 0.2}, template="style"))
    assert run.recommend()[0] == 2 and "validation_split" in run.recommend()[1]


def test_training_goes_on_without_the_scorer():
    with pytest.warns(UserWarning, match="could not be loaded"):
        run = go(quick(steps=1, preview_every=1, score=True, score_model="nowhere"))
    assert (run.state, run.scores) == ("finished", {}) and status(run)["scorer_error"] in str(
        judge(RunFolder(run.path))
    )


def test_the_report_stands_alone_and_follows_a_live_run(scripted):
    pages = []
    config = scripted({}, {"following": 0.1}, preview_prompts=["<b>sks</b> heart"])
    run = go(config, lambda trainer: pages.append((RunFolder(config.out).report_file).read_text("utf-8")))
    page = run.report().read_text("utf-8")
    assert "reload()" in pages[-1] and "Step 1 is good" in pages[-1] and "reload()" not in page
    assert page.count("data:image") >= 3 and "<b>sks" not in page and 'src="http' not in page
    printed = cli("report", run.path).stdout
    assert run.recommend()[1] in printed and str(run.report()) in printed

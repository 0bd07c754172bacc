"""`check`, the form and the trainer read the same data and give the same warnings."""

import json

import pytest
from helpers import clips, dataset, go, quick
from internals import Reviewer, main, make_plan

from diffusion_kit import Config


def checked(config, capsys):
    config.save("job.toml")
    main(["check", "job.toml", "--json"])
    return {item["path"]: item["caption"] for item in json.loads(capsys.readouterr().out)["items"]}


def test_check_follows_a_configs_edits(capsys):
    first, second, third = sorted(item.path for item in make_plan(quick(data=dataset(3))).dataset.pool.items)
    config = quick(data="photos", exclude=[first], captions={second: "sks heart, edited"})
    assert checked(config, capsys) == {item.path: item.caption for item in make_plan(config).dataset.pool.items}
    assert checked(config, capsys).keys() == {second, third}


def test_check_follows_a_configs_model(capsys):
    clips()
    dataset(5, folder="clips")
    config = Config(model="untrained-wan", data="clips", prompt="sks heart")
    assert checked(config, capsys).keys() == {item.path for item in make_plan(config).dataset.pool.items}


def test_the_form_inherits_from_a_parent_and_keeps_the_planners_warnings():
    parent = go(quick(rank=3, lr=2e-3))
    config = Config(model=parent.config.model, start_from=parent.path, steps=9, lr=1e-3)
    review, plan = Reviewer()(config.model_dump(exclude_unset=True)), make_plan(config)
    assert review.automatic["rank"] == plan.settings.rank == 3
    assert plan.problems and all(str(problem) in review.notes[problem.setting] for problem in plan.problems)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "textual_inversion", "token": "<x>"},
        {"trigger": "zwx", "buckets": False},
        {"model": "untrained-flux2", "trigger": "zwx"},
    ],
)
def test_check_gives_the_planners_captions_and_warnings(settings, capsys):
    config = quick(**settings, data=dataset(2, sizes=[(32, 128)], caption="[trigger] on grass {}" + ", far" * 80))
    config.save("job.toml")
    assert main(["check", "job.toml", "--json"]) == 0
    report, plan = json.loads(capsys.readouterr().out), make_plan(config)
    assert {item["caption"] for item in report["items"]} == plan.dataset.pool.texts()
    assert {problem["message"] for problem in report["problems"]} == {each.message for each in plan.dataset.problems}


def test_a_subsets_augmentation_stays_out_of_the_held_out_loss():
    subset = {"data": dataset(4), "flip": True, "caption_dropout": 1.0, "resolution": "32x32"}
    held_out = make_plan(quick(subsets=[subset], validation_split=0.5)).dataset.validation
    samples = [held_out.draw(0, number) for number in range(8)]
    assert not any(sample.flip for sample in samples) and {sample.caption for sample in samples} == {
        samples[0].item.caption
    }


def test_the_form_counts_epochs_as_the_planner_does():
    config = quick(data=dataset(4), steps=None, epochs=10, validation_split=0.5, batch_size=1)
    assert (
        Reviewer()(config.model_dump(exclude_unset=True)).automatic["steps"] == make_plan(config).settings.steps == 20
    )


def test_a_subsets_trigger_stands_for_the_token_in_prompts_too():
    method = make_plan(quick("textual_inversion", subsets=[{"data": dataset(1), "trigger": "mika_red"}])).method
    assert method.read_prompt("mika_red on sand") == f"{method.token} on sand"

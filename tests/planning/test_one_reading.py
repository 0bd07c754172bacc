"""`check`, the form and the trainer read the same data and give the same warnings."""

import json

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

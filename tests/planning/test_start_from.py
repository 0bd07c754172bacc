"""A run that goes on from another, and a property: every export is the model that it names."""

import shutil

import pytest
from checks import outputs
from conftest import edit_json
from helpers import ROOT, OnStart, dataset, go, quick
from hypothesis import event, given, settings
from hypothesis import strategies as st
from internals import chosen, make_plan

from diffusion_kit import Config, UserError, train


def test_a_default_that_was_given_is_a_choice_in_python_and_in_a_file():
    parent = go(quick(dora=True, rank=2, steps=1))
    child = quick(start_from=parent.path, steps=2)
    child.save("unset.toml")
    child.replace(dora=False).save("off.toml")
    for config in (child, Config.load("unset.toml")):
        assert make_plan(config).settings.dora
    for config in (child.replace(dora=False), Config.load("off.toml")):
        with pytest.raises(UserError, match="dora: was True, now False"):
            make_plan(config)
    assert "dora" not in chosen(Config.load(ROOT / "tests/formats/2-lora/config.toml"))


def test_a_child_pools_as_its_oldest_ancestor_did():
    config = quick(model="untrained-sdxl", token="<n>", token_lr=0.01, steps=1)
    runs = [go(config)]
    edit_json(runs[0].path / "run.json", format=3, began_in=1)
    file = runs[0].path / "config.toml"
    file.write_text(file.read_text().replace("format = 4", "format = 3"))
    for steps in (2, 3):
        runs.append(go(config.replace(start_from=runs[-1].path, steps=steps, out=f"child-{steps}")))
    assert len({run.sample("a <n> on red", step=1)[0].tobytes() for run in runs[:2]}) == 1
    assert not any("eos_token_id" in run.load_code() for run in runs)


@pytest.mark.parametrize("out", ["child", None])
def test_a_parent_is_known_by_its_content(out):
    first, other = go(quick(out="x/run", steps=1)), go(quick(out="y/run", steps=1, seed=5))
    config = quick(start_from=first.path, steps=2, out=out)
    child = go(config)
    with pytest.raises(UserError, match="does not hold that run"):
        make_plan(config.replace(start_from=other.path, out=child.path))
    go(first.config.replace(steps=3, keep_checkpoints=1))
    moved = config.replace(start_from=first.path.rename("best"))
    assert make_plan(moved).folder.path == child.path
    shutil.rmtree("best")
    assert make_plan(config).folder.path == child.path


def test_nothing_untrained_is_exported():
    with pytest.raises(UserError, match="rate of 0"):
        go(quick(steps=1, warmup_steps=1))
    with pytest.raises(UserError, match="Nothing was learned by step 1"):
        go(quick(steps=2, warmup_steps=1, checkpoint_every=1)).export(step=1)
    with pytest.raises(UserError, match="Nothing was learned by step 2"):
        train(quick(steps=2), loss=lambda prediction, target, _: 0 * prediction, progress=False)


WATCHING = {
    "ema": st.booleans(),
    "warmup_steps": st.sampled_from([0, 1]),
    "preview_every": st.sampled_from([0, 1]),
    "keep_checkpoints": st.sampled_from([1, 5]),
}
SHAPING = {
    "train_text_encoder": st.booleans(),
    "dora": st.booleans(),
    "rank": st.sampled_from([1, 2]),
    "alpha": st.sampled_from([1, 4]),
    "max_norm": st.just(0.01),
    "token_lr": st.just(0.01),
}
JOBS = [
    ("lora", "practice-sd"),
    ("lora", "practice-sd3"),
    ("lora", "untrained-sdxl"),
    ("lora", "untrained-flux2"),
    ("lora", "untrained-ddpm"),
    ("dreambooth", "practice-sd"),
    ("textual_inversion", "practice-sd"),
]


def recorded_run(config):
    "The run; and by step, what its models answer with their own weights and with an average that is made here."
    answers, average = {}, {}

    def record(trainer):
        answers[trainer.step, False] = outputs(trainer.models)
        own = {name: p.data for name, p in trainer.parameters.items()}
        share = trainer.step ** (-2 / 3) if average else 1
        for name, p in trainer.parameters.items():
            p.data = average[name] = average.get(name, p.data).lerp(p.data, share)
        answers[trainer.step, True] = outputs(trainer.models)
        for name, p in trainer.parameters.items():
            p.data = own[name]

    return go(config, OnStart(record), record), answers


def check_exports(run, answers, untrained):
    for step in run.kept_steps:
        try:
            code = run.load_code(step)
        except UserError as error:
            assert "Nothing was learned" in str(error) and step == 1 and not run.metrics[0]["lr"]
            continue
        names = {}
        exec(code.rpartition("\n")[0], names)  # all but the drawing
        wanted = answers[step, run.config.ema]
        loaded = outputs({name: getattr(names["pipe"], name) for name in wanted})
        error, change = (sum((side[name] - wanted[name]).norm() for name in wanted) for side in (loaded, untrained))
        assert error < 0.01 * change, (step, run.config)


@pytest.mark.slow
@settings(max_examples=20)
@given(
    job=st.sampled_from(JOBS),
    first=st.fixed_dictionaries(WATCHING, optional=SHAPING),
    second=st.fixed_dictionaries(WATCHING, optional={"dora": st.booleans(), "lr": st.just(0.003)}),
)
def test_every_export_is_the_model_that_it_names(job, first, second):
    method, model = job
    shared = {"model": model, "data": dataset(2), "lr": 0.002, "batch_size": 1, "checkpoint_every": 1}
    shared |= {"preview_steps": 1, "preview_prompts": ["a"]}
    try:
        parent, answers = recorded_run(quick(method, **shared | first, steps=2))
        untrained = answers[0, False]
        check_exports(parent, answers, untrained)
        # A child that has an average takes over its parent's, which the one that is made here would not know.
        second |= {"ema": second["ema"] and not first["ema"]}
        check_exports(*recorded_run(quick(method, **shared | second, steps=4, start_from=parent.path)), untrained)
    except UserError as error:
        event(f"refused: {str(error)[:40]}")
        assert any(name in str(error) for name in {*first, *second})

"""Default previews test what was learned, and the default length follows the data."""

import shutil

import pytest
from helpers import dataset, go, quick
from internals import COLOURS, SUBJECT, Thing, make_plan

from diffusion_kit import Config, UserError, practice_path, score
from diffusion_kit.data.images import load_image


@pytest.fixture
def real():
    "A model that is not known as a toy."
    return shutil.copytree(practice_path("practice-sd"), "a-real-model")


def settings(model, count, **changes):
    return make_plan(Config(model=model, data=dataset(count, f"{count}-photos"), **changes)).settings


def test_previews_leave_the_captions_behind(real):
    plan = make_plan(Config(model=real, data=dataset(3)))
    assert plan.settings.score and len(plan.dataset.preview_prompts) == 3
    assert all("sks heart" in prompt and "number" not in prompt for prompt in plan.dataset.preview_prompts)
    styled = make_plan(Config(model=real, data="photos", template="style", trigger="zwx")).dataset.preview_prompts
    assert all("zwx" in prompt and "heart" not in prompt for prompt in styled)


def test_each_trigger_is_previewed_from_one_seed_beside_its_class_word():
    subsets = [{"data": dataset(2, word, caption=None), "trigger": f"{word} heart"} for word in ("sks", "ohwx")]
    run = go(quick(subsets=subsets, steps=1, preview_every=1))
    prompts = run.config.preview_prompts
    assert [sum(word in prompt for prompt in prompts) for word in ("sks", "ohwx")] == [len(prompts) // 2] * 2
    assert (run.path / "previews/step-000001/class.png").exists()
    again = run.sample(prompts[-1], seed=run.config.seed, steps=run.config.preview_steps)[0]
    assert again.tobytes() == load_image(run.previews[1][-1]).tobytes()


def test_the_length_grows_with_the_distinct_pictures(real):
    lengths = [settings(real, count, batch_size=1).steps for count in (4, 16, 64)]
    assert lengths == [500, 1000, 2000]
    assert settings(real, 4, batch_size=2, micro_batch=1, precision="bf16").steps == 260
    repeated = Config(model=real, subsets=[{"data": "4-photos", "repeats": 200}], batch_size=1)
    assert make_plan(repeated).settings.steps == 2 * 4 * 200


def test_a_child_trains_further_by_itself(real):
    parent = go(quick(model=real, data=dataset(4), steps=2, batch_size=1, score=False))
    assert make_plan(Config(model=real, data="photos", batch_size=1, start_from=parent.path)).settings.steps == 502


def test_score_takes_any_pictures_and_sees_colour(tiny_scorer):
    path = next(practice_path("practice-subject").glob("*.png"))
    recoloured = Thing("heart", COLOURS["yellow"], COLOURS["purple"])
    pictures = [thing.draw(COLOURS["gray"]) for thing in (SUBJECT, recoloured)]
    own, moved, other = score([path, *pictures], "practice-subject", model=tiny_scorer)
    assert min(own, moved) > 2 * other
    with pytest.raises(UserError, match="could not be loaded"):
        score(path, "practice-subject", model="nowhere")

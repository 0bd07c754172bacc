"""Folders with settings of their own, and edits with several references."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from checks import base_pipeline, check_split
from helpers import Loaded, assert_identical, distance, given_to, go, picture, quick, samples_of, saved, stop_at
from internals import Form, Gallery, main, make_plan
from safetensors import safe_open
from torch.utils.data import DataLoader

from diffusion_kit import Config, UserError, check
from diffusion_kit.data.dataset import ImageDataset
from diffusion_kit.data.images import load_image

RED = {"data": "red", "trigger": "mika_red", "repeats": 3}
BLUE = {"data": "blue", "trigger": "mika_blue", "prompt": "a woman, standing"}


def folder(name, seeds, caption=None, size=(32, 32)):
    Path(name).mkdir(parents=True)
    for number, seed in enumerate(seeds):
        picture(seed, size).save(f"{name}/{number}.png")
        if caption:
            Path(f"{name}/{number}.txt").write_text(caption)


@pytest.fixture(autouse=True)
def outfits(own_folders):
    folder("red", [0, 1], "coat, hat, outdoors")
    folder("blue", [2, 3, 4])


def test_two_outfits_give_the_weights_of_typed_captions_and_folder_names():
    folder("typed/3_red", [0, 1], "mika_red, coat, hat, outdoors")
    folder("typed/blue", [2, 3, 4], "mika_blue, a woman, standing")
    settings = {"steps": None, "epochs": 2, "shuffle_tags": True, "caption_dropout": 0.3, "flip": True}
    typed = go(quick(data="typed", **settings))
    run = go(quick(subsets=[RED, BLUE], **settings, preview_every=99))
    assert run.step == 6 and distance(saved(run), saved(typed)) == 0

    assert run.config.preview_prompts[::4] == [f"a photo of mika_{c} on a yellow background" for c in ("blue", "red")]
    card = (run.path / "export/README.md").read_text().replace("&#95;", "_")
    assert "**mika_blue** or **mika_red**" in card and "repeats = 3" in card and str(Path.cwd()) not in card
    assert safe_open(run.export(), "pt").metadata()["modelspec.trigger_phrase"] == "mika_blue, mika_red"
    prompts = make_plan(
        quick(subsets=[RED, BLUE], preview_prompts=["[trigger] at sea", "a sea"])
    ).dataset.preview_prompts
    assert prompts == ["mika_blue at sea", "mika_red at sea", "a sea"]


def test_each_setting_is_its_own_and_the_rest_follow_the_run():
    red = RED | {"flip": False, "resolution": (48, 16), "caption_dropout": 1, "weight": 0.25}
    config = quick(subsets=[red, {"data": "blue"}], trigger="ohwx", flip=True, resolutions=[32, 64], batch_size=6)
    examples = [example for update in range(20) for example in Loaded(config, False).examples.of_update(update)]
    facts = Counter((e.sample.item.path[:3], e.sample.caption, e.sample.shape, e.weight) for e in examples)
    assert facts == {
        ("red", "mika_red", (48, 16), 0.25): 60,
        ("blu", "ohwx", (32, 32), 1): 30,
        ("blu", "ohwx", (64, 64), 1): 30,
    }
    assert {e.sample.item.path[:3] for e in examples if e.sample.flip} == {"blu"}
    assert make_plan(config.replace(epochs=1)).settings.steps == 2


def test_repeats_and_a_prompt_win_over_the_folders_own_name():
    folder("10_hat", [5])
    folder("10_hat/2_cap", [6])
    report = check(subsets=[{"data": "10_hat", "repeats": 3, "prompt": "a hat"}], resolution=32, progress=False)
    assert [(item.repeats, item.caption) for item in report.items] == [(3, "a hat"), (6, "a hat")]


def test_each_picture_brings_a_class_picture_of_its_own_class_and_the_promise_holds():
    folder("green", [7], "a frog")
    folder("coats", [8])
    classes = [RED | {"class_prompt": "a coat", "class_data": "coats"}, BLUE | {"class_prompt": "a woman", "weight": 2}]
    config = quick(subsets=[*classes, {"data": "green"}], class_images=2, batch_size=5, steps=2)
    straight = check_split(config, micro_batch=1)
    go(config.replace(out="stopped"), stop_at(1))
    assert_identical(straight, go(Config.load("stopped/config.toml")))
    assert len(list(straight.path.glob("class_images/*"))) == 3

    seen = []
    go(
        config.replace(out="watched"),
        lambda trainer: seen.extend(trainer._learner.examples.of_update(trainer.step - 1)),
    )
    words = [example.sample.caption.split(",")[0] for example in seen]
    assert Counter(words) == {"mika_red": 6, "a coat": 6, "mika_blue": 3, "a woman": 3, "a frog": 1}
    assert all(after == "a coat" for word, after in zip(words, words[1:], strict=False) if word == "mika_red")


def test_a_subsets_folder_may_move_and_its_settings_may_not_change():
    config = quick(subsets=[RED, BLUE], out="run")
    go(config, stop_at(1))
    for change in ({"trigger": "other"}, {"weight": 2}, {"flip": True}, {"repeats": 2}, {"resolution": 48}):
        with pytest.raises(UserError, match="setting of its subset: red/"):
            go(config.replace(subsets=[RED | change, BLUE]))
    shutil.move("red", "moved")
    assert go(config.replace(subsets=[BLUE, RED | {"data": Path("moved")}])).state == "finished"


def test_a_new_token_takes_each_triggers_place():
    config = quick("textual_inversion", subsets=[RED | {"trigger": "coat", "caption_dropout": 0.5}], token="<mika>")
    assert {sample.caption for sample in samples_of(config, 5)} == {"<mika>", "<mika>, hat, outdoors"}


TOML = """
model = "practice-sd"
resolution = 32

[[subsets]]
data = "red"
trigger = "mika_red"
repeats = 3

[[subsets]]
data = "blue"
trigger = "mika_blue"
prompt = "a woman, standing"
"""


def test_in_toml_check_the_form_and_a_dataset(capsys):
    Path("job.toml").write_text(TOML)
    config = Config.load("job.toml")
    assert config.subsets == [RED, BLUE] and config.replace(data="red").subsets is None
    assert main(["check", "job.toml", "--json"]) == 0
    items = json.loads(capsys.readouterr().out)["items"]
    assert [(item["caption"][:8], item["repeats"]) for item in items] == [("mika_red", 3)] * 2 + [("mika_blu", 1)] * 3

    form = Form(config)
    assert form.config == config
    assert ["Trained as: mika_red, coat" in tile.said.value for tile in Gallery(form)._tiles] == [True] * 2 + [
        False
    ] * 3

    data = ImageDataset(subsets=[RED | {"weight": 0.5, "resolution": (48, 16)}, BLUE], resolution=32)
    batches = list(DataLoader(data, batch_sampler=data.batches(9)))
    facts = {(b["caption"][0][:8], *b["pixel_values"].shape, b["weight"][0].item()) for b in batches}
    assert facts == {("mika_red", 6, 3, 16, 48, 0.5), ("mika_blu", 3, 3, 32, 32, 1)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TOML + "num_repeats = 2", "job.toml.*Subset 2 has no setting `num_repeats`. Did you mean `repeats`"),
        (TOML + "steps = 2", "settings go above the subsets"),
        (TOML + "weight = -1", "In subset 2, `weight` cannot be -1"),
        (TOML + "[[subsets]]\nflip = true", "Subset 3 has no `data`"),
        (TOML + "resolution = 33", "multiples of"),
        (TOML + "class_data = 'red'", "needs a `class_prompt`"),
        (TOML.replace('"blue"', '"nowhere"'), "no folder or zip nowhere"),
        ("data = 'red'" + TOML, "`data` and `subsets`"),
        ("[subsets]\ndata = 'red'", "double brackets"),
    ],
)
def test_a_mistake_is_named(text, message):
    Path("job.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        make_plan(Config.load("job.toml"))


def test_what_the_model_has_no_use_for_is_not_ignored_in_silence():
    plan = make_plan(quick(subsets=[RED | {"frames": 9}]))
    assert any("`frames` is ignored" in note for note in plan.notes)


# Edits

EDIT = {"model": "untrained-flux2", "resolution": 64, "batch_size": 2}


@pytest.fixture
def try_on():
    for name, seeds in {"after": [10, 11], "person": [12, 13], "garment": [14, 15]}.items():
        folder(name, seeds, "put it on" if name == "after" else None, (64, 64))
    return quick(**EDIT, data="after", reference_data=["person", "garment"])


def test_several_references_are_given_as_the_pipeline_gives_them(try_on):
    loaded, pipe = Loaded(try_on), base_pipeline("untrained-flux2")
    ours = loaded.given_to_denoiser()
    name = loaded.examples.of_update(0)[0].sample.item.path
    images = [load_image(f"{kind}/{name}") for kind in ("person", "garment")]
    options = {"num_inference_steps": 1, "max_sequence_length": 32, "width": 64, "height": 64}
    theirs = given_to(pipe.transformer, lambda: pipe(image=images, prompt="put it on", **options))
    tokens = ours["hidden_states"].shape[1] // 3
    torch.testing.assert_close(ours["hidden_states"][:, tokens:], theirs["hidden_states"][:, tokens:])
    assert torch.equal(ours["img_ids"], theirs["img_ids"][0])


def test_previews_and_samples_take_them_all(try_on):
    mine = ["person/1.png", "garment/0.png"]
    run = go(try_on.replace(steps=1, preview_every=1, preview_prompts=["put it on"], preview_reference=mine))
    [preview] = run.previews[1]
    assert [load_image(path) for path in sorted(preview.parent.glob("before-*"))[::-1]] == [*map(load_image, mine)]
    same, swapped = (
        np.asarray(run.sample("put it on", reference=given, steps=2)[0], int) for given in (mine, mine[::-1])
    )
    assert abs(same - load_image(preview)).max() == 0 < abs(swapped - same).max()
    names = {}
    code = run.load_code().replace("before = None", f"before = diffusers.utils.load_image({mine[0]!r})")
    exec(code.replace("others = []", f"others = [diffusers.utils.load_image({mine[1]!r})]"), names)
    assert len(names["before"]) == 2 and names["image"].size == (64, 64)
    for given, message in [(mine[0], "needs 2 pictures"), ([mine[0], "nowhere.png"], "nowhere.png cannot be read")]:
        with pytest.raises(UserError, match=message):
            make_plan(try_on.replace(preview_reference=given))
    Path("garment/1.png").unlink()
    assert main(["check", "after", "--reference-data", "garment", "--reference-data", "person"]) == 2


def test_edits_and_plain_pictures_share_a_run(try_on):
    edits = [{"data": "after", "reference_data": ["person", "garment"]}, {"data": "red", "reference_data": "person"}]
    check_split(quick(**EDIT | {"batch_size": 7}, subsets=[*edits, BLUE], steps=2), micro_batch=1)


def test_a_dataset_gives_the_paired_pictures_and_caches_tuples_and_dicts(try_on):
    data = ImageDataset("after", 64, reference_data=["person", "garment"], flip=True)
    data.cache("pair", lambda pixels: (pixels.mean((2, 3)), pixels[..., :1]), "pair", of="reference_pixel_values_2")
    data.cache("text", lambda texts: {"length": torch.tensor([len(texts[0])])}, torch.nn.Linear(1, 1), of="caption")
    for batch in DataLoader(data, batch_sampler=data.batches(2, steps=3)):
        second = batch["reference_pixel_values_2"]
        assert second.shape == batch["reference_pixel_values"].shape == batch["pixel_values"].shape
        assert torch.equal(batch["pair"][1], second[..., :1]) and batch["text"]["length"].tolist() == [9, 9]
    with pytest.raises(UserError, match="tuple or dict of those"):
        data.cache("wrong", lambda pixels: (pixels, None), "wrong")

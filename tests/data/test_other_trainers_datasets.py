"""Datasets, settings and habits that people bring from other trainers."""

import json
import os
import shutil
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest
import torch
from checks import check_split
from helpers import Loaded, assert_identical, dataset, distance, full, go, picture, quick, samples_of, saved, stop_at
from hypothesis import given
from hypothesis import strategies as st
from internals import SAME, SETTINGS, Order, cache_contents, losses, main, make_batch, make_plan
from internals import pool as sampling
from PIL import Image
from prodigyopt import Prodigy
from safetensors.torch import load_file

from diffusion_kit import Config, Run, UserError, check


def laid_out(*names):
    for number, name in enumerate(names):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        picture(number).save(Path("data", name))
    return check("data", resolution=32, prompt="a dog", progress=False)


@pytest.mark.parametrize(
    ("subject", "others"),
    [
        ("img/20_zwx dog/a.png", ["reg/1_dog/c.png", "model/sample/last_e000001_00.png"]),
        ("a.png", ["_controls/a.depth.jpg", "_controls/a.mask.png", "samples/1700000000__000000250_0.jpg"]),
        ("a.png", ["a-condlabel.png"]),
        ("a.png", ["a_depth.png", "regularization_images/x.png", "control/a.png"]),
        ("data/train/a.png", ["data/test/a.png", "data/validation/b.png"]),
        ("image/a.png", ["mask/a.png", "mask/gone.png"]),
        ("train_images/a.png", ["val_images/a.png", "testing/b.png", "evaluation/c.png", "test_set/d.png"]),
        ("instance/a.png", ["class/a.png", "reg_dog/b.png", "regs/c.png", "sample_images/d.png"]),
        ("a.png", ["control_depth/a.png", "depth/a.png", "canny/a.png"]),
    ],
)
def test_what_other_trainers_leave_is_never_the_subject(subject, others):
    report = laid_out(subject, *others)
    assert [item.path for item in report.items] == [subject]
    named = " ".join(map(str, report.problems))
    assert all(name in named or any(str(up) in named for up in Path(name).parents[:-1]) for name in others)


@pytest.mark.parametrize(
    "names", [["samples/a.png"], ["masks/venice.png", "b.png"], ["test/a.png", "trip/b.png"], ["my_mask.png"]]
)
def test_a_users_own_pictures_stay(names):
    assert sorted(item.path for item in laid_out(*names).items) == sorted(names)


def test_masks_that_match_nothing_are_warned_of():
    assert "masks/m1.png: It is trained on as a picture" in str(laid_out("a.png", "masks/m1.png"))


def test_a_list_of_files_is_read_like_their_folder():
    laid_out("a.png", "a_mask.png", "a-condlabel.png", "a_depth.png")
    [item] = check(sorted(Path("data").glob("*.png")), resolution=32, prompt="a", progress=False).items
    assert (item.path, item.mask) == ("data/a.png", str(Path("data/a_mask.png").absolute()))


@pytest.mark.parametrize("mask", ["mask/a.png", "image/masks/a.png", "image/a_mask.png", "image/a-masklabel.png"])
def test_a_mask_is_used_as_one(mask):
    [item] = laid_out("image/a.jpg", mask).items
    assert item.mask == str(Path("data", mask).absolute())
    assert Loaded(quick(data="data", prompt="a", masked_loss=True)).batch(1).mask.std() > 0


@pytest.mark.parametrize(
    ("folder", "repeats"), [("1000_a", 1000), ("2000_a", 2000), ("12000_a", 12000), ("2024_trip", 1), ("20240101_a", 1)]
)
def test_repeats(folder, repeats):
    assert laid_out(f"{folder}/a.png").items[0].repeats == repeats


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.integers(1, 3))
def test_an_epoch_in_rounds_has_every_repeat_and_can_be_entered_anywhere(monkeypatch, repeats, run):
    monkeypatch.setattr(sampling, "ROUND_SIZE", 8)
    total, sizes = sum(repeats), [(index % 2,) for index in range(len(repeats))]
    order, other = Order(repeats, sizes, run, 0), Order(repeats, sizes, run, 0)
    stream = [order[position] for position in range(2 * total)]
    assert Counter(stream[:total]) == Counter(stream[total:]) == dict(enumerate(repeats))
    assert [other[position] for position in reversed(range(2 * total))] == stream[::-1]


def test_large_repeats_cost_no_memory():
    tracemalloc.start()
    Order([999] * 5000, [(32, 32)] * 5000, 4, 0)[4_000_000]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


def test_data_may_be_a_list_of_folders():
    dataset(2, "a/3_sks heart", caption=None)
    shutil.make_archive("b", "zip", dataset(1, "b"))
    config = quick(
        data=["a", "b.zip", (dataset(1, "c", [(48, 32)], None), "a toy")], exclude=["a/3_sks heart/1.png"], steps=1
    )
    captions = Counter(sample.caption[:9] for sample in samples_of(config.replace(batch_size=5)))
    assert captions == {"sks heart": 4, "a toy": 1}
    assert go(go(config).config.replace(steps=2)).step == 2
    with pytest.raises(UserError, match="nowhere"):
        make_plan(config.replace(data=["a", "nowhere"]))


def test_a_folder_that_is_listed_again_is_read_once():
    items = check([dataset(2, "3_a")] * 500, resolution=32, progress=False).items
    assert [item.repeats for item in items] == [1500, 1500]


def test_a_crop_that_loses_most_of_a_picture_is_warned_of():
    data = dataset(2, sizes=[(32, 80), (32, 48)])
    assert [note[:5] for note in make_plan(quick(data=data)).notes if "loses 60%" in note] == ["0.png"]
    assert not any("loses" in note for note in make_plan(quick(data=data, buckets=True)).notes)


@pytest.mark.parametrize("typed", ['"{}"', "'{}' ", "{} ", "“{}”", "{}\n"])
def test_a_pasted_path_works_in_every_path_setting(typed):
    assert all(
        getattr(Config(**{name: typed.format("my files/a")}), name) == "my files/a"
        for name, facts in SETTINGS.items()
        if facts.is_path
    )
    assert Config(data=[typed.format("a")]).data == ["a"]
    assert len(check(typed.format(dataset(1)), progress=False).items) == 1
    assert Config(data=dataset(1, "really ")).data == "really "


def test_a_folder_name_that_cannot_be_saved_is_refused():
    with pytest.raises(UserError, match="not UTF-8"):
        Config(data=os.fsdecode(b"f\xeate"))


def test_class_pictures_are_drawn_into_a_users_folder_only_if_it_is_empty():
    config = quick(class_prompt="a heart", class_images=2, steps=1)
    run = go(config.replace(class_data=dataset(1, "mine", caption=None)))
    assert os.listdir("mine") == ["0.png"] and len(os.listdir(run.path / "class_images")) == 1
    Path("empty").mkdir()
    go(config.replace(class_data="empty", out="second"))
    assert len(os.listdir("empty")) == 2


def test_epochs():
    config = quick(data=dataset(5, "2_sks heart"), steps=None, epochs=1, batch_size=4)
    run = go(config)
    assert run.step == 3 and go(config.replace(epochs=2)).step == 5 and go(run.config.replace(steps=6)).step == 6
    with pytest.raises(UserError, match="Set one of the two"):
        make_plan(Config(steps=1, epochs=1))


@pytest.mark.parametrize(
    "settings", [{"optimizer": "prodigy", "steps": 8, "max_norm": None}, {"resolutions": [32, 48], "buckets": True}]
)
def test_split_and_resume(settings):
    config = full("lora", data=dataset(3, sizes=[(32, 32), (64, 32)]), **settings)
    straight = check_split(config, micro_batch=2)
    config = config.replace(out="resumed", micro_batch=3)
    go(config, stop_at(3))
    assert_identical(go(config), straight)
    if "resolutions" in settings:
        epoch = samples_of(config, 2)
        assert len({(sample.item.path, sample.shape) for sample in epoch}) == 6
    else:
        sizes = [line["step_size"] for line in straight.metrics]
        assert straight.config.lr == 1 and sizes[2] < sizes[-1] and sizes == sorted(sizes)


def test_prodigy_is_the_librarys():
    config = quick(optimizer="prodigy", steps=6, max_grad_norm=0, weight_decay=0.1)
    loaded = Loaded(config)
    weights = loaded.components.trainable()
    start, optimizer = (
        {key: p.detach().clone() for key, p in weights.items()},
        Prodigy(weights.values(), weight_decay=0.1),
    )
    for update in range(6):
        optimizer.zero_grad()
        batch = make_batch(loaded.encodings, loaded.family.objective(), loaded.examples.of_update(update))
        losses(loaded.components, batch).mean().backward()
        optimizer.step()
    assert distance(saved(go(config)), weights) < 1e-3 * distance(weights, start)
    with pytest.raises(UserError, match="one rate"):
        make_plan(config.replace(train_text_encoder=True, text_encoder_lr=0.5, out="other"))


@pytest.mark.parametrize("method", ["lora", "dreambooth"])
def test_a_child_with_no_change_is_the_unbroken_run_and_needs_no_parent(method):
    config = full(method, data=dataset(3))
    straight, parent = go(config), go(config.replace(out="parent"), stop_at(2))
    child = config.replace(out=None, start_from="parent")
    assert go(child, stop_at(3)).step == 3
    shutil.rmtree(parent.path)
    run = go(child)
    assert_identical(run, straight, headers=False)  # a header says which run wrote it
    assert (
        json.loads((run.path / "run.json").read_text())["parent"].items()
        >= {"path": str(parent.path), "step": 2}.items()
    )


def test_a_refused_resume_offers_start_from_and_that_works():
    config = quick(data=dataset(3), rank=2, steps=2)
    parent = go(config)
    Path("photos/0.txt").write_text("other words")
    changed = config.replace(lr=0.0005, steps=4, ema=True, rank=None)
    with pytest.raises(UserError, match=f"set `start_from` to {parent.path}"):
        go(changed)
    run = go(changed.replace(start_from=parent.path, out="child"))
    assert [line["lr"] for line in run.metrics] == [0.001, 0.001, 0.0005, 0.0005] and run.config.rank == 2
    assert {step.item() for step in saved(run, "adam_step").values()} == {4} and parent.step == 2
    for wrong, message in [
        ({"rank": 3}, "rank: was 2"),
        ({"steps": 2}, "Raise `steps`"),
        ({"start_from": "photos"}, "no checkpoint"),
    ]:
        with pytest.raises(UserError, match=message):
            go(changed.replace(**{"start_from": parent.path, "out": "wrong"} | wrong))


def test_a_child_reads_the_model_as_its_parent_did_and_says_what_differs(epsilon_sd):
    config = quick(model=epsilon_sd, data=dataset(2), resolution=32, steps=2, checkpoint_every=1)
    reading = {"prediction_type": "v_prediction", "clip_skip": 2, "max_token_length": 150, "dora": True}
    straight = go(config.replace(**reading, steps=4, out="straight"))
    parent = go(config.replace(**reading))
    child = config.replace(start_from=parent.path / "checkpoints/step-000002", steps=4, out="child")
    assert any("lr: was 0.0001, now 0.5" in note for note in make_plan(child.replace(lr=0.5)).notes)
    go(child, stop_at(3))
    with pytest.raises(UserError, match="start_from: was"):
        go(child.replace(start_from="straight/checkpoints/step-000003"))
    assert distance(saved(go(child)), saved(straight)) == 0


@pytest.mark.parametrize("name", ["lora_dropout", "save_precision", "sample_batch_size", "max_timestep"])
def test_a_name_that_only_looks_like_ours_gets_no_false_suggestion(name):
    with pytest.raises(UserError) as refusal:
        Config(**{name: 4})
    assert "Did you mean" not in str(refusal.value)


def test_an_unknown_key_gets_its_true_translation():
    assert set(SAME.values()) <= Config.model_fields.keys() and not SAME.keys() & Config.model_fields.keys()
    for name, advice in {
        "gradient_accumulation_steps": "Multiply `batch_size`",
        "reg_data_dir": "`class_data`",
    }.items():
        with pytest.raises(UserError, match=advice):
            Config(**{name: 4})


def test_only_what_the_updates_use_is_encoded_and_the_plan_counts_it(monkeypatch):
    config = quick(data=dataset(20), shuffle_tags=True, flip=True, steps=2, cache_dir="cache")
    summary, used = make_plan(config).summary, samples_of(config, 2)
    go(config)
    contents = cache_contents(Path("cache"))
    assert len(contents) == 2 * len({sample.caption for sample in used}) + len(
        {(sample.item.path, sample.flip) for sample in used}
    )
    assert (
        summary["Pictures"] == "20 pictures"
        and summary["Buckets"] == "32×32 (20)"
        and "0.3 epochs" in summary["Passes"]
    )
    assert summary["Trigger"] == "sks heart" and "cache " in summary["Estimated disk"]
    monkeypatch.setattr(shutil, "disk_usage", lambda path: type("Usage", (), {"free": 4096}))
    assert any("The cache needs" in note for note in make_plan(config.replace(out="new")).notes)


def test_the_cache_keeps_within_its_limit_and_spares_what_is_in_use(capsys):
    first = quick(steps=1, cache_dir="cache")
    go(first.replace(data=dataset(3)))
    old = {stored.path for stored in cache_contents(Path("cache"))}
    for path in old:
        os.utime(path, (0, 0))
    go(first.replace(out="second", cache_limit=0))
    now = {stored.path for stored in cache_contents(Path("cache"))}
    assert now and not now & old
    assert main(["cache", "--cache-dir", "cache"]) == 0 and f"{len(now)} latents" in capsys.readouterr().out
    assert main(["cache", "--cache-dir", "cache", "--trim", "0"]) == 0 and not cache_contents(Path("cache"))


def test_trimming_deletes_nothing_of_the_users():
    mine = [dataset(1, "cache/zips/holiday"), dataset(1, "cache/tensors/ab")]
    assert main(["cache", "--cache-dir", "cache", "--trim", "0"]) == 0
    assert all((folder / "0.png").exists() for folder in mine)


def test_the_commands_for_runs(capsys):
    config = quick(out=None, checkpoint_every=1, keep_checkpoints=4)
    first, second = go(config, stop_at(2)), go(config.replace(lr=0.01, steps=1))
    assert main(["runs"]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert "stopped at 2 of 4" in lines[first.path.name] and lines[second.path.name].endswith(
        "finished at 1 of 1  lr=0.01"
    )
    assert main(["train", str(first.path)]) == 0 and Run(first.path).state == "finished"
    capsys.readouterr()
    assert main(["export", str(first.path), "--step", "1"]) == 0
    assert capsys.readouterr().out.strip() == str(first.export(1))
    assert main(["sample", str(first.path), "--prompt", "a heart", "--step", "1", "--negative-prompt", "red"]) == 0
    drawn = Image.open(capsys.readouterr().out.strip())
    assert drawn.tobytes() == first.sample("a heart", step=1, negative_prompt="red")[0].tobytes()
    assert main(["export", str(first.path), "--step", "9"]) == 2


def test_prediction_type_overrides_an_unmarked_model(epsilon_sd):
    config = quick("dreambooth", model=epsilon_sd, data=dataset(1), steps=1)
    assert not Loaded(config, attach=False).family.objective().predicts_v
    assert Loaded(config.replace(prediction_type="v"), attach=False).family.objective().predicts_v
    run = go(config.replace(prediction_type="v_prediction"))
    assert "v_prediction" in (run.export() / "scheduler/scheduler_config.json").read_text()
    assert torch.equal(load_file(run.path / "export/model.safetensors")["v_pred"], torch.zeros(0))

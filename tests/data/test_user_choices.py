"""What the user said wins over what is inferred, and a run that went wrong says so."""

import json
import shutil
import time
import tracemalloc
from itertools import count
from pathlib import Path

import datasets
import pytest
import torch
from helpers import Loaded, dataset, go, picture, quick, samples_of
from internals import main, make_plan
from safetensors.torch import save_file

from diffusion_kit import Config, UserError, check, practice_path, sweep
from diffusion_kit.data.dataset import ImageDataset

pytestmark = pytest.mark.filterwarnings("ignore")


def captions(config):
    return {sample.caption for sample in samples_of(config, updates=4)}


@pytest.mark.parametrize(("folders", "repeats"), [(["01_front", "12_side"], [1, 1]), (["2_front", "3_side"], [2, 3])])
def test_a_prompt_beats_a_numbered_folder(folders, repeats):
    for folder in folders:
        dataset(1, f"photos/{folder}", caption=None)
    assert captions(quick(data="photos", prompt="a photo of sks dog")) == {"a photo of sks dog"}
    assert [item.repeats for item in check("photos", prompt="sks dog", progress=False).items] == repeats


@pytest.mark.parametrize(
    ("prompt", "caption", "trained"),
    [
        ("a photo of sks dog", "on a sofa", "sks dog, on a sofa"),
        ("a photo of Mika", "on a sofa", "Mika, on a sofa"),
        ("a photo of sks dog", "sks puppy on a sofa", "sks puppy on a sofa"),
        ("a photo of sks dog", "zwx cat on a sofa", "zwx cat on a sofa"),
    ],
)
def test_the_prompts_word_is_trained_although_every_picture_has_a_caption(prompt, caption, trained):
    config = quick(data=dataset(2, caption=caption), prompt=prompt, steps=1)
    assert captions(config) == {trained} == {ImageDataset("photos", 32, prompt=prompt)[0]["caption"]}
    assert {item.caption for item in check("photos", prompt=prompt, progress=False).items} == {trained}
    assert captions(go(config).config.replace(steps=4)) == captions(config.replace(steps=4)) == {trained}


@pytest.mark.parametrize(
    ("settings", "caption", "token", "start"),
    [
        ({"trigger": "sks heart"}, None, "<sks-heart>", "heart"),
        ({"trigger": "sks"}, None, "<sks>", "object"),
        ({"trigger": "sks"}, "a photo of sks heart", "<sks>", "heart"),
        ({"prompt": "a photo of sks heart"}, None, "<sks-heart>", "heart"),
        ({}, "sks heart, number {}", "<sks-heart>", "heart"),
    ],
)
def test_textual_inversion_learns_the_trigger_from_its_class(settings, caption, token, start):
    run = go(quick("textual_inversion", data=dataset(2, caption=caption), steps=1, lr=0.1, **settings))
    assert (run.config.token, run.config.init_word, run.config.flip) == (token, start, False)
    by_word, by_token = run.sample("a sks", steps=1), run.sample(f"a {token}", steps=1)
    assert by_word == by_token != run.sample("a sks", steps=1, strength=0)


@pytest.mark.parametrize("settings", [{"trigger": "sks heart"}, {}, {"shuffle_tags": True}])
def test_a_trigger_past_the_encoders_limit_moves_to_the_front(settings):
    tags = ", ".join(["red"] * 30)
    found = captions(quick(model="practice-sd", data=dataset(1, caption=f"{tags}, sks heart"), **settings))
    assert found == {f"sks heart, {tags}"}


def test_repeated_data_flags_add_up(capsys):
    dataset(2, "first"), dataset(1, "second", sizes=[(40, 40)])
    assert main(["plan", "--model", "practice-sd", "--data", "first", "--data", "second"]) == 0
    assert "3 pictures" in capsys.readouterr().out


def test_a_datasets_object_is_read_again_after_its_files_change():
    rows = datasets.Dataset.from_dict({"image": ["a.png"], "text": ["sks"]}).cast_column("image", datasets.Image())
    widths = []
    for width in (32, 48):
        picture(0, (width, 32)).save("a.png")
        widths.append(check(rows, progress=False).items[0].width)
    assert widths == [32, 48]


def test_the_high_noise_expert_trains_up_to_pure_noise():
    model = Path(shutil.copytree(practice_path("untrained-wan"), "wan"))
    index = json.loads((model / "model_index.json").read_text())
    (model / "model_index.json").write_text(json.dumps(index | {"boundary_ratio": 0.875}))
    config = quick(model=model, expert="high", data="practice-clips", resolution=(48, 32), frames=9)
    zeros = torch.zeros(100, 1, 1, 2, 2)
    timesteps = Loaded(config, attach=False).family.objective()(zeros, zeros, torch.linspace(0, 1, 100)).timesteps
    assert timesteps.min() >= 875 and (timesteps > 970).float().mean() > 0.2


@pytest.mark.parametrize(
    ("settings", "meant"), [({"lr": 1e4}, "1e-4"), ({"lr": 5e5}, "5e-5"), ({"token_lr": 2}, "1e-4")]
)
def test_an_adamw_rate_over_one_is_refused(settings, meant):
    with pytest.raises(UserError, match=rf"Did you mean {meant}\?"):
        make_plan(quick(model="practice-sd", **settings))
    assert make_plan(quick(optimizer="prodigy", lr=2))


@pytest.mark.parametrize("method", ["lora", "dreambooth"])
def test_a_run_that_has_diverged_is_not_a_success(method, capsys):
    with pytest.warns(UserWarning, match="diverged"):
        run = go(quick(method, lr=0.5, steps=6))
    assert run.state == "failed" and "lower `lr`" in run.error
    assert "diverged" in (run.path / "export/README.md").read_text()
    assert main(["train", str(run.path)]) == 2 and "Load its export" not in capsys.readouterr().out
    assert go(quick(method, steps=6)).state == "finished"


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 10))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{i}: &a{i} {{<<: [{', '.join([f'*a{i - 1}'] * 9)}]}}\n" for i in range(1, 10))
DEEP = "[" * 50_000 + "]" * 50_000
PAST_THE_LIMITS = {
    "aliases.yaml": ALIASES,
    "merges.yaml": MERGES,
    "loop.yaml": "a: &a [*a]",
    "deep.yaml": f"config: {DEEP}",
    "large.yaml": "a: b\n" * 100_000,
    "deep.json": f'{{"a": {DEEP}}}',
    "number.json": f'{{"a": {"9" * 5000}}}',
    "deep.toml": f"a = {DEEP}",
    "key.toml": ".".join("a" * 500_000) + " = 1",
    "number.toml": f"steps = {'9' * 5000}",
    "large.toml": "# padding\n" * 500_000,
}


def refused_quickly(action, match=None):
    tracemalloc.start()
    began = time.process_time()
    with pytest.raises(UserError, match=match):
        action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert time.process_time() - began < 1 and peak < 200e6


@pytest.mark.parametrize("name", PAST_THE_LIMITS)
def test_a_config_past_the_limits_is_refused_quickly(name):
    Path(name).write_text(PAST_THE_LIMITS[name])
    read = {"yaml": Config.from_ai_toolkit, "json": Config.from_kohya, "toml": Config.load}[name[-4:]]
    refused_quickly(lambda: read(name), "nested|aliases|larger than|digits")


def test_values_and_trials_past_the_limits_are_refused_quickly():
    refused_quickly(lambda: Config(subsets=DEEP), "nested")
    refused_quickly(lambda: sweep(quick(), seed=count()), "at most 256 trials")
    refused_quickly(lambda: sweep(quick(), seed=range(20), rank=range(1, 20)), "at most 256 trials")


@pytest.mark.parametrize("metadata", [DEEP, " " * 2**21, "[]", '{"lora_alpha": "many"}'], ids=range(4))
def test_an_adapters_metadata_past_the_limits_is_refused(metadata):
    save_file({"unet.conv_in.lora_A.weight": torch.ones(1)}, "a.safetensors", {"lora_adapter_metadata": metadata})
    with pytest.raises(UserError, match="adapter's metadata"):
        make_plan(quick(model="practice-sd", init_lora="a.safetensors"))

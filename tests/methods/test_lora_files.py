"""Files for other tools, and files from them."""

import json
import os
import re
import zipfile
from pathlib import Path

import pytest
import torch
from checks import base_pipeline, check_export_is_the_trained_model, outputs
from helpers import OnStart, assert_identical, dataset, go, of_case, quick, remember_start, stock, stop_at
from huggingface_hub import ModelCard
from peft import LoraConfig, get_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from diffusion_kit import Run, UserError, practice_path

COMFY = "lora_comfy.safetensors"
MODELS = ["practice-sd", "untrained-sdxl", "practice-sd3", "untrained-cogvideox"]
EVERY_KIND = ["to_q", "to_out.0", "ff.net.2", "proj_in", "conv1", "conv2", "conv_shortcut", "time_emb_proj", "conv"]


def lora(model, **changes):
    return quick(
        model=model, **{"rank": 4, "alpha": 12, "lr": 3e-3, "train_text_encoder": "video" not in model} | changes
    )


def from_the_comfy_file(run):
    pipe = base_pipeline(run.config.model)
    pipe.load_lora_weights(run.export().parent, weight_name=COMFY)
    return pipe


@pytest.mark.parametrize("model", MODELS[:3])  # diffusers cannot read CogVideoX's
def test_the_comfy_file_is_the_trained_model(model):
    run = check_export_is_the_trained_model(lora(model), from_the_comfy_file)
    keys = list(load_file(run.export().with_name(COMFY)))
    ending = r"\w+\.(alpha|lora_(down|up)\.weight)"
    expected = {
        "practice-sd": r"lora_(unet_(down|mid|up)_block|te_text_model_encoder_layers_)" + ending,
        "untrained-sdxl": r"lora_(unet_(input|middle|output)_block|te[12]_text_model_)" + ending,
    }.get(model, r"(transformer|text_encoder(_2)?\.text_model)\.[\w.]+\.lora_[AB]\.weight")
    assert keys and all(re.fullmatch(expected, key) for key in keys)


@pytest.mark.parametrize("model", MODELS[:2])
def test_kohya_names_for_every_kind_of_layer(model):
    check_export_is_the_trained_model(lora(model, targets=EVERY_KIND), from_the_comfy_file)


def test_sdxl_embeddings_have_comfys_keys():
    shapes = {key: tuple(value.shape) for key, value in load_file(go(of_case("sdxl-inversion")).export()).items()}
    assert shapes == {"clip_l": (2, 16), "clip_g": (2, 24)}


def test_the_header_and_the_card_tell_all_but_paths(tmp_path):
    Path("model").symlink_to(practice_path("untrained-sdxl"))
    prompt = "<b>sks</b> heart | ``` *[x](y)"
    config = lora(
        "model", data=dataset(2), trigger="sks heart", resolution=32, preview_every=4, preview_prompts=[prompt]
    )
    run = go(config.replace(token_lr=0.01, token="<toy>", cache_dir=tmp_path / "cache"))
    folder = run.export().parent
    headers = {file.name: safe_open(file, "pt").metadata() for file in folder.glob("*.safetensors")}
    for header in headers.values():
        assert (header["modelspec.trigger_phrase"], header["ss_sd_model_name"]) == ("<toy>", "base-model")
        assert json.loads(header["diffusion_kit.settings"])["alpha"] == 12
        assert json.loads(header["ss_tag_frequency"])["data"]["<toy>"] == 2
    assert headers[COMFY]["modelspec.architecture"] == "stable-diffusion-xl-v1-base/lora"
    assert headers[COMFY]["ss_network_dim"] == headers[COMFY]["ss_network_alpha"] == "4"

    card = ModelCard.load(folder / "README.md")
    assert card.data.instance_prompt == "<toy>" and (folder / re.search(r"\]\((previews/.*?)\)", card.text)[1]).exists()
    before, code, after = card.text.split("````")
    assert not re.search(r"<b>|<toy>|\[x\]", before + after)
    for private in (tmp_path, practice_path("untrained-sdxl").parent):
        assert str(private) not in card.content + json.dumps(headers)
    zipfile.ZipFile(run.archive()).extractall("shared")
    Path("shared/base-model").symlink_to(practice_path("untrained-sdxl"))
    os.chdir("shared")
    exec(code.removeprefix("python"), names := {})
    assert names["image"].size == (32, 32) and names["prompt"] == prompt.replace("sks", "<toy>")


def starts_as(pipe, config):
    seen = {}
    run = go(config.replace(steps=1), OnStart(lambda trainer: seen.update(outputs(trainer.models))))
    torch.testing.assert_close(seen, outputs({name: getattr(pipe, name) for name in seen}), atol=1e-4, rtol=1e-4)
    return run


@pytest.mark.parametrize("file", ["pytorch_lora_weights.safetensors", COMFY])
@pytest.mark.parametrize("model", MODELS)
def test_a_run_starts_from_a_lora(model, file):
    more = (
        {"targets": EVERY_KIND, "text_encoder_targets": ["q_proj", "fc1", "text_projection"]}
        if model in MODELS[:2]
        else {}
    )
    first = go(lora(model, lr=0.01, **more))
    config = quick(model=model, init_lora=first.export().with_name(file))
    run = starts_as(stock(first), config.replace(rank=6, alpha=2) if file == COMFY else config)
    assert (run.config.rank, run.config.train_text_encoder) == (6 if file == COMFY else 4, "video" not in model)


def test_alpha_is_read_from_diffusers_header_and_from_kohyas_tensors():
    pipe, settings = (
        base_pipeline("practice-sd"),
        LoraConfig(r=2, lora_alpha=6, target_modules=["to_v"], init_lora_weights=False),
    )
    pipe.unet.add_adapter(settings)
    weights = get_peft_model_state_dict(pipe.unet)
    pipe.save_lora_weights(".", weights, unet_lora_adapter_metadata=settings.to_dict())
    kohya = {}
    for key, value in weights.items():
        stem = "lora_unet_" + key.split(".lora_")[0].replace(".", "_")
        kohya |= {f"{stem}.lora_{'down' if 'lora_A' in key else 'up'}.weight": value, f"{stem}.alpha": torch.tensor(6)}
    save_file(kohya, "kohya.safetensors")
    for file in ("pytorch_lora_weights.safetensors", "kohya.safetensors"):
        starts_as(pipe, quick(model="practice-sd", init_lora=file))


@pytest.mark.parametrize("model", MODELS[:2])
def test_a_run_starts_from_an_embedding(model):
    path, start = go(quick("textual_inversion", model=model, vectors=3)).export(), {}
    go(quick(model=model, token_lr=0.01, token="<other>", init_embedding=path), remember_start(start))
    torch.testing.assert_close(
        [v for k, v in start.items() if "lora" not in k], sorted(load_file(path).values(), key=torch.numel)
    )


def test_the_starting_file_is_part_of_the_run():
    files = [go(quick(seed=seed, steps=1)).export() for seed in (1, 2)]
    config = quick(init_lora=files[0], class_prompt="a heart", class_images=1)
    go(config, stop_at(2))
    with pytest.raises(UserError, match="not the file that the run started from"):
        go(config.replace(init_lora=files[1]))
    assert_identical(go(config), go(config.replace(out="straight")))
    assert go(config.replace(out=None)).path != go(config.replace(out=None, init_lora=files[1])).path
    files[0].unlink()
    assert Run(config.out).sample("a heart", steps=1)


def test_a_file_that_does_not_fit_is_an_error(loads):
    sd3, sdxl, embedding = (
        go(c.replace(steps=1, warmup_steps=0)).export()
        for c in (lora("practice-sd3"), lora("untrained-sdxl"), of_case("sdxl-inversion"))
    )
    save_file({}, "empty.safetensors")
    Path("cut.safetensors").write_bytes(sd3.read_bytes()[:-100])
    loads.clear()
    for config, message in [
        (quick(model="practice-sd", init_lora=sd3), "match no layer"),
        (quick(model="practice-sd", init_lora=sdxl.with_name(COMFY)), "match no layer"),
        (quick(init_lora=embedding), "match no layer"),
        (quick(init_lora="empty.safetensors"), "match no layer"),
        (quick(init_lora="cut.safetensors"), "not a whole"),
        (quick(init_lora="absent.safetensors"), "no file"),
        (quick(init_lora=sd3, rank=2), "would drop part"),
        (quick(init_lora=sd3, targets=["to_q"]), "would drop part"),
        (quick(init_lora=sd3, train_text_encoder=False), "would drop part"),
        (quick("textual_inversion", init_embedding=embedding), "matches no text encoder"),
        (quick("textual_inversion", init_embedding="empty.safetensors"), "matches no text encoder"),
        (of_case("sdxl-inversion", init_embedding=embedding, vectors=3), "Leave `vectors` unset"),
    ]:
        with pytest.raises(UserError, match=message):
            go(config)
    assert not loads

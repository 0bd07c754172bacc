"""Exports where people use them: ComfyUI's names and arithmetic, older libraries, and the card."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from checks import base_pipeline, check_export_is_the_trained_model
from helpers import Loaded, checksum, clips, dataset, go, of_case, quick, stock
from huggingface_hub import ModelCard
from internals import make_plan, open_source, require_deepspeed, require_kernels
from markdown_it import MarkdownIt
from safetensors.torch import load_file, save_file

from diffusion_kit import UserError, practice_path


def with_old_clip_names(model):
    "As the real models' files have them."
    folder = Path(shutil.copytree(practice_path(model), f"old-{model}")).absolute()
    file = folder / "text_encoder/model.safetensors"
    save_file({f"text_model.{key}": value for key, value in load_file(file).items()}, file, {"format": "pt"})
    (folder / "tokenizer/extra.txt").write_text("a file that only older tokenizers read")
    return folder


@pytest.mark.parametrize("model", ["practice-sd", "untrained-sdxl"])
def test_dreambooth_keeps_the_bases_names_and_writes_a_single_file(model):
    base = with_old_clip_names(model)
    config = quick("dreambooth", model=base, data=dataset(2), lr=1e-3, train_text_encoder=True, steps=2)
    run = check_export_is_the_trained_model(config)
    for file in base.glob("*/*"):
        ours = run.export() / file.relative_to(base)
        if file.suffix == ".safetensors":
            assert load_file(ours).keys() == load_file(file).keys()
        elif "tokenizer" in file.parent.name:
            assert checksum(ours) == checksum(file)
    pipe = stock(run)
    single = type(pipe).from_single_file(run.path / "export/model.safetensors", config=str(base))
    for name in ("unet", "vae", "text_encoder", "text_encoder_2")[: 3 + ("xl" in model)]:
        torch.testing.assert_close(getattr(single, name).state_dict(), getattr(pipe, name).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("settings", [{"train_text_encoder": True}, {"dora": True, "targets": ["to_q", "conv1"]}])
def test_a_merged_lora_is_the_trained_model(settings):
    def load(run):
        return type(base_pipeline("practice-sd")).from_single_file(
            run.merge(), config=str(practice_path("practice-sd"))
        )

    check_export_is_the_trained_model(quick(model="practice-sd", lr=0.01, alpha=4, **settings), load)
    with pytest.raises(UserError, match="Only a LoRA of SD"):
        go(quick(steps=1)).merge()


def test_comfyuis_dora_arithmetic_gives_the_trained_layers():
    run = go(quick(model="practice-sd", dora=True, lr=0.02, alpha=4, targets=["to_q", "conv1"]))
    comfy, base, pipe = load_file(run.path / "export/lora_comfy.safetensors"), base_pipeline("practice-sd"), stock(run)
    pipe.fuse_lora()
    layers = [name for name, _ in base.unet.named_modules() if name.endswith(("to_q", "conv1"))]
    assert len(comfy) == 4 * len(layers)
    for name in layers:
        weight, part = base.unet.get_submodule(name).weight, f"lora_unet_{name.replace('.', '_')}."
        change = (comfy[part + "lora_up.weight"].flatten(1) @ comfy[part + "lora_down.weight"].flatten(1)).view_as(
            weight
        )
        norms = weight.flatten(1).norm(dim=1).view(-1, *[1] * (weight.ndim - 1))
        theirs = (weight + change) * comfy[part + "dora_scale"] / norms
        torch.testing.assert_close(theirs, pipe.unet.get_submodule(name).base_layer.weight, atol=1e-5, rtol=1e-4)


def test_cogvideox_has_comfyuis_names_and_reads_them_back():
    config = of_case("cogvideox", steps=2, targets=["to_q", "to_k", "to_v", "to_out.0", "ff.net.2"])
    path = go(config).path / "export/lora_comfy.safetensors"
    pattern = r"diffusion_model\.blocks\.\d+\.(q|k|v|attn_out|ff_out)\.(alpha|lora_(up|down)\.weight)"
    assert {re.fullmatch(pattern, key)[1] for key in load_file(path)} == {"q", "k", "v", "attn_out", "ff_out"}
    assert make_plan(config.replace(init_lora=path, out="other")).settings.rank == 4


def test_no_zip_has_the_same_weights_twice():
    names = {
        model: zipfile.ZipFile(go(quick(model=model, steps=1)).archive()).namelist()
        for model in ("practice-sd", "practice-sd3")
    }
    assert ["lora_comfy.safetensors" in listed for listed in names.values()] == [True, False]


def test_a_new_sdxl_token_is_pooled_at_the_end():
    config, prompt = of_case("sdxl-inversion", token="<toy>", ema=False), "a <toy> on a beach"
    loaded, pipe = Loaded(config), stock(go(config.replace(lr=1e-9)))
    ids = pipe.tokenizer_2(pipe.maybe_convert_prompt(prompt, pipe.tokenizer_2), return_tensors="pt").input_ids
    at_end = pipe.text_encoder_2.text_projection(pipe.text_encoder_2(ids).last_hidden_state[:, -1])
    torch.testing.assert_close(pipe.encode_prompt(prompt)[2], at_end, atol=1e-5, rtol=1e-4)
    ours = loaded.encodings.conditioning([prompt])["pooled_prompt_embeds"]
    assert (ours - at_end).norm() < 0.5 * (
        ours - pipe.text_encoder_2.text_projection(pipe.text_encoder_2(ids).last_hidden_state[:, 3])
    ).norm()


@pytest.mark.parametrize("names", [("clip_l", "clip_g"), ("text_encoders_0", "text_encoders_1"), ("l", "g")])
def test_an_sdxl_embedding_is_read_under_other_names(names):
    source = open_source("untrained-sdxl")
    rows = [torch.randn(2, source.meta_model(name).config.hidden_size) for name in ("text_encoder", "text_encoder_2")]
    save_file(dict(zip(names, rows, strict=True)), "token.safetensors")
    method = make_plan(quick("textual_inversion", model="untrained-sdxl", init_embedding="token.safetensors")).method
    torch.testing.assert_close(list(method.initial_rows.values()), rows)


@pytest.mark.parametrize(
    ("setting", "key", "shape", "called"),
    [
        ("init_lora", "lora_unet_conv_in.hada_w1_a", 2, "LyCORIS LoHa"),
        ("init_lora", "lora_unet_conv_in.lokr_w1", 2, "LyCORIS LoKr"),
        ("init_lora", "bundle_emb.toy.string_to_param.*", 2, "bundled with embeddings"),
        ("init_lora", "model.diffusion_model.out.2.weight", 2, "a whole model"),
        ("model", "edm_vpred.sigma_max", 1, "EDM"),
        ("model", "model.diffusion_model.input_blocks.0.0.weight", (8, 9, 3, 3), "inpainting"),
    ],
)
def test_a_refused_file_is_called_what_it_is(setting, key, shape, called):
    more = {"model.diffusion_model.out.2.bias": torch.zeros(4)} if setting == "model" else {}
    save_file({key: torch.zeros(shape)} | more, "file.safetensors")
    with pytest.raises(UserError, match=called):
        make_plan(quick(**{"model": "practice-sd", "data": dataset(1), setting: "file.safetensors"}))


@pytest.mark.parametrize(
    "text", ["# one", "dog\xe2\x80\x99s", "--- a: b", "1. <b>x</b> &amp; `y` http://a.b", '- \U0001f415 \\ "', "> ==="]
)
def test_the_users_words_stay_text_in_the_card(text):
    run = go(quick(trigger=text, steps=1, preview_every=1, preview_steps=1, preview_prompts=[text]))
    card = ModelCard.load(run.path / "export/README.md")
    tokens = MarkdownIt().enable("table").parse(card.text)
    paragraphs = [
        now
        for before, now in zip(tokens, tokens[1:], strict=False)
        if (before.type, before.level) == ("paragraph_open", 0)
    ]
    assert card.data.instance_prompt == text
    assert [("text", text)] in [
        [(child.type, child.content) for child in paragraph.children] for paragraph in paragraphs
    ]


def test_cogvideox_2b_buckets_only_the_length():
    model = Path(shutil.copytree(practice_path("untrained-cogvideox"), "model"))
    settings = clips() | {"model": model, "fps": 16}
    assert len({shape[:2] for _, shape in make_plan(quick(**settings)).dataset.pool.entries}) > 1
    file = model / "transformer/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"patch_size_t": None}))
    shapes = {shape for _, shape in make_plan(quick(**settings)).dataset.pool.entries}
    assert {shape[:2] for shape in shapes} == {(48, 48)} and len(shapes) > 1


def test_a_gpu_that_torch_cannot_run_and_an_old_deepspeed_are_named(monkeypatch):
    built_for = ["sm_70", "sm_75", "sm_90a", "sm_120"]
    require_kernels("Tesla T4", (7, 5), built_for)
    with pytest.raises(UserError, match="P100.*choose T4"):
        require_kernels("Tesla P100", (6, 0), built_for)
    Path("deepspeed").mkdir()
    Path("deepspeed/__init__.py").touch()
    Path("deepspeed-0.19.9.dist-info").mkdir()
    Path("deepspeed-0.19.9.dist-info/METADATA").write_text("Name: deepspeed\nVersion: 0.19.9\n")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(UserError, match=r"DeepSpeed 0\.19\.9.*pip install -U"):
        require_deepspeed(torch.device("cpu"))


def test_nothing_in_a_zip_names_a_local_path():
    model = Path(shutil.copytree(practice_path("practice-sd"), "my-model")).absolute()
    with zipfile.ZipFile(go(quick(model=model, data=dataset(1), steps=1)).archive()) as archive:
        assert not [name for name in archive.namelist() if str(model.parent).encode() in archive.read(name)]
        assert b"Put the path of your copy" in archive.read("load.py")

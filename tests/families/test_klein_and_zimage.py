"""FLUX.2 klein and Z-Image, with the stock pipelines as the oracle."""

import math
import shutil
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from checks import base_pipeline, check_split
from full_size_plans import planned
from helpers import Loaded, assert_identical, checksum, dataset, distance, go, picture, quick, saved, stock, stop_at
from internals import (
    TURBO_ADAPTER,
    MemoryEstimate,
    ZImage,
    _layers_by_spelling,
    encode_texts,
    fits,
    generator,
    make_plan,
    read_lora,
)
from PIL import Image
from safetensors.torch import load_file, save_file

from diffusion_kit import UserError, check, practice_path
from diffusion_kit.data.images import load_image

MODELS = KLEIN, ZIMAGE = "untrained-flux2", "untrained-zimage"
PROMPTS = ["a heart", "a photo of sks heart on a beach"]


def first_call(model, action):
    "The inputs and the answer of the first call of `model` during `action`."
    seen = []
    with model.register_forward_hook(lambda _, *call: seen.append(call), with_kwargs=True):
        action()
    args, kwargs, answer = seen[0]
    return [*args, *(kwargs[name] for name in sorted(kwargs) if torch.is_tensor(kwargs[name]))], answer[0]


def pairs(count=3, size=(64, 64)):
    dataset(count, "after", [size], caption="swap the colours {}")
    Path("before").mkdir()
    for number in range(count):
        picture(10 + number, size).save(f"before/{number}.jpg")
    return {"model": KLEIN, "data": "after", "reference_data": "before", "resolution": size}


@pytest.mark.parametrize("size", [(32, 32), (48, 24)])
@pytest.mark.parametrize("model", MODELS)
def test_the_denoiser_is_given_what_the_pipeline_gives_it(model, size):
    loaded, pipe = Loaded(quick(model=model, resolution=size)), base_pipeline(model)
    family, denoiser = loaded.family, loaded.components.denoiser
    noisy = torch.randn(2, *family.noise_shape(size)[1:], generator=torch.manual_seed(0))
    options = {"width": size[0], "height": size[1], "sigmas": [0.3], "num_inference_steps": 1, "guidance_scale": 0}
    theirs, answer = first_call(
        pipe.transformer, lambda: pipe(prompt=list(PROMPTS), latents=noisy, **options, **family.pipeline_arguments())
    )
    inputs = loaded.encodings.conditioning(PROMPTS) | family.extra_inputs([], size)
    timesteps = pipe.scheduler.timesteps.expand(2)
    ours, own_answer = first_call(denoiser, lambda: family.predict(denoiser, noisy, timesteps, inputs))
    assert len(ours) == len(theirs) >= 3
    for own, other in zip([*ours, own_answer], [*theirs, answer], strict=True):
        is_shared = torch.is_tensor(own) and own.ndim < other.ndim  # positions, which the pipeline repeats
        torch.testing.assert_close(own.expand_as(other) if is_shared else own, other, atol=1e-4, rtol=1e-4)


def test_a_reference_is_given_as_the_pipeline_gives_it():
    loaded, pipe = Loaded(quick(batch_size=1, **pairs(1, (96, 64)))), base_pipeline(KLEIN)
    ours = loaded.given_to_denoiser()
    options = {"prompt": "a", "num_inference_steps": 1, "max_sequence_length": 32, "guidance_scale": 1}
    (_, states, ids, *_), _ = first_call(pipe.transformer, lambda: pipe(load_image("before/0.jpg"), **options))
    torch.testing.assert_close(ours["hidden_states"][:, 96:], states[:, 96:], atol=1e-4, rtol=1e-4)
    assert torch.equal(ours["img_ids"], ids[0])


@pytest.mark.parametrize("model", MODELS)
def test_a_preview_is_the_stock_pipelines_picture(model):
    run = go(
        quick(model=model, lr=0.01, preview_every=4, preview_prompts=["a heart"], preview_negative_prompt="a star")
    )
    noise = torch.randn(make_plan(run.config).method.family.noise_shape((32, 32)), generator=generator(0, "sample"))
    code = run.load_code().replace("num_inference_steps=4", "num_inference_steps=2")
    exec(code.replace("pipe(prompt", "pipe(latents=noise, prompt"), names := {"noise": noise})
    assert np.abs(np.asarray(names["image"], int) - np.asarray(load_image(run.previews[4][0]), int)).max() <= 1


@pytest.mark.parametrize(("model", "patch"), [(KLEIN, 1), (ZIMAGE, 2)])
def test_the_shift_follows_the_size(model, patch):
    objective = Loaded(quick(model=model), attach=False).family.objective()
    for side, mu in [(16, 0.5), (64, 1.15)]:
        clean = torch.zeros(1, 16, side * patch, side * patch)
        assert objective(clean, clean, torch.tensor([0.5])).timesteps == pytest.approx(1000 / (1 + math.exp(-mu)))


@pytest.mark.parametrize(("model", "layers"), [(KLEIN, 12 + 2 * 2), (ZIMAGE, 2 * 7)])
def test_the_targets_and_starting_from_a_lora(model, layers):
    first = go(quick(model=model, lr=0.01))
    weights = load_file(first.export().with_name("lora_comfy.safetensors"))
    assert len(weights) == 2 * layers and not any("refiner" in key for key in weights)
    save_file(
        {key.replace("transformer.", "diffusion_model.", 1): value for key, value in weights.items()},
        "start.safetensors",
    )
    second = go(quick(model=model, init_lora="start.safetensors", lr=1e-12, steps=1))
    assert distance(load_file(second.export()), weights) < 1e-6


KLEIN_ORIGINALS = [
    *(
        f"double_blocks.0.{stream}_{end}"
        for stream in ("img", "txt")
        for end in ("attn.qkv", "attn.proj", "mlp.0", "mlp.2")
    ),
    *(f"single_blocks.{block}.linear{number}" for block in (0, 1) for number in (1, 2)),
]


@pytest.mark.parametrize("is_kohya", [False, True])
@pytest.mark.parametrize(
    ("model", "names"),
    [
        (KLEIN, KLEIN_ORIGINALS),
        (ZIMAGE, [f"layers.0.attention.{end}" for end in ("qkv", "out")] + ["layers.1.feed_forward.w2"]),
    ],
)
def test_a_lora_under_the_original_names_is_read_as_diffusers_reads_it(model, names, is_kohya):
    family = Loaded(quick(model=model), attach=False).family
    layers, tensors = _layers_by_spelling(family), {}
    for name in names:
        fused = layers[name.replace(".", "_")]
        shapes = {"A": (2, fused[0].shape[1]), "B": (sum(layer.shape[0] for layer in fused), 2)}
        tensors |= {(name, side): torch.randn(shape, generator=generator(name, side)) for side, shape in shapes.items()}
    plain = {f"diffusion_model.{name}.lora_{side}.weight": value for (name, side), value in tensors.items()}
    sides = {"A": "down", "B": "up"}
    kohya = {f"lora_unet_{n.replace('.', '_')}.lora_{sides[side]}.weight": v for (n, side), v in tensors.items()}
    save_file(kohya if is_kohya else plain, "start.safetensors")
    ours = {
        f"transformer.{layer}.lora_{side}.weight": value
        for layer, pair in read_lora(Path("start.safetensors"), family)["transformer"].items()
        for side, value in zip("AB", pair, strict=True)
    }
    if model == KLEIN:
        theirs = diffusers.Flux2KleinPipeline.lora_state_dict(plain)
    else:  # diffusers' LoRA loader does not split these. Its converter of whole models splits them as q, k, v.
        theirs = {}
        for (name, side), value in tensors.items():
            parts = [name.replace("qkv", f"to_{part}") for part in "qkv"] if "qkv" in name else [name]
            for part, piece in zip(parts, value.chunk(len(parts)) if side == "B" else [value] * 3, strict=False):
                theirs[f"transformer.{part.replace('.out', '.to_out.0')}.lora_{side}.weight"] = piece
    assert ours.keys() == theirs.keys() and distance(ours, theirs) == 0


@pytest.mark.parametrize(
    ("folder", "is_turbo"),
    [("models--a--Z-Image-Turbo/snapshots/1", True), ("z_image_de_turbo", False), ("turbo-tests/Z-Image", False)],
)
def test_turbo_is_known_by_its_name(folder, is_turbo):
    shutil.copytree(practice_path(ZIMAGE), folder)
    assert bool(make_plan(quick(model=folder, data=dataset(1), resolution=32)).settings.training_adapter) == is_turbo


def test_files_that_would_fail_late_are_refused_in_the_plan():
    with pytest.raises(UserError, match="gone.safetensors"):
        make_plan(quick(model=ZIMAGE, training_adapter="gone.safetensors"))
    save_file({"model.diffusion_model.cap_embedder.0.weight": torch.zeros(1)}, "z.safetensors")
    with pytest.raises(UserError, match="holds no denoiser that is known"):
        make_plan(quick(model="z.safetensors", base_model=ZIMAGE, data=dataset(1)))


def test_dreambooth_keeps_the_encoders_tensor_names():
    file = Path(shutil.copytree(practice_path(ZIMAGE), "base"), "text_encoder/model.safetensors")
    weights = {f"model.{key.removeprefix('model.')}": value for key, value in load_file(file).items()}
    save_file(weights, file)
    run = go(quick("dreambooth", model="base", data=dataset(1), resolution=32, steps=1))
    assert load_file(run.export() / "text_encoder/model.safetensors").keys() == weights.keys()


def test_a_process_encodes_only_its_share_of_the_captions(monkeypatch):
    encodings, read = Loaded(quick(model=ZIMAGE), attach=False).encodings, []
    encoder = encodings.family.text_encoders["text_encoder"]
    tokenize = encoder.tokenize
    monkeypatch.setattr(encoder, "tokenize", lambda texts: read.extend(texts) or tokenize(texts))
    second_of_two = SimpleNamespace(rank=1, size=2, local_rank=1, local_size=2, barrier=nullcontext)
    encode_texts(encodings, ["text_encoder"], "abcdef", SimpleNamespace(report=lambda *_: None), second_of_two)
    assert read == ["b", "d", "f"]


@pytest.mark.parametrize("model", MODELS)
def test_masks_a_prior_recomputing_and_four_bits_together(model):
    dataset(2, sizes=[(32, 32), (64, 32)])
    picture(5).save("photos/0-masklabel.png")
    config = quick(model=model, data="photos", masked_loss=True, class_prompt="a heart", quantize=True, steps=2)
    loaded = Loaded(config)
    packed = [name for name, layer in loaded.components.denoiser.named_modules() if "4bit" in type(layer).__name__]
    assert len([name for name in packed if name.endswith("base_layer")]) >= 14
    check_split(config.replace(gradient_checkpointing=True), micro_batch=1)


def test_packing_nothing_and_training_qwen_are_refused(monkeypatch):
    with pytest.raises(UserError, match="`train_text_encoder` does not work"):
        make_plan(quick(model=ZIMAGE, train_text_encoder=True))
    monkeypatch.setattr(ZImage, "block_class", "NoSuchBlock")
    with pytest.raises(UserError, match="finds no layer"):
        make_plan(quick(model=ZIMAGE, quantize=True))


@pytest.mark.parametrize("model", MODELS)
def test_the_text_encoder_is_never_loaded_whole(model, loads):
    go(quick(model=model, steps=1, preview_every=1))
    assert "text_encoder" not in loads and "transformer" in loads


def test_turbos_adapter_is_trained_through_and_is_in_no_preview_or_export():
    shutil.copytree(practice_path(ZIMAGE), "Z-Image-Turbo")
    assert (
        make_plan(quick(model="Z-Image-Turbo", data=dataset(2), resolution=32)).settings.training_adapter
        == TURBO_ADAPTER
    )
    adapter = go(quick(model=ZIMAGE, lr=0.05, seed=1)).export()
    config = quick(model=ZIMAGE, lr=0.01, preview_every=4)
    plain, adapted = go(config), go(config.replace(out="adapted", training_adapter=adapter))
    merged = go(quick(model=ZIMAGE, init_lora=adapter, steps=1))
    assert adapted.metrics[0]["loss"] == pytest.approx(merged.metrics[0]["loss"], rel=1e-5)
    assert adapted.metrics[0]["loss"] != pytest.approx(plain.metrics[0]["loss"], rel=1e-2)
    assert checksum(adapted.previews[0][0]) == checksum(plain.previews[0][0])
    assert distance(load_file(adapted.export()), saved(adapted)) == 0
    assert (
        adapted.sample(adapted.config.preview_prompts[0], steps=2)[0].tobytes()
        == load_image(adapted.previews[4][0]).tobytes()
    )


def test_pairs_split_resume_and_are_part_of_the_run():
    config = quick(flip=True, preview_every=2, **pairs())
    straight = check_split(config, micro_batch=2)
    stopped = config.replace(out="stopped")
    go(stopped, stop_at(3))
    assert_identical(straight, go(stopped))
    assert (straight.path / "previews/step-000004/before-01.png").exists() and stock(straight)
    names = {"load_image": load_image}
    exec(straight.load_code().replace("before = None", "before = load_image('before/0.jpg').resize((128, 128))"), names)
    edited = straight.sample(names["prompt"], reference='"before/0.jpg" ')[0]
    assert names["image"].size == edited.size == (64, 64)
    picture(99, (64, 64)).save("before/0.jpg")
    with pytest.raises(UserError, match="before picture.*0.png"):
        go(stopped.replace(steps=5))


def test_unpaired_files_are_named():
    settings = pairs()
    Path("before/1.jpg").rename("before/spare.jpg")
    report = check("after", reference_data="before", resolution=64, progress=False)
    assert {(problem.path, problem.level) for problem in report.problems} == {
        ("1.png", "error"),
        ("spare.jpg", "warning"),
    }
    with pytest.raises(UserError, match="1.png: `reference_data` has no picture"):
        make_plan(quick(**settings))


@pytest.mark.parametrize("model", ["klein", "zimage"])
def test_a_t4_fits(model):
    plan = planned("T4", model, resolution=1024)
    print(plan.summary)
    assert plan.settings.size == (1024, 1024) and fits(MemoryEstimate(plan.method), plan.placement)


def test_an_edits_loading_lines_keep_the_pictures_shape():
    run = go(quick(**pairs(1, (128, 64)) | {"resolution": 64}, buckets=True, steps=1))
    names = {"photo": Image.open("before/0.jpg")}
    exec(run.load_code().replace("before = None", "before = photo"), names)
    assert names["image"].size == run.sample("a", reference="before/0.jpg")[0].size != (64, 64)

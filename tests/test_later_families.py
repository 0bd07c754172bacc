"""SDXL, CogVideoX and pivotal tuning: the installed pipelines as oracle, and the tests that every family must pass."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from checks import base_pipeline, check_export_is_the_trained_model, check_split
from conftest import edit_json
from diffusers import CogVideoXTransformer3DModel
from helpers import (
    CASES,
    assert_identical,
    clip,
    clips,
    dataset,
    go,
    of_case,
    picture,
    quick,
    remember_start,
    saved,
    stock,
    stop_at,
)
from PIL import Image
from sentencepiece import SentencePieceTrainer

from diffusion_kit import UserError, practice_path
from diffusion_kit.data.clips import unrolled
from diffusion_kit.data.prepared import prepare
from diffusion_kit.methods.base import trainable
from diffusion_kit.randomness import generator
from diffusion_kit.training.examples import Examples, slot_losses
from diffusion_kit.training.plan import make_plan

PROMPT = "a photo of sks heart"


def attached(config):
    plan = make_plan(config)
    plan.method.attach(plan.models)
    return plan


def given_to(model, action):
    seen = []
    with model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs), with_kwargs=True):
        action()
    return seen[0]


def given_in_training(plan):
    family, slots = plan.models.family, Examples(plan, []).slots(0)[:1]
    return given_to(
        plan.models.live[family.denoiser], lambda: slot_losses(plan.models, family.objective(plan.config), slots)
    )


@pytest.mark.parametrize(("original", "crop"), [((48, 32), (0, 0)), ((96, 128), (16, 0)), ((200, 64), (0, 26))])
def test_sdxl_is_given_what_its_pipeline_gives(original, crop):
    plan = attached(quick(model="untrained-sdxl", data=[picture(0, original)], prompt=PROMPT, resolution=(48, 32)))
    pipe, ours = base_pipeline("untrained-sdxl"), given_in_training(plan)
    options = {"width": 48, "height": 32, "original_size": original[::-1], "crops_coords_top_left": crop}
    theirs = given_to(pipe.unet, lambda: pipe(PROMPT, num_inference_steps=1, guidance_scale=1, **options))
    for name in ("encoder_hidden_states", "added_cond_kwargs"):
        torch.testing.assert_close(ours[name], theirs[name])


@pytest.mark.parametrize("zeros", [True, False])
def test_an_sdxl_preview_is_the_pipelines_picture(zeros):
    folder = shutil.copytree(practice_path("untrained-sdxl"), "model")
    edit_json(Path(folder, "model_index.json"), force_zeros_for_empty_prompt=zeros)
    models = attached(quick(model=folder, data="practice-subject")).models
    assert bool(models.conditioning(["", PROMPT])["prompt_embeds"][0].any()) != zeros
    options = {"width": 48, "height": 32, "num_inference_steps": 3, "guidance_scale": 4}
    theirs = base_pipeline(folder)(PROMPT, generator=generator(3, "sample"), **options).images[0]
    assert abs(np.asarray(models.sample(PROMPT, 3, (48, 32), 3, 4), int) - theirs).max() <= 1


def test_sdxl_with_a_new_token_is_given_what_its_pipeline_gives():
    run = go(of_case("sdxl-pivotal", ema=False))
    plan, pipe = make_plan(run.config), stock(run)
    plan.method.attach_export(plan.models, run.export(), 1.0)
    ours, theirs = plan.models.conditioning(["a <toy> on a beach"]), pipe.encode_prompt("a <toy> on a beach")
    torch.testing.assert_close([ours["prompt_embeds"], ours["pooled_prompt_embeds"]], [theirs[0], theirs[2]])


def test_the_vae_stays_out_of_fp16():
    models = attached(quick(model="untrained-sdxl", precision="fp16")).models
    assert (models.live["unet"].conv_in.weight.dtype, models.visit("vae").dtype) == (torch.float16, torch.float32)


@pytest.fixture(scope="module", params=["2B", "1.0", "1.5"])
def cogvideox(request, tmp_path_factory):
    folder = shutil.copytree(practice_path("untrained-cogvideox"), tmp_path_factory.mktemp("models") / "video")
    config = CogVideoXTransformer3DModel.load_config(folder / "transformer")
    config |= {"patch_size_t": 2 if request.param == "1.5" else None, "sample_width": 10, "sample_height": 6}
    torch.manual_seed(0)
    model = CogVideoXTransformer3DModel.from_config(
        config | {"use_rotary_positional_embeddings": request.param != "2B"}
    )
    model.save_pretrained(folder / "transformer")
    return str(folder)


@pytest.mark.parametrize("frames", [9, 13])
@pytest.mark.parametrize("size", [(80, 48), (32, 48), (64, 16)])
def test_cogvideox_is_given_what_its_pipeline_gives(cogvideox, size, frames):
    data = [clip("a.mp4", range(0, 240, 5), size=size)]
    plan = attached(quick(model=cogvideox, data=data, prompt=PROMPT, resolution=size, frames=frames, buckets=False))
    pipe, ours = base_pipeline(cogvideox), given_in_training(plan)
    options = {"width": size[0], "height": size[1], "num_frames": frames, "max_sequence_length": 24}
    theirs = given_to(
        pipe.transformer, lambda: pipe(PROMPT, num_inference_steps=1, guidance_scale=1, output_type="latent", **options)
    )
    assert ours["hidden_states"].shape == theirs["hidden_states"].shape
    assert (ours["image_rotary_emb"] is None) != pipe.transformer.config.use_rotary_positional_embeddings
    for name in ("encoder_hidden_states", "image_rotary_emb"):
        torch.testing.assert_close(ours[name], theirs[name])


def test_cogvideox_latents_noise_and_previews_are_its_pipelines(cogvideox):
    plan = attached(quick(model=cogvideox, data=[clip("a.mp4", range(0, 240, 5))], prompt=PROMPT, resolution=(48, 32)))
    pipe, options = base_pipeline(cogvideox), {"width": 48, "height": 32, "num_frames": 9, "max_sequence_length": 24}
    entry = plan.models.cache.get(*plan.models.latent_job(plan.items[0], (48, 32, 9), False))

    pixels = pipe.video_processor.preprocess_video(prepare(plan.items[0], (48, 32, 9), plan.config.fps)[0])
    decoded, ours = [], {"latents": entry["mean"].transpose(1, 2)}
    with pipe.vae.decoder.register_forward_pre_hook(lambda _, args: decoded.append(args[0])):
        pipe(PROMPT, num_inference_steps=1, callback_on_step_end=lambda *_: dict(ours), **options)
    torch.testing.assert_close(decoded[0], pipe.vae.encode(pixels).latent_dist.mean)

    clean, noise = torch.randn(2, 3, 4, 2, 4, 4)
    lesson = plan.models.family.objective(plan.config)(clean, noise, torch.tensor([0.0, 0.4, 0.9999]))
    torch.testing.assert_close(lesson.noisy, pipe.scheduler.add_noise(clean, noise, lesson.timesteps))
    torch.testing.assert_close(lesson.target, pipe.scheduler.get_velocity(clean, noise, lesson.timesteps))

    theirs = pipe(PROMPT, generator=generator(3, "sample"), num_inference_steps=3, guidance_scale=4, **options).frames[
        0
    ]
    frames, rate = unrolled(plan.models.sample(PROMPT, 3, (48, 32), 3, 4))
    assert rate == plan.config.fps and abs(np.asarray(frames, int) - np.asarray(theirs)).max() <= 1


def test_a_tokenizer_stored_as_cogvideoxs_is():
    folder = Path(shutil.copytree(practice_path("untrained-cogvideox"), "model"), "tokenizer")
    (folder / "tokenizer.json").unlink()
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    SentencePieceTrainer.train(sentence_iterator=iter([PROMPT]), model_prefix=folder / "spiece", vocab_size=14, **ids)
    tokenizer = make_plan(quick(model="model", data="practice-clips")).models.tokenizers["text_encoder"]
    assert tokenizer.decode(tokenizer.encode(PROMPT), skip_special_tokens=True) == PROMPT


def with_data(name, **changes):
    pictures = {
        "data": dataset(5, sizes=[(32, 32), (64, 32), (24, 48)]),
        "trigger": "sks heart",
        "caption_dropout": 0.3,
    }
    return of_case(name, **(clips() if name == "cogvideox" else pictures) | changes)


@pytest.mark.parametrize("name", CASES)
def test_any_split_gives_the_same_weights(name):
    check_split(with_data(name, batch_size=5, noise_offset=0.05), micro_batch=2)


@pytest.mark.parametrize("name", CASES)
def test_a_resume_changes_no_bit(name):
    config = with_data(name)
    straight, watched = go(config), config.replace(out="stopped", preview_every=2, preview_prompts=["a heart"])
    assert go(watched, stop_at(3)).state == "stopped"
    assert_identical(straight, go(watched))


@pytest.mark.parametrize("name", CASES)
def test_stock_diffusers_loads_the_trained_model(name):
    check_export_is_the_trained_model(of_case(name, ema=False, max_norm=None, max_grad_norm=1, lr=3e-3))


@pytest.mark.parametrize("name", ["sdxl-lora", "sdxl-dreambooth", "cogvideox"])
def test_one_examples_loss_is_fitted_to_under_half(name):
    plan = attached(of_case(name, rank=16, alpha=16, batch_size=1))
    slots, objective = Examples(plan, []).slots(0), plan.models.family.objective(plan.config)
    optimizer, losses = torch.optim.AdamW(trainable(plan.models).values(), 1e-2), []
    for _ in range(200):
        losses.append(slot_losses(plan.models, objective, slots).sum())
        optimizer.zero_grad()
        losses[-1].backward()
        assert all(p.grad is not None for p in trainable(plan.models).values())
        optimizer.step()
    print(name, losses[-1].item() / losses[0].item())
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("model", ["practice-sd", "untrained-sdxl"])
def test_pivotal_tuning_has_two_rates(model):
    start = {}
    run = go(quick(model=model, steps=1, lr=1e-4, token_lr=3e-2, weight_decay=0), remember_start(start))
    moved = {name: (value - start[name]).abs().max().item() for name, value in saved(run).items()}
    assert max(v for k, v in moved.items() if "lora" in k) == pytest.approx(1e-4, rel=0.02)  # Adam's first step
    tokens = [v for k, v in moved.items() if "lora" not in k]
    assert tokens == pytest.approx([3e-2] * (1 + ("xl" in model)), rel=0.02)


def test_an_earlier_pivotal_step_is_exported_whole_from_its_preview():
    run = go(of_case("sdxl-pivotal", preview_every=2, preview_prompts=["a <toy>"]))
    files = {path.name for path in run.export(2).parent.glob("*.safetensors")}
    assert files == {"pytorch_lora_weights.safetensors", "lora_comfy.safetensors", "learned_embeds.safetensors"}
    assert abs(np.asarray(run.sample("a <toy>", step=2)[0], int) - Image.open(run.previews[2][0])).max() <= 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "dreambooth"}, "Use the method lora"),
        ({"token_lr": 0.01}, "does not work on CogVideoX"),
        ({"train_text_encoder": True}, "`train_text_encoder` does not work"),
        ({"frames": 16}, "Try 17"),
        ({"resolution": (40, 32)}, "multiples of 16"),
        ({"resolution": (32, 80)}, "at most 64x64"),
        ({"frames": 25, "buckets": False}, "too short: 17 of the 25"),
    ],
)
def test_what_cogvideox_cannot_do_is_refused_before_loading(changes, message, loads):
    with pytest.raises(UserError, match=message):
        go(quick(model="untrained-cogvideox").replace(**changes))
    assert not loads

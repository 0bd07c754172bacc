"""CogVideoX, with the installed pipeline as oracle."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from checks import base_pipeline
from diffusers import CogVideoXTransformer3DModel
from helpers import (
    Loaded,
    clip,
    given_to,
    go,
    quick,
)
from internals import generator, make_plan, prepare, unrolled
from sentencepiece import SentencePieceTrainer

from diffusion_kit import UserError, practice_path

PROMPT = "a photo of sks heart"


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
    loaded = Loaded(quick(model=cogvideox, data=data, prompt=PROMPT, resolution=size, frames=frames, buckets=False))
    pipe, ours = base_pipeline(cogvideox), loaded.given_to_denoiser()
    options = {"width": size[0], "height": size[1], "num_frames": frames, "max_sequence_length": 24}
    theirs = given_to(
        pipe.transformer, lambda: pipe(PROMPT, num_inference_steps=1, guidance_scale=1, output_type="latent", **options)
    )
    assert ours["hidden_states"].shape == theirs["hidden_states"].shape
    assert (ours["image_rotary_emb"] is None) != pipe.transformer.config.use_rotary_positional_embeddings
    for name in ("encoder_hidden_states", "image_rotary_emb"):
        torch.testing.assert_close(ours[name], theirs[name])


def test_cogvideox_latents_noise_and_previews_are_its_pipelines(cogvideox):
    loaded = Loaded(quick(model=cogvideox, data=[clip("a.mp4", range(0, 240, 5))], prompt=PROMPT, resolution=(48, 32)))
    pipe, options = base_pipeline(cogvideox), {"width": 48, "height": 32, "num_frames": 9, "max_sequence_length": 24}
    entry = loaded.latents((48, 32, 9))

    pixels = pipe.video_processor.preprocess_video(prepare(loaded.items[0], (48, 32, 9))[0])
    decoded, ours = [], {"latents": entry["mean"].transpose(1, 2)}
    with pipe.vae.decoder.register_forward_pre_hook(lambda _, args: decoded.append(args[0])):
        pipe(PROMPT, num_inference_steps=1, callback_on_step_end=lambda *_: dict(ours), **options)
    torch.testing.assert_close(decoded[0], pipe.vae.encode(pixels).latent_dist.mean)

    clean, noise = torch.randn(2, 3, 4, 2, 4, 4)
    noised = loaded.family.objective()(clean, noise, torch.tensor([0.0, 0.4, 0.9999]))
    torch.testing.assert_close(noised.noisy, pipe.scheduler.add_noise(clean, noise, noised.timesteps))
    torch.testing.assert_close(noised.target, pipe.scheduler.get_velocity(clean, noise, noised.timesteps))

    theirs = pipe(PROMPT, generator=generator(3, "sample"), num_inference_steps=3, guidance_scale=4, **options).frames[
        0
    ]
    frames, rate = unrolled(loaded.sample(PROMPT, 3, (48, 32), 3, 4))
    assert rate == loaded.family.settings.fps and abs(np.asarray(frames, int) - np.asarray(theirs)).max() <= 1


def test_a_tokenizer_stored_as_cogvideoxs_is():
    folder = Path(shutil.copytree(practice_path("untrained-cogvideox"), "model"), "tokenizer")
    (folder / "tokenizer.json").unlink()
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    SentencePieceTrainer.train(sentence_iterator=iter([PROMPT]), model_prefix=folder / "spiece", vocab_size=14, **ids)
    tokenizer = (
        make_plan(quick(model="model", data="practice-clips")).method.family.text_encoders["text_encoder"].tokenizer
    )
    assert tokenizer.decode(tokenizer.encode(PROMPT), skip_special_tokens=True) == PROMPT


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

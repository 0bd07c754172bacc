"""SDXL, with the installed pipeline as oracle."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from checks import base_pipeline
from conftest import edit_json
from helpers import (
    Loaded,
    given_to,
    go,
    of_case,
    picture,
    quick,
    stock,
)
from internals import generator

from diffusion_kit import practice_path

PROMPT = "a photo of sks heart"


@pytest.mark.parametrize(("original", "crop"), [((48, 32), (0, 0)), ((96, 128), (16, 0)), ((200, 64), (0, 26))])
def test_sdxl_is_given_what_its_pipeline_gives(original, crop):
    loaded = Loaded(quick(model="untrained-sdxl", data=[picture(0, original)], prompt=PROMPT, resolution=(48, 32)))
    pipe, ours = base_pipeline("untrained-sdxl"), loaded.given_to_denoiser()
    options = {"width": 48, "height": 32, "original_size": original[::-1], "crops_coords_top_left": crop}
    theirs = given_to(pipe.unet, lambda: pipe(PROMPT, num_inference_steps=1, guidance_scale=1, **options))
    for name in ("encoder_hidden_states", "added_cond_kwargs"):
        torch.testing.assert_close(ours[name], theirs[name])


@pytest.mark.parametrize("zeros", [True, False])
def test_an_sdxl_preview_is_the_pipelines_picture(zeros):
    folder = shutil.copytree(practice_path("untrained-sdxl"), "model")
    edit_json(Path(folder, "model_index.json"), force_zeros_for_empty_prompt=zeros)
    loaded = Loaded(quick(model=folder, data="practice-subject"))
    assert bool(loaded.encodings.conditioning(["", PROMPT])["prompt_embeds"][0].any()) != zeros
    options = {"width": 48, "height": 32, "num_inference_steps": 3, "guidance_scale": 4}
    theirs = base_pipeline(folder)(PROMPT, generator=generator(3, "sample"), **options).images[0]
    assert abs(np.asarray(loaded.sample(PROMPT, 3, (48, 32), 3, 4), int) - theirs).max() <= 1


def test_sdxl_with_a_new_token_is_given_what_its_pipeline_gives():
    run = go(of_case("sdxl-pivotal", ema=False))
    loaded, pipe = Loaded(run.config, attach=False), stock(run)
    loaded.plan.method.attach_export(loaded.components, run.export().parent, 1.0)
    ours, theirs = loaded.encodings.conditioning(["a <toy> on a beach"]), pipe.encode_prompt("a <toy> on a beach")
    torch.testing.assert_close([ours["prompt_embeds"], ours["pooled_prompt_embeds"]], [theirs[0], theirs[2]])


def test_the_vae_stays_out_of_fp16():
    loaded = Loaded(quick(model="untrained-sdxl", precision="fp16"))
    assert (loaded.components.denoiser.conv_in.weight.dtype, loaded.components.load_codec().dtype) == (
        torch.float16,
        torch.float32,
    )

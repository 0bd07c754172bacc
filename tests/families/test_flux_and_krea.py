"""FLUX.1 and Krea 2, with the installed pipelines as the oracle."""

import math
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from checks import base_pipeline
from full_size_plans import planned
from helpers import Loaded, given_to, go, quick
from internals import MemoryEstimate, _layers_by_spelling, fits, generator, make_plan, packed, read_lora, unpacked
from safetensors.torch import load_file, save_file

from diffusion_kit import UserError
from diffusion_kit.data.images import load_image

MODELS = FLUX, KREA = "untrained-flux", "untrained-krea2"
PROMPTS = ["a heart", "a photo of sks heart on a beach, " * 9]  # the second is cut off


@pytest.mark.parametrize("size", [(32, 32), (48, 24)])
@pytest.mark.parametrize("model", MODELS)
@torch.no_grad()
def test_the_denoiser_is_given_what_the_pipeline_gives_it(model, size):
    loaded, pipe = Loaded(quick(model=model, resolution=size)), base_pipeline(model)
    family, denoiser = loaded.family, loaded.components.denoiser
    noisy = torch.randn(2, *family.latent_shape(size), generator=torch.manual_seed(0))
    assert torch.equal(packed(noisy), pipe._pack_latents(noisy, *noisy.shape))
    options = {"width": size[0], "height": size[1], "sigmas": [0.3], "num_inference_steps": 1, "guidance_scale": 1}
    options |= family.pipeline_arguments()
    theirs = given_to(pipe.transformer, lambda: pipe(list(PROMPTS), latents=packed(noisy), **options))
    inputs = loaded.encodings.conditioning(PROMPTS) | family.extra_inputs([], size)
    arguments = denoiser, noisy, pipe.scheduler.timesteps.expand(2), inputs
    ours, answer = given_to(denoiser, lambda: family.predict(*arguments)), pipe.transformer(**theirs)[0]
    torch.testing.assert_close(family.predict(*arguments), unpacked(answer, noisy.shape), atol=1e-4, rtol=1e-4)
    for given in (ours, theirs) if model == KREA else ():  # whose padding lies elsewhere
        given["encoder_hidden_states"] = given["encoder_hidden_states"][given.pop("encoder_attention_mask")]
    for name in ours:
        torch.testing.assert_close(ours[name], theirs[name], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("model", "negative"), [(FLUX, None), (KREA, "a star, " * 12)])
def test_a_preview_is_the_stock_pipelines_picture(model, negative, loads):
    watching = {"preview_every": 4, "preview_prompts": ["a heart"], "preview_negative_prompt": negative}
    run = go(quick(model=model, lr=0.01, max_sequence_length=128, **watching))
    assert ("text_encoder_2" if model == FLUX else "text_encoder") not in loads  # it is streamed
    noise = torch.randn(make_plan(run.config).method.family.noise_shape((32, 32)), generator=generator(0, "sample"))
    code = run.load_code().replace("num_inference_steps=4", "num_inference_steps=2")
    exec(code.replace("pipe(prompt", "pipe(latents=noise, prompt"), names := {"noise": noise})
    assert np.abs(np.asarray(names["image"], int) - np.asarray(load_image(run.previews[4][0]), int)).max() <= 1


@pytest.mark.parametrize(("model", "most"), [(FLUX, 64), (KREA, 80)])
def test_the_shift_follows_the_size(model, most):
    objective = make_plan(quick(model=model)).method.family.objective()
    for side, mu in [(16, 0.5), (most, 1.15)]:
        clean = torch.zeros(1, 4, 2 * side, 2 * side)
        assert objective(clean, clean, torch.tensor([0.5])).timesteps == pytest.approx(1000 / (1 + math.exp(-mu)))


def test_flux_adapts_its_blocks_only_and_takes_no_negative_prompt():
    run = go(quick(model=FLUX, steps=1))
    assert len(weights := load_file(run.export())) == 2 * (12 + 2 * 5) and all("blocks" in key for key in weights)
    with pytest.raises(UserError, match="no negative prompt"):
        run.sample("a heart", negative_prompt="a star")


ORIGINALS = {
    "flux": [
        *(
            f"double_blocks.{block}.{stream}_{end}"
            for block in range(19)
            for stream in ("img", "txt")
            for end in ("attn.qkv", "attn.proj", "mlp.0", "mlp.2", "mod.lin")
        ),
        *(f"single_blocks.{block}.{end}" for block in range(38) for end in ("linear1", "linear2", "modulation.lin")),
        *("img_in", "txt_in", "final_layer.linear", "final_layer.adaLN_modulation.1"),
        *(f"{part}_in.{end}_layer" for part in ("time", "vector", "guidance") for end in ("in", "out")),
    ],
    "krea2": [
        *(f"blocks.3.attn.{end}" for end in ("wq", "wk", "wv", "wo", "gate")),
        *(f"txtfusion.refiner_blocks.1.mlp.{end}" for end in ("gate", "up", "down")),
        *("first", "last.linear", "tmlp.0", "tmlp.2", "tproj.1", "txtmlp.1", "txtmlp.3", "txtfusion.projector"),
    ],
}


@pytest.mark.parametrize("model", ORIGINALS)
def test_a_full_size_lora_under_the_original_names_is_read_as_diffusers_reads_it(model):
    family, tensors = planned("H100", model).method.family, {}
    layers = _layers_by_spelling(family)
    for name in ORIGINALS[model]:
        fused = layers[name.replace(".", "_")]
        shapes = {"A": (1, fused[0].shape[1]), "B": (sum(layer.shape[0] for layer in fused), 1)}
        tensors |= {(name, side): torch.randn(shape, generator=generator(name, side)) for side, shape in shapes.items()}
    plain = {f"diffusion_model.{name}.lora_{side}.weight": value for (name, side), value in tensors.items()}
    sides = {"A": "down", "B": "up"}
    kohya = {f"lora_unet_{n.replace('.', '_')}.lora_{sides[side]}.weight": v for (n, side), v in tensors.items()}
    theirs = getattr(diffusers, family.pipeline).lora_state_dict(dict(kohya if model == "flux" else plain))
    theirs = {f"transformer.{key.removeprefix('transformer.')}": value for key, value in theirs.items()}
    for spelled in (plain, kohya):
        save_file(spelled, "start.safetensors")
        ours = {
            f"transformer.{layer}.lora_{side}.weight": value
            for layer, pair in read_lora(Path("start.safetensors"), family)["transformer"].items()
            for side, value in zip("AB", pair, strict=True)
        }
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("model", "bits"), [("wan", 0), ("zimage", 8), ("flux", 4), ("krea2", 4)])
def test_the_default_run_fits_a_t4_in_plain_and_in_safe_fp16(model, bits):
    plan = planned("T4", model)
    print(plan.summary)
    estimate = MemoryEstimate(plan.method)
    assert fits(estimate, plan.placement) and fits(estimate, plan.safe_placement) and plan.placement.quantize == bits

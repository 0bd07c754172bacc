"""The installed pipelines are the oracle for what a denoiser is given."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate.utils import send_to_device
from checks import base_pipeline
from diffusers import DDPMScheduler
from diffusers.training_utils import compute_density_for_timestep_sampling, compute_loss_weighting_for_sd3, compute_snr
from helpers import METHODS, Loaded, OnStart, denoiser, full, given_to, go, picture, quick
from internals import Diffusion, FlowMatching, generator, losses
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from diffusion_kit import UserError, practice_path
from diffusion_kit.ema import EMA

PROMPT = "a photo of sks heart on a red background"


@pytest.fixture(params=["v", "epsilon", "sd3", "sd3 with T5", "sd3 with T5 off"])
def pair(request, epsilon_sd, sd3_with_t5):
    "Our plan and the stock pipeline, for one model."
    kind = request.param
    model = {"v": "practice-sd", "epsilon": epsilon_sd, "sd3": "practice-sd3"}.get(kind, sd3_with_t5)
    more = {"max_sequence_length": 9, "t5": kind == "sd3 with T5"} if "sd3" in kind else {}
    ours = Loaded(quick(model=model, data=[picture(0, (48, 32))], prompt=PROMPT, resolution=(48, 32), **more))
    pipe = base_pipeline(model)
    if kind.endswith("off"):
        pipe.text_encoder_3 = pipe.tokenizer_3 = None
    return ours, pipe, {"max_sequence_length": 9} if more else {}


def test_the_conditioning_in_training_is_the_pipelines(pair):
    loaded, pipe, options = pair
    family, ours = loaded.family, loaded.given_to_denoiser()
    prompt = loaded.examples.of_update(0)[0].sample.caption
    theirs = given_to(
        getattr(pipe, family.denoiser), lambda: pipe(prompt, num_inference_steps=2, guidance_scale=1, **options)
    )
    for name in {"encoder_hidden_states", "pooled_projections"} & theirs.keys():
        torch.testing.assert_close(ours[name], theirs[name])
    if options:
        assert bool(ours["encoder_hidden_states"][:, 24:].any()) == family.settings.t5


def test_latents_are_scaled_as_the_pipeline_unscales_them(pair):
    loaded, pipe, options = pair
    assert pipe.vae.config.shift_factor or not options
    entry = loaded.latents((48, 32))
    with torch.no_grad():
        posterior = pipe.vae.encode(pipe.image_processor.preprocess(picture(0, (48, 32)))).latent_dist

    def end_with_ours(pipe, index, timestep, values):
        return {"latents": entry["mean"] + entry["std"]}

    decoded = []
    with pipe.vae.post_quant_conv.register_forward_pre_hook(lambda _, args: decoded.append(args[0])):
        pipe(PROMPT, width=48, height=32, num_inference_steps=1, callback_on_step_end=end_with_ours, **options)
    torch.testing.assert_close(decoded[0], posterior.mean + posterior.std)


def test_a_preview_is_the_pipelines_picture(pair):
    loaded, pipe, options = pair
    ours = loaded.sample(PROMPT, 3, (48, 32), steps=4, guidance=2.5)
    options |= {"width": 48, "height": 32, "num_inference_steps": 4, "guidance_scale": 2.5}
    theirs = pipe(PROMPT, generator=generator(3, "sample"), **options).images[0]
    assert abs(np.asarray(ours, int) - theirs).max() <= 1


def test_an_epsilon_model_is_asked_for_the_noise(epsilon_sd):
    ours = Loaded(quick(model=epsilon_sd, data=[picture(0)], prompt=PROMPT))
    clean, noise = torch.randn(2, 3, 4, 8, 8)
    noised = ours.family.objective()(clean, noise, torch.tensor([0.0, 0.4, 0.99999]))
    scheduler = DDPMScheduler.from_pretrained(epsilon_sd, subfolder="scheduler")
    assert noised.timesteps.tolist() == [0, 400, 999]
    assert torch.equal(noised.target, noise)
    torch.testing.assert_close(noised.noisy, scheduler.add_noise(clean, noise, noised.timesteps))


@pytest.mark.parametrize("predicts_v", [False, True])
def test_min_snr(predicts_v):
    scheduler, zeros = DDPMScheduler(), torch.zeros(50, 1)
    noised = Diffusion(scheduler.alphas_cumprod, predicts_v, 5.0)(zeros, zeros, torch.linspace(0, 1, 50))
    snr = compute_snr(scheduler, noised.timesteps)
    torch.testing.assert_close(noised.weights, snr.clamp(max=5) / (snr + predicts_v), rtol=1e-3, atol=1e-6)
    assert Diffusion(torch.tensor([0.5, 0.0]), predicts_v, 5.0)(zeros, zeros, torch.ones(50)).weights.isfinite().all()


@pytest.mark.parametrize("sampling", ["logit_normal", "uniform", "mode"])
def test_noise_levels_have_diffusers_densities(sampling):
    theirs = compute_density_for_timestep_sampling(sampling, 100_000, 0.5, 1.2, 1.29, generator=torch.manual_seed(0))
    levels = torch.linspace(0.05, 0.95, 19)
    ours = FlowMatching(1.0, sampling=sampling, logit_mean=0.5, logit_std=1.2).sigmas(levels)
    torch.testing.assert_close(ours, theirs.quantile(levels), atol=0.01, rtol=0)


@pytest.mark.parametrize("weighting", ["none", "sigma_sqrt", "cosmap"])
def test_weightings_are_diffusers(weighting):
    noised = FlowMatching(3.0, weighting=weighting)(torch.zeros(9, 1), torch.zeros(9, 1), torch.linspace(0, 1, 9))
    torch.testing.assert_close(noised.weights, compute_loss_weighting_for_sd3(weighting, noised.timesteps / 1000))


@pytest.mark.parametrize(
    ("method", "setting"),
    [
        ("textual_inversion", {"min_snr_gamma": 1}),
        ("textual_inversion", {"noise_offset": 0.1}),
        ("lora", {"timestep_sampling": "uniform"}),
        ("lora", {"logit_mean": 1}),
        ("lora", {"loss_weighting": "sigma_squared"}),
    ],
)
def test_loss_settings_reach_the_loss(method, setting):
    plain, changed = (go(quick(method, steps=1, **more)).metrics[0]["loss"] for more in ({}, setting))
    assert abs(changed - plain) > 1e-3 * plain


class NoStrayTensors(TorchDispatchMode):
    "Fails, as CUDA does, on an operation that mixes a CPU tensor with one on the device."

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.ndim]
        assert len({tensor.device for tensor in tensors}) <= 1, f"a stray tensor in {function}"
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("stray", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_everything_is_on_the_device(method, stray, sd3_with_t5):
    more = {"model": sd3_with_t5, "max_sequence_length": 4} if method == "lora" else {"min_snr_gamma": 5}
    ours = Loaded(full(method, data="practice-subject", noise_offset=0.1, **more))
    components, batch = ours.components, send_to_device(ours.batch(), "meta")
    components.models.to("meta")
    for encoder in set(components.models) - {ours.family.denoiser}:
        components.models[encoder].set_attn_implementation("eager")  # the default inspects its mask's values
    if stray:
        batch = batch._replace(weights=torch.ones(len(batch.weights)))

    def update():
        ema = EMA(components.trainable().values())
        with NoStrayTensors():
            losses(components, batch).sum().backward()
            ema.update()

    if stray:
        with pytest.raises(AssertionError, match="stray"):
            update()
    else:
        update()


@pytest.mark.parametrize("method", METHODS)
def test_gradient_checkpointing_recomputes_and_changes_nothing(method):
    calls, losses = {}, {}
    for on in (False, True):
        calls[on] = counts = {}

        def count(trainer, counts=counts):
            for name, model in trainer.models.items():
                layer = next(m for key, m in model.named_modules() if key.endswith(("to_q", "q_proj")))
                layer.register_forward_pre_hook(
                    lambda *_, name=name: counts.update({name: counts.get(name, 0) + torch.is_grad_enabled()})
                )

        run = go(full(method, steps=3, gradient_checkpointing=on), OnStart(count))
        losses[on] = [line["loss"] for line in run.metrics]
    assert len(calls[True]) > 1 and calls[True] == {name: 2 * times for name, times in calls[False].items()}
    assert losses[True] == pytest.approx(losses[False], rel=1e-5)


def test_frozen_encoders_have_left_and_previews_load_only_the_vae(sd3_with_t5, loads):
    def look(trainer):
        assert list(trainer.models) == ["transformer"]
        loads.clear()

    run = go(quick(model=sd3_with_t5, data="practice-subject", max_sequence_length=4, preview_every=2), OnStart(look))
    assert set(loads) == {"vae"} and list(run.previews) == [0, 2, 4]


def test_dropout_in_a_models_config_is_off():
    folder = shutil.copytree(practice_path("practice-sd"), "dropping")
    for file, key in (("unet/config.json", "dropout"), ("text_encoder/config.json", "attention_dropout")):
        path = Path(folder, file)
        path.write_text(json.dumps(json.loads(path.read_text()) | {key: 0.5}))
    config = quick("textual_inversion", data="practice-subject", lr=0.01, flip=True)
    a, b = go(config.replace(model=folder)), go(config.replace(out="plain"))
    assert [line["loss"] for line in a.metrics] == [line["loss"] for line in b.metrics]


def test_a_model_with_only_fp16_files_loads():
    folder = Path(shutil.copytree(practice_path("practice-sd"), "variant"))
    for path in list(folder.rglob("*.safetensors")):
        path.rename(path.with_suffix(".fp16.safetensors"))
    dtypes = []
    go(quick(model=folder, data="practice-subject", steps=1), lambda trainer: dtypes.append(denoiser(trainer).dtype))
    assert dtypes == [torch.float32]


def test_missing_weights_are_an_error_not_random_numbers():
    folder = Path(shutil.copytree(practice_path("practice-sd"), "holed"))
    path = folder / "text_encoder/model.safetensors"
    save_file(dict(list(load_file(path).items())[1:]), path)
    with pytest.raises(UserError, match="text_encoder .* lacks weights"):
        go(quick(model=folder, data="practice-subject"))

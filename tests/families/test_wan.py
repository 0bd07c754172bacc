"""Every kind of Wan, with the installed pipelines as the oracle."""

import copy
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from checks import check_export_is_the_trained_model, check_split
from full_size_plans import PeakMemory, planned
from helpers import Loaded, assert_identical, clip, dataset, given_to, go, picture, quick, stock, stop_at
from internals import Form, generator, make_plan, prepare, training_objective, unrolled
from safetensors.torch import load_file
from wan_variants import VARIANTS, wan

from diffusion_kit import UserError, sweep
from diffusion_kit.data.images import load_image

pytestmark = pytest.mark.filterwarnings("ignore:With `expert`")
PROMPT = "a  photo of &amp; sks heart"


def pipeline_for(settings):
    "The stock one, in which the run's expert does every step."
    kind = diffusers.WanImageToVideoPipeline if settings.first_frame else diffusers.WanPipeline
    pipe = kind.from_pretrained("wan")
    pipe.set_progress_bar_config(disable=True)
    if settings.expert:
        pipe.register_to_config(boundary_ratio=0 if settings.expert == "high" else 2)
    return pipe, pipe.transformer_2 if settings.expert == "low" else pipe.transformer


@pytest.mark.parametrize(("size", "frames"), [((48, 32), 9), ((32, 64), 5)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_denoiser_and_a_preview_get_what_the_pipeline_gives(variant, size, frames):
    shape = {"data": [clip("a.mp4", range(0, 240, 5), size=size)], "resolution": size, "frames": frames}
    loaded = Loaded(quick(**wan(variant) | shape, prompt=PROMPT, buckets=False, batch_size=1))
    family, settings, batch = loaded.family, loaded.plan.settings, loaded.batch()
    pipe, stock_denoiser = pipeline_for(settings)
    window = loaded.examples.of_update(0)[0].sample.item
    first = prepare(window, (*size, frames))[0][0] if settings.first_frame else None
    options = {"prompt": PROMPT, "width": size[0], "height": size[1], "guidance_scale": 3, "num_inference_steps": 3}
    options |= family.pipeline_arguments() | ({"image": first} if first else {})

    ours = loaded.given_to_denoiser()
    theirs = given_to(stock_denoiser, lambda: pipe(latents=batch.noised.noisy, output_type="latent", **options))
    for name in {"hidden_states", "encoder_hidden_states"} | ours.keys() - {"timestep"}:
        torch.testing.assert_close(ours[name], theirs[name], atol=1e-4, rtol=1e-4)
    assert torch.equal((ours["timestep"] > 0).expand_as(theirs["timestep"]), theirs["timestep"] > 0)
    assert ours["timestep"].max() == batch.noised.timesteps

    drawn, _ = unrolled(loaded.sample(PROMPT, 3, size, steps=3, guidance=3, reference=first))
    wanted = pipe(generator=generator(3, "sample"), output_type="pil", **options).frames[0]
    assert len(drawn) == frames and np.abs(np.array(drawn, int) - np.array(wanted, int)).max() <= 1


@pytest.mark.parametrize("variant", ["5B from a picture", "2.1 from a picture", "low from a picture"])
def test_split_resume_and_export(variant):
    config = quick(**wan(variant), lr=3e-3, flip=True)
    straight = check_split(config, micro_batch=2)
    watched = config.replace(out="stopped", preview_every=4, validation_split=0)
    go(watched, stop_at(2))
    assert_identical(straight, run := go(watched))
    before = run.path / "previews/step-000004/before-00.png"
    [again] = run.sample(run.config.preview_prompts[0], reference=before, steps=2)
    assert again.convert("RGB").tobytes() == load_image(run.previews[4][0]).tobytes()

    def with_the_expert_first(run):
        pipe = stock(run)
        if config.expert:
            assert not any("lora" in name for name in pipe.transformer.state_dict())
            pipe.transformer = pipe.transformer_2
        return pipe

    check_export_is_the_trained_model(config.replace(out="exported"), with_the_expert_first)


@pytest.mark.parametrize(("variant", "other"), [("high", "transformer_2"), ("low", "transformer")])
def test_an_expert_trains_alone_on_its_own_noise(variant, other):
    config = quick(**wan(variant), preview_every=4)
    objective, zeros = training_objective(make_plan(config).method.family), torch.zeros(101, 1)
    levels = objective(zeros, zeros, torch.linspace(0, 1, 101)).timesteps
    assert (levels >= 875).all() if variant == "high" else (levels < 875).all()
    assert levels[0 if variant == "high" else -1] == pytest.approx(875, abs=0.1) and len(levels.unique()) > 99
    next(Path("wan", other).glob("*.safetensors")).unlink()
    with pytest.warns(UserWarning, match=f"drawn by the {variant}-noise denoiser alone"):
        assert list(go(config).previews) == [0, 4]


def test_the_form_asks_for_the_expert_and_a_child_run_keeps_it():
    config = quick(**wan("high"), steps=1)
    asked = Form(config.replace(expert=None))._fields["expert"]
    assert asked.widget.layout.display is None and "high or low" in asked.message.value
    with pytest.raises(UserError, match="expert: was 'high'"):
        make_plan(config.replace(start_from=go(config).path, out="child", steps=2, expert="low"))


def test_a_sweep_does_not_rank_one_expert_against_the_other():
    with pytest.raises(UserError, match="`expert`"):
        sweep(quick(**wan("high"), steps=3), expert=["high", "low"], progress=False)


def test_stills_and_clips_train_together_and_comfyui_gets_its_own_names():
    clip(dataset(1, sizes=[(48, 32)]) / "a.mp4", range(0, 240, 5))
    config = quick(**wan("text") | {"data": "photos"}, prompt="a heart", lr=0.01)
    assert sorted(item.frames for item in make_plan(config).dataset.pool.items) == [1, 9]
    run = go(config)
    comfy = run.export().with_name("lora_comfy.safetensors")
    ends = {key.split(".", 3)[3].rpartition(".lora")[0] for key in load_file(comfy) if "lora_up" in key}
    assert ends == {f"{kind}_attn.{part}" for kind in ("self", "cross") for part in "qkvo"} | {"ffn.0", "ffn.2"}
    ours, theirs = load_file(run.export()), diffusers.WanPipeline.lora_state_dict(load_file(comfy))
    again = load_file(go(config.replace(out="again", init_lora=comfy, lr=1e-12, steps=1)).export())
    for other in (theirs, again):
        torch.testing.assert_close(other, ours)
    assert go(config.replace(out="still", frames=1, steps=1, preview_every=1)).sample("a")[0].size == (48, 32)


def test_the_5b_draws_from_a_picture_however_it_was_trained():
    run = go(quick(**wan("5B"), steps=1))
    clips = [
        run.sample("a", reference=reference)[0] for reference in (None, picture(0, (48, 32)), picture(1, (48, 32)))
    ]
    assert len({each.tobytes() for each in clips}) == 3


@pytest.mark.parametrize(
    ("variant", "changes", "said"),
    [
        ("high", {"expert": None}, "Set `expert` to high or low"),
        ("text", {"expert": "low"}, "only one denoiser"),
        ("text", {"first_frame": True}, "only from text"),
        ("text", {"frames": 8}, "4k \\+ 1"),
        ("text", {"method": "dreambooth", "rank": None}, "Use the method lora"),
        ("2.1 from a picture", {"max_sequence_length": 32}, "just 512 tokens"),
        ("low from a picture", {"data": "practice-subject"}, "nothing from a still"),
    ],
)
def test_what_would_train_wrongly_is_refused(variant, changes, said):
    with pytest.raises(UserError, match=said):
        make_plan(quick(**wan(variant)).replace(**changes))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "shape"), [("wan", (1, 3, 13, 480, 832)), ("krea2", (1, 3, 512, 512))])
def test_the_full_size_vae_takes_what_the_plan_counts(model, shape):
    family = planned("T4", model).method.family
    vae, size = copy.deepcopy(family.source.meta_model("vae")), (shape[-1], shape[-2])
    with torch.no_grad(), PeakMemory() as encoding:
        latents = family.codec.encode(vae, torch.zeros(shape, device="meta"))["mean"]
    with torch.no_grad(), PeakMemory() as decoding:
        vae.decode(latents if latents.ndim == 5 else latents.unsqueeze(2))
    measured = encoding.peak / 4, decoding.peak / 4
    assert family.codec.workspace(size, tiled=False) == pytest.approx(measured, rel=0.15)

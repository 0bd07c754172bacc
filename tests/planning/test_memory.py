"""The plan on described devices, its estimate against real peaks, and the options that save memory."""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checks import check_split
from contenders import TARGETS
from diffusers import UNet2DConditionModel
from full_size_plans import GB, PeakMemory, fake_batch, fake_components, planned
from helpers import (
    CLI,
    ROOT,
    Loaded,
    OnStart,
    assert_identical,
    cli,
    dataset,
    denoiser,
    distance,
    full,
    go,
    quick,
    saved,
    stop_at,
)
from internals import RUNTIME_BYTES, MemoryEstimate, load_code, losses, place, safe_fp16, sampling, unrolled
from torch._subclasses import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks

from diffusion_kit import UserError, practice_path


@pytest.mark.parametrize(
    ("device", "model", "method", "precision", "recomputes", "optimizer"),
    [
        ("T4", "sd15", "lora", "fp16", False, "adamw"),
        ("T4", "sd15", "textual_inversion", "fp16", False, "adamw"),
        ("T4", "sd15", "dreambooth", "fp16", False, "adamw8bit"),
        ("T4", "sdxl", "lora", "fp16", False, "adamw"),
        ("T4", "sd35", "lora", "fp16", False, "adamw"),
        ("T4", "cogvideox", "lora", "fp16", True, "adamw"),
        ("P100", "cogvideox", "lora", "fp16", True, "adamw"),
        ("L4", "sd15", "dreambooth", "bf16", False, "adamw"),
        ("A100", "sd35", "lora", "bf16", False, "adamw"),
        ("A100", "sdxl", "lora", "bf16", False, "adamw"),
        ("MPS", "sd15", "lora", "fp32", False, "adamw"),
        ("CPU", "sd15", "dreambooth", "fp32", False, "adamw"),
    ],
)
def test_the_plan(device, model, method, precision, recomputes, optimizer):
    plan = planned(device, model, method)
    config = plan.config
    print(device, model, method, plan.summary)
    assert (config.precision, config.gradient_checkpointing, config.optimizer) == (precision, recomputes, optimizer)
    assert not config.quantize and not [note for note in plan.notes if "What would fit" in note]


def test_micro_batches_shrink_before_anything_is_recomputed():
    small, large = (planned(device, "sd15", batch_size=32).config for device in ("T4", "A100"))
    assert 1 < small.micro_batch < large.micro_batch and not small.gradient_checkpointing


def test_explicit_settings_win():
    chosen = {"precision": "fp32", "micro_batch": 1, "recompute_share": 0.5, "optimizer": "adamw8bit", "quantize": True}
    config = planned("A100", "sd35", batch_size=4, **chosen).config
    assert {name: getattr(config, name) for name in chosen} == chosen
    assert any(
        "unset" in note
        for note in planned("T4", "sd35", gradient_checkpointing=False, quantize=False, resolution=1152).notes
    )


def test_a_job_that_cannot_fit_says_what_would():
    with pytest.raises(UserError, match="What would fit: the method lora; or a device with about"):
        planned("T4", "sd35", "dreambooth")
    assert any("such GPUs with `deepspeed` zero3" in note for note in planned("L4", "sd35", "dreambooth").notes)
    assert any("pip install bitsandbytes" in note for note in planned("bare T4", "sd15", "dreambooth").notes)
    with pytest.raises(UserError, match="Apple"):
        planned("MPS", "sd15", quantize=True)


def test_a_run_too_large_for_a_free_drive_is_warned_of():
    assert any("Google Drive" in note for note in planned("T4", "sd15", "dreambooth", out="MyDrive/run").notes)


def test_the_disk_estimate_is_what_a_run_writes():
    run = go(quick("dreambooth", ema=True, checkpoint_every=2))
    said = cli("plan", run.path / "config.toml").stdout
    for name, folder in (("checkpoints", "checkpoints"), ("exports", "export")):
        written = sum(file.stat().st_size for file in (run.path / folder).rglob("*.safetensors")) / 2**20
        assert float(said.split(f"{name} ")[1].split()[0]) == pytest.approx(written, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "method", "precision"),
    [
        ("sd15", "lora", "fp32"),
        ("sd15", "lora", "bf16"),
        ("sd15", "dreambooth", "fp32"),
        ("sdxl", "lora", "bf16"),
        ("sd35", "lora", "bf16"),
        ("sd35", "dreambooth", "fp32"),
        ("cogvideox", "lora", "bf16"),
        ("klein", "lora", "bf16"),
        ("klein", "dreambooth", "fp32"),
        ("zimage", "lora", "fp16"),
        ("zimage", "dreambooth", "fp32"),
        ("zimage", "lora", "safe fp16"),
        ("klein", "lora", "safe fp16"),
        ("cogvideox", "lora", "safe fp16"),
        ("ddpm", "lora", "fp32"),
        *((model, "lora", precision) for model in ("flux", "krea2", "wan") for precision in ("fp16", "safe fp16")),
    ],
)
def test_the_estimated_activations_are_what_autograd_keeps_at_full_size(model, method, precision, monkeypatch):
    "On tensors that have shapes and no numbers."
    is_safe, precision = precision.startswith("safe"), precision.removeprefix("safe ")
    plan, kept = planned("large CPU", model, method, precision=precision, batch_size=1), {}
    mode, batch = FakeTensorMode(allow_non_fake_inputs=True), fake_batch(plan)
    components = fake_components(plan.method, precision, mode)
    monkeypatch.setattr(safe_fp16, "_gains", lambda layer: [1.0, 1.0])  # these weights have no values to measure
    with mode:
        components.set_safe_fp16(is_safe)
    with mode, saved_tensors_hooks(lambda t: kept.setdefault(t.untyped_storage()._cdata, t), lambda t: t):
        losses(components, batch)
    weights = {p.untyped_storage()._cdata for p in components.models.parameters()}
    measured = sum(t.untyped_storage().nbytes() for key, t in kept.items() if key not in weights)
    estimate = MemoryEstimate(plan.method).activations(plan.safe_placement if is_safe else plan.placement)
    print(f"estimate {estimate / measured:.2f} of what is kept: {model} {method} {precision}")
    assert estimate == pytest.approx(measured, rel=0.2)


@pytest.mark.parametrize(
    ("model", "method", "settings", "allocated"),
    [
        ("sd15", "textual_inversion", {}, 5.8),
        ("sd15", "dreambooth", {"class_prompt": "a dog"}, 8.9),
        ("sdxl", "lora", {}, 10.9),
        ("sdxl", "textual_inversion", {}, 10.0),
        ("sd35", "lora", {}, 11.1),
    ],
)
def test_the_estimate_covers_what_the_first_release_allocated_on_a_gpu_held_to_a_t4s_memory(
    model, method, settings, allocated
):
    plan = planned("T4", model, method, replay=False, **settings)
    footprint = MemoryEstimate(plan.method)
    footprint.uses_autocast = True  # as every pass then did
    estimate = (footprint.peak(place(footprint, plan.placement.hardware, "fp16", 1)) - RUNTIME_BYTES) / GB
    print(f"{model} {method}: estimate {estimate:.1f}, allocated {allocated}")
    assert allocated <= estimate <= 1.2 * allocated


@pytest.mark.parametrize(
    ("model", "settings", "reserved"),
    [
        ("sd15", {"precision": "fp16"}, 2.9),
        ("sdxl", {}, 12.3),
        ("sdxl", {"precision": "fp16", "gradient_checkpointing": True}, 6.5),
        ("sd35", {}, 12.9),
    ],
)
def test_the_estimate_of_a_lean_pass_is_near_what_one_reserved_on_an_h100(model, settings, reserved):
    plan = planned("H100", model, targets=TARGETS[model], preview_every=0, **settings)
    estimate = (MemoryEstimate(plan.method).training(plan.placement)) / GB
    print(f"{model} {settings}: estimate {estimate:.1f}, reserved {reserved}")
    assert plan.placement.replay and estimate == pytest.approx(reserved, rel=0.2)


def test_replay_is_on_where_the_estimate_leaves_room_and_says_so_where_not():
    roomy, tight = planned("T4", "sd15"), planned("T4", "sdxl")
    assert roomy.placement.replay and "passes replayed" in roomy.summary["Plan"] and not roomy.notes
    assert not tight.placement.replay and ["no room for their pool" in note for note in tight.notes] == [True]
    asked = planned("T4", "sdxl", replay=True).placement
    assert asked.replay and asked.micro_batching.recompute_share > tight.placement.micro_batching.recompute_share
    assert not planned("A100", "sd15", processes=2, batch_size=2).placement.replay
    assert planned("A100", "sd15", processes=2, batch_size=2, replay=True).placement.replay
    assert not planned("A100", "sd15", deepspeed="zero2", replay=True).placement.replay


@pytest.mark.slow
@pytest.mark.parametrize("tiled", [False, True])
def test_decoding_a_full_size_clip_takes_what_the_plan_counts(tiled, monkeypatch):
    plan = planned("T4", "cogvideox")
    family, frames = plan.method.family, []
    vae = copy.deepcopy(family.source.meta_model("vae"))
    vae.blend_v = vae.blend_h = lambda first, second, extent: second  # slow, and in place

    def pixels(model, latents):
        frames.append(model.decode(latents).sample.shape)
        return torch.zeros(1, 3, 1, 8, 8)

    monkeypatch.setattr(family.codec, "pixels", pixels)
    with torch.no_grad(), PeakMemory() as memory:
        family.codec.decode(vae, torch.zeros(family.noise_shape((720, 480)), device="meta"), tiled)
    estimate = 4 * family.codec.workspace((720, 480), tiled)[1]
    assert frames == [(1, 3, 49, 480, 720)] and estimate == pytest.approx(memory.peak, rel=0.1)
    assert vae.tile_sample_min_height == family.source.meta_model("vae").tile_sample_min_height
    beside = MemoryEstimate(plan.method).resident(plan.placement) + GB + RUNTIME_BYTES
    assert (beside + sampling.DECODING_MARGIN * memory.peak < 14.5 * GB) == tiled


@pytest.mark.parametrize(("free", "tiled"), [(1000, True), (GB, False)])
def test_decoding_goes_straight_to_small_tiles_where_memory_is_short(free, tiled, monkeypatch):
    loaded, asked = Loaded(quick(model="untrained-cogvideox")), []
    decode = loaded.family.codec.decode
    monkeypatch.setattr(sampling, "_free_memory", lambda device: free)
    monkeypatch.setattr(loaded.family.codec, "decode", lambda *args, tiled: asked.append(tiled) or decode(*args, tiled))
    assert len(unrolled(loaded.sample("a heart", 0, (48, 32), 1, 1.0))[0]) == 9 and asked == [tiled]


def middling_sd():
    "An eighth of SD 1.5's UNet, so that weights and activations outweigh the libraries."

    folder = Path(shutil.copytree(practice_path("practice-sd"), "middling"))
    UNet2DConditionModel(
        block_out_channels=(128, 256, 448, 448), cross_attention_dim=64, sample_size=8
    ).save_pretrained(folder / "unet")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--method dreambooth --model middling --ema --resolution 64",
        "--method dreambooth --model middling --optimizer adamw8bit --gradient-checkpointing --resolution 64",
        "--model middling --resolution 128 --batch-size 8",
        pytest.param("--model middling --resolution 128 --batch-size 8 --recompute-share 0.5", marks=pytest.mark.long),
        "--model practice-sd3 --resolution 64 --batch-size 256 --max-sequence-length 64",
        "--model untrained-cogvideox --data practice-clips --frames 17 --batch-size 1024",
    ],
)
def test_the_estimate_is_within_a_fifth_of_the_peak(flags):
    middling_sd()
    data = "" if "--data" in flags else f"--data {dataset(2, sizes=[(128, 128)])}"
    flags = f"train {data} --steps 2 --preview-every 0 --device cpu --out run {flags}".split()
    subprocess.run(
        [sys.executable, ROOT / "benchmarks/watch.py", "peak.json", "0", *CLI, *flags], check=True, timeout=600
    )
    estimate = float(json.loads(Path("run/status.json").read_text())["plan"]["Estimated memory"].split()[0])
    peak = json.loads(Path("peak.json").read_text())["peak"] / GB
    print(f"estimate {estimate} of peak {peak:.2f}: {flags[11:]}")
    assert estimate == pytest.approx(peak, rel=0.2)


OPTIONS = {
    "8-bit": ("dreambooth", {"optimizer": "adamw8bit"}),
    "8-bit base": ("lora", {"quantize": 8}),
    "4-bit": ("lora", {"quantize": True}),
    "4-bit UNet": ("lora", {"quantize": True, "model": "practice-sd"}),
    "partly recomputed": ("lora", {"recompute_share": 0.5, "offload_ema": True}),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_keeps_exact_resume_through_previews(name):
    config = full(OPTIONS[name][0], **OPTIONS[name][1])
    straight, watched = go(config), config.replace(out="stopped", preview_every=1, preview_prompts=["a heart"])
    go(watched, stop_at(2))
    assert_identical(straight, go(watched.replace(optimizer=None, quantize=None)))
    plain = go(full(config.method, model=config.model))
    assert (distance(saved(plain), saved(straight)) > 0) == ("bit" in name)


def test_a_4_bit_base_is_packed_and_splits_alike():
    check_split(full("lora", quantize=True, batch_size=5), micro_batch=2)
    sizes = []
    for quantize in (False, True):
        go(
            quick(quantize=quantize, steps=1),
            OnStart(lambda t: sizes.append(sum(p.nbytes for p in denoiser(t).parameters() if not p.requires_grad))),
        )
    assert sizes[1] < sizes[0] / 3


def test_only_the_chosen_share_of_blocks_recomputes():
    calls = []

    def count(trainer):
        for number, block in enumerate(denoiser(trainer).transformer_blocks):
            block.norm1.register_forward_pre_hook(
                lambda *_, number=number: calls.append(number) if torch.is_grad_enabled() else None
            )

    go(quick(steps=1, recompute_share=0.5), OnStart(count))
    assert calls == [0, 1, 2, 2, 0]


def test_a_second_run_loads_no_encoder(sd3_with_t5, loads):
    config = quick(model=sd3_with_t5, data="practice-subject", max_sequence_length=64)
    go(config)
    assert loads == ["text_encoder", "text_encoder_2", "T5", "vae", "transformer"]
    loads.clear()
    go(config.replace(out="second", lr=0.01))
    assert loads == ["transformer"]


@pytest.mark.parametrize(("model", "is_said"), [("klein", True), ("zimage", True), ("sd35", True), ("sdxl", False)])
def test_loading_lines_that_outgrow_a_free_colab_say_so(model, is_said):
    plan = planned("T4", model)
    assert ("which a free Colab does not have" in load_code(plan.method, "export", plan.identity)) == is_said

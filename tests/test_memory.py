"""The plan on described devices, its estimate against real peaks, and the options that save memory."""

import copy
import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checks import check_split
from diffusers import UNet2DConditionModel
from full_size import build
from helpers import (
    CLI,
    ROOT,
    OnStart,
    assert_identical,
    cli,
    clip,
    dataset,
    denoiser,
    distance,
    full,
    go,
    quick,
    saved,
    stop_at,
)
from torch._subclasses import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks

from diffusion_kit import Config, UserError, practice_path
from diffusion_kit.engines.hardware import describe_device
from diffusion_kit.lora import add_lora
from diffusion_kit.planning.memory import Footprint
from diffusion_kit.training.plan import make_plan

GB = 2**30
DEVICES = {
    "T4": describe_device("cuda", "Tesla T4", 14.7 * GB, 7),
    "P100": describe_device("cuda", "Tesla P100", 15.9 * GB, 6),
    "L4": describe_device("cuda", "NVIDIA L4", 22 * GB, 8),
    "A100": describe_device("cuda", "NVIDIA A100", 39.5 * GB, 8),
    "MPS": describe_device("mps", "Apple's GPU", 10.7 * GB),
    "CPU": describe_device("cpu", "the CPU", 24 * GB),
    "large CPU": describe_device("cpu", "the CPU", 500 * GB),
    "bare T4": describe_device("cuda", "Tesla T4", 14.7 * GB, 7, bitsandbytes=False),
}


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    "On the real architectures' config files. There are no weights to load."
    root = tmp_path_factory.mktemp("outlines")
    data = {False: dataset(1, root / "photos", [(1024, 1024)]), True: clip(root / "a.mp4", range(200))}

    def plan(device, model, method="lora", **changes):
        if not (root / model).exists():
            build(root / model, weights=False)
        config = Config(method=method, model=root / model, data=data[model == "cogvideox"], prompt="sks", **changes)
        return make_plan(config, hardware=DEVICES[device])

    return plan


@pytest.mark.parametrize(
    ("device", "model", "method", "precision", "recomputes", "optimizer"),
    [
        ("T4", "sd15", "lora", "fp16", False, "adamw"),
        ("T4", "sd15", "textual_inversion", "fp16", False, "adamw"),
        ("T4", "sd15", "dreambooth", "fp16", False, "adamw8bit"),
        ("T4", "sdxl", "lora", "fp16", True, "adamw"),
        ("T4", "sd35", "lora", "fp16", True, "adamw"),
        ("T4", "cogvideox", "lora", "fp16", True, "adamw"),
        ("P100", "cogvideox", "lora", "fp16", True, "adamw"),
        ("L4", "sd15", "dreambooth", "bf16", False, "adamw"),
        ("A100", "sd35", "lora", "bf16", False, "adamw"),
        ("A100", "sdxl", "lora", "bf16", False, "adamw"),
        ("MPS", "sd15", "lora", "fp32", False, "adamw"),
        ("CPU", "sd15", "dreambooth", "fp32", False, "adamw"),
    ],
)
def test_the_plan(planned, device, model, method, precision, recomputes, optimizer):
    plan = planned(device, model, method)
    config = plan.config
    print(device, model, method, plan.summary)
    assert (config.precision, config.gradient_checkpointing, config.optimizer) == (precision, recomputes, optimizer)
    assert not config.quantize and not [note for note in plan.notes if "What would fit" in note]


def test_micro_batches_shrink_before_anything_is_recomputed(planned):
    small, large = (planned(device, "sd15", batch_size=32).config for device in ("T4", "A100"))
    assert 1 < small.micro_batch < large.micro_batch and not small.gradient_checkpointing


def test_explicit_settings_win(planned):
    chosen = {"precision": "fp32", "micro_batch": 1, "recompute_share": 0.5, "optimizer": "adamw8bit", "quantize": True}
    config = planned("A100", "sd35", batch_size=4, **chosen).config
    assert {name: getattr(config, name) for name in chosen} == chosen
    assert any("unset" in note for note in planned("T4", "sd35", gradient_checkpointing=False, quantize=False).notes)


def test_a_job_that_cannot_fit_says_what_would(planned):
    with pytest.raises(UserError, match="What would fit: the method lora; or a device with about"):
        planned("T4", "sd35", "dreambooth")
    assert any("such GPUs with `deepspeed` zero3" in note for note in planned("L4", "sd35", "dreambooth").notes)
    assert any("pip install bitsandbytes" in note for note in planned("bare T4", "sd15", "dreambooth").notes)
    with pytest.raises(UserError, match="Apple"):
        planned("MPS", "sd15", quantize=True)


def test_a_run_too_large_for_a_free_drive_is_warned_of(planned):
    assert any("estimated 18" in note for note in planned("T4", "sd15", "dreambooth", out="MyDrive/run").notes)


def test_the_disk_estimate_is_what_a_run_writes():
    run = go(quick("dreambooth", ema=True, checkpoint_every=2))
    said = cli("plan", run.path / "config.toml").stdout
    for name, folder in (("checkpoints", "checkpoints"), ("exports", "export")):
        written = sum(file.stat().st_size for file in (run.path / folder).rglob("*.safetensors")) / 2**20
        assert float(said.split(f"{name} ")[1].split()[0]) == pytest.approx(written, rel=0.2)


@pytest.mark.parametrize(
    ("model", "method"),
    [
        ("sd15", "lora"),
        ("sd15", "dreambooth"),
        ("sdxl", "lora"),
        ("sd35", "lora"),
        ("sd35", "dreambooth"),
        ("cogvideox", "lora"),
    ],
)
def test_the_estimated_activations_are_what_autograd_keeps_at_full_size(planned, model, method):
    "On tensors that have shapes and no numbers."
    plan = planned("large CPU", model, method)
    config, family, kept = plan.config, plan.method.family, {}
    network, shape = copy.deepcopy(family.source.outline(family.denoiser)), family.noise_shape(config.size)
    if method == "lora":
        add_lora(network, config.targets)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for layer in network.modules():
            for held in (layer._parameters, layer._buffers):
                for key in [key for key in held if held[key] is not None]:
                    held[key] = torch.empty(held[key].shape, requires_grad=held[key].requires_grad)
        text = {"sd15": (77, 768), "sdxl": (77, 2048), "sd35": (333, 4096), "cogvideox": (226, 4096)}[model]
        given = {"prompt_embeds": torch.ones(1, *text), "time_ids": torch.ones(1, 6)}
        given["pooled_prompt_embeds"] = torch.ones(1, 2048 if model == "sd35" else 1280)
        noisy = torch.ones(shape).transpose(1, 2) if config.frames else torch.ones(shape)
        with saved_tensors_hooks(lambda t: kept.setdefault(t.untyped_storage()._cdata, t), lambda t: t):
            family.predict(network, noisy, torch.ones(1), given)
    weights = {p.untyped_storage()._cdata for p in network.parameters()}
    measured = sum(t.untyped_storage().nbytes() for key, t in kept.items() if key not in weights)
    estimate = Footprint(plan.method).activations(plan.placement)
    print(f"estimate {estimate / measured:.2f} of what is kept: {model} {method}")
    assert estimate == pytest.approx(measured, rel=0.2)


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
        "--model middling --resolution 128 --batch-size 8 --recompute-share 0.5",
        "--model practice-sd3 --resolution 64 --batch-size 256 --max-sequence-length 64",
        "--model untrained-cogvideox --data practice-clips --frames 17 --batch-size 1024",
    ],
)
def test_the_estimate_is_within_a_fifth_of_the_peak(flags):
    middling_sd()
    data = dataset(2, sizes=[(128, 128)])
    flags = f"train --data {data} --steps 2 --preview-every 0 --device cpu --out run {flags}".split()
    subprocess.run(
        [sys.executable, ROOT / "benchmarks/watch.py", "peak.json", "0", *CLI, *flags], check=True, timeout=600
    )
    estimate = float(json.loads(Path("run/status.json").read_text())["plan"]["Estimated memory"].split()[0])
    peak = json.loads(Path("peak.json").read_text())["peak"] / GB
    print(f"estimate {estimate} of peak {peak:.2f}: {flags[11:]}")
    assert estimate == pytest.approx(peak, rel=0.2)


OPTIONS = {
    "8-bit": ("dreambooth", {"optimizer": "adamw8bit"}),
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
            block.norm1.register_forward_pre_hook(lambda *_, number=number: calls.append(number))

    go(quick(steps=1, recompute_share=0.5), OnStart(count))
    assert calls == [0, 1, 2, 2, 0]


def test_a_second_run_loads_no_encoder(sd3_with_t5, loads):
    config = quick(model=sd3_with_t5, data="practice-subject", max_sequence_length=64)
    go(config)
    assert loads == ["text_encoder", "text_encoder_2", "T5", "vae", "transformer"]
    loads.clear()
    go(config.replace(out="second", lr=0.01))
    assert loads == ["transformer"]


HEAP = """
import psutil, torch
from diffusion_kit.training.heap import kept_heap

def held_after_freeing():
    before = psutil.Process().memory_info().rss
    torch.ones(2**26)
    return psutil.Process().memory_info().rss - before > 2**27

start = psutil.Process().memory_info().rss
with kept_heap(torch.device("cpu")):
    inside = held_after_freeing()
print(inside, psutil.Process().memory_info().rss - start > 2**27, held_after_freeing())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
@pytest.mark.parametrize("tuned", [{}, {"MALLOC_TRIM_THRESHOLD_": "4096"}])
def test_freed_memory_is_kept_only_while_training(tuned):
    said = subprocess.check_output([sys.executable, "-c", HEAP], env=os.environ | tuned, text=True)
    assert said.split() == [str(not tuned), "False", "False"]

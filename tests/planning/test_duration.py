"""The time is told beforehand, and a default run fits a sitting."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from contenders import TARGETS
from full_size_plans import DEVICES, fake_batch, fake_components, planned
from helpers import clips, dataset, go, quick
from internals import Reviewer, Status, TimeEstimate, hardware, headline, load_sample, losses, main, make_plan, unrolled
from PIL import Image
from release import RELEASED
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import flop_counter

from diffusion_kit import Config, UserError, practice_path

IMAGE_MODELS = ["sd15", "sdxl", "sd35", "klein", "zimage", "flux", "krea2"]


def attention_flops(query, key, value, *args, **options):
    return flop_counter.sdpa_flop_count(query, key, value)


@pytest.mark.slow
@pytest.mark.parametrize("model", [*IMAGE_MODELS, "cogvideox", "wan", "ddpm"])
def test_the_counted_arithmetic_is_torchs_own(model):
    plan, mode = planned("large CPU", model, batch_size=1, rank=1), FakeTensorMode(allow_non_fake_inputs=True)
    batch, components = fake_batch(plan), fake_components(plan.method, "fp32", mode)
    on_a_cpu = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention_flops}
    with mode, flop_counter.FlopCounterMode(display=False, custom_mapping=on_a_cpu) as counter:
        losses(components, batch)
    counted = sum(plan.method.family.flops(plan.settings.size))
    print(f"{model}: {counted / 1e12:.2f} TFLOP, and torch counts {counter.get_total_flops() / 1e12:.2f}")
    assert counted == pytest.approx(counter.get_total_flops(), rel=0.05)


@pytest.mark.parametrize(
    ("model", "method"),
    [(model, "lora") for model in IMAGE_MODELS]
    + [("sd15", "dreambooth"), ("sd15", "textual_inversion"), ("sdxl", "textual_inversion")],
)
def test_a_default_run_is_the_same_on_any_card_and_is_mostly_training(model, method):
    plan = planned("T4", model, method)
    for placement in (plan.placement, plan.safe_placement):
        duration = TimeEstimate(plan.method, placement)(plan.workload)
        print(model, method, [round(seconds / 60, 1) for seconds in duration], placement.micro_batching)
        assert duration.previews <= sum(duration) / 4
    assert not [note for note in plan.notes if "outlast" in note]
    elsewhere = planned("H100", model, method).settings
    assert dict(elsewhere) | {"precision": "fp16", "out": None} == dict(plan.settings) | {"out": None}


SDXL_768 = {"resolution": 768, "gradient_checkpointing": False}
FLUX_NF4 = {"resolution": (512, 768), "quantize": 4, "gradient_checkpointing": True}


def estimate(device, model, **settings):
    plan = planned(device, model, replay=False, **settings)
    return TimeEstimate(plan.method, plan.placement)


@pytest.mark.parametrize(
    ("device", "model", "settings", "seconds"),
    [
        ("T4", "sdxl", SDXL_768 | {"quantize": False}, 0.75),
        ("T4", "sdxl", SDXL_768 | {"quantize": 4}, 0.75 * 1.45),
        ("T4", "flux", FLUX_NF4, 5.1),
        ("4090", "flux", FLUX_NF4, 0.88),
    ],
)
def test_an_update_is_near_its_published_time(device, model, settings, seconds):
    assert 0.8 < estimate(device, model, **settings).update() / seconds < 1.45


@pytest.mark.parametrize(("device", "teraflops"), [("T4", 11.5), ("3090", 44), ("4090", 82), ("A100", 85)])
def test_sampling_is_near_its_published_rate(device, teraflops):
    time = estimate(device, "sd15")
    rate = 8 * sum(time.family.flops((512, 512))) / time.forward(time.family, (512, 512), pictures=8) / 1e12
    assert rate == pytest.approx(teraflops, rel=0.35)


def test_safe_fp16_takes_longer():
    plan = planned("T4", "zimage")
    plain, safe = (TimeEstimate(plan.method, replace(plan.placement, safe_fp16=on)).update() for on in (False, True))
    assert safe > 1.16 and safe > 1.2 * plain  # 1.16 s is its counted traffic alone


def test_stills_are_counted_as_stills():
    clips = planned("T4", "wan")
    config = Config(model=clips.settings.model, data=dataset(1, sizes=[(832, 480)]), preview_every=0)
    stills, told = (make_plan(each, hardware=DEVICES["T4"]) for each in (config, config.replace(frames=1)))
    assert stills.duration.training == told.duration.training < clips.duration.training / 8
    assert stills.placement.micro_batching == told.placement.micro_batching != clips.placement.micro_batching


@pytest.mark.parametrize(
    ("model", "method", "settings", "plain", "replayed"),
    [
        ("sd15", "lora", {"targets": TARGETS["sd15"]}, 135, 30),
        ("sd15", "textual_inversion", {}, 80, 45),
        ("sd15", "dreambooth", {}, 109, 57),
        ("sdxl", "lora", {"targets": TARGETS["sdxl"]}, 415, 95),
        ("sdxl", "lora", {"targets": TARGETS["sdxl"], "gradient_checkpointing": True}, 726, 129),
        ("sd35", "lora", {}, 205, 126),
    ],
)
def test_an_update_is_within_a_factor_of_two_of_the_recorded_h100(model, method, settings, plain, replayed):
    for replay, milliseconds in {False: plain, True: replayed}.items():
        plan = planned("H100", model, method, replay=replay, **settings)
        ratio = 1000 * plan.duration.training / plan.settings.steps / milliseconds
        print(f"{model} {method} replay={replay}: {ratio:.2f}")
        assert 0.5 < ratio < 2


@pytest.mark.parametrize(
    ("model", "method", "settings", "seconds"),
    [
        ("sd15", "textual_inversion", {}, 3.34),
        ("sd15", "lora", {"targets": TARGETS["sd15"]}, 3.22),
        ("sd15", "dreambooth", {}, 5.19),
        ("sd3-cut", "lora", {"max_sequence_length": 77}, 2.32),
    ],
)
def test_an_update_is_within_a_factor_of_two_of_the_recorded_cpu(model, method, settings, seconds, monkeypatch):
    monkeypatch.setattr(hardware, "CORE_RATE", 2 * hardware.CORE_RATE)  # it had two cores, and a test has one
    plan = planned("CPU", model, method, resolution=256, batch_size=1, **settings)
    ratio = plan.duration.training / plan.settings.steps / seconds
    print(f"{model} {method}: {ratio:.2f}")
    assert 0.5 < ratio < 2


def test_five_photos_on_sdxl_take_about_a_quarter_of_an_hour():
    assert sum(planned("T4", "sdxl").duration) / 60 == pytest.approx(15, rel=0.2)


def test_a_long_run_on_a_free_card_is_warned_of_and_video_previews_are_short():
    plan = planned("T4", "cogvideox")
    assert any("outlast a free runtime" in note for note in plan.notes)
    assert plan.settings.preview_frames == 17 and plan.duration.previews < plan.duration.training / 8
    assert not any("outlast" in note for note in planned("A100", "cogvideox", steps=100_000).notes)


def plan_json(capsys, *flags):
    assert main(["plan", "--json", "--model", "practice-sd", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def test_plan_describes_a_card_that_is_not_here(capsys):
    t4, twelve = plan_json(capsys, "--gpu", "t4"), plan_json(capsys, "--vram", "12", "--steps", "800")
    assert (t4["settings"]["precision"], twelve["settings"]["precision"]) == ("fp16", "bf16")
    assert t4["settings"].keys() == Config.model_fields.keys() and 0 < t4["memory_gb"] < 2
    assert list(t4["seconds"]) == ["preparing", "training", "previews"]
    assert twelve["seconds"]["training"] > 1.5 * t4["seconds"]["training"] > 0
    for flags, message in [(["--gpu", "T5"], "Choose from T4"), (["--vram", "0"], "greater than 0")]:
        assert main(["plan", "--model", "practice-sd", *flags]) == 2
        assert message in capsys.readouterr().err


def test_a_resumed_run_counts_only_what_is_left_and_the_form_follows_epochs():
    config = quick(steps=4)
    whole = make_plan(config).duration.training
    go(config.replace(steps=1))
    assert make_plan(config).duration.training == pytest.approx(0.75 * whole)
    short, long = (Reviewer()({"epochs": epochs, "device": "cpu"}).time for epochs in (1, 10**6))
    assert "takes under a minute" in short and "hours" in long


def test_previews_have_their_own_size_and_length_and_report_each_step(monkeypatch):
    seen, report = [], Status.report_preview
    monkeypatch.setattr(Status, "report_preview", lambda self, *steps: [report(self, *steps), seen.append(steps)])
    run = go(quick(steps=1, preview_every=1, preview_prompts=["a", "b"], preview_resolution="48x16"))
    assert Image.open(run.previews[1][0]).size == (48, 16) and run.sample("a")[0].size == (32, 32)
    assert seen == [(done, 4) for done in range(5)] * 2
    assert "3 of 4 denoising" in headline({"phase": "training", "previewing": True, "preview_steps": [3, 4]}, [], [])
    with pytest.raises(UserError, match="`preview_resolution` is 33x33"):
        go(quick(preview_resolution=33))

    previews = {"preview_every": 1, "preview_frames": 9, "preview_prompts": ["a"]}
    run = go(quick(model="untrained-cogvideox", steps=1, **clips(), **previews))
    lengths = [len(unrolled(clip)[0]) for clip in (load_sample(run.previews[1][0], 99), *run.sample("a"))]
    assert lengths == [9, 17]


def test_a_cell_that_began_at_the_old_default_resolution_finds_its_run():
    "Release c9cca6c made the stored folder from this very config, and its checkpoint was removed."
    shutil.copytree(practice_path("untrained-flux2"), "klein")
    shutil.copytree(RELEASED / "photos", "photos")
    config = Config(model="klein", data="photos", rank=1, max_sequence_length=32, device="cpu")
    assert make_plan(config).settings.resolution == 512
    [old] = shutil.copytree(RELEASED / "at-1024", Path("runs")).iterdir()
    found = make_plan(config)
    assert (found.folder.path.name, found.settings.resolution, found.settings.preview_steps) == (old.name, 1024, 50)
    assert make_plan(config.replace(resolution=512)).folder.path.name != old.name

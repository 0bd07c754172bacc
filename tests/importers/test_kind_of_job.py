"""An import keeps the method, the task, the data and the clips' lengths, or is refused."""

import pytest
from helpers import dataset, quick
from internals import make_plan
from test_importing import LORA, imported, job

from diffusion_kit import UserError

CLIPS = {"folder_path": "clips", "num_frames": 42, "resolution": 632}
WAN = {"network_module": "networks.lora_wan"}


def videos(**settings):
    return {"datasets": [{"video_directory": "clips", "resolution": [840, 480]} | settings]}


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        (
            {"datasets": [{"folder_path": "a", "control_path_1": "b", "control_path_2": "c"}]},
            {"reference_data": ["b", "c"]},
        ),
        (
            {"datasets": [CLIPS | {"do_i2v": True}], "model": {"arch": "wan22_5b"}},
            {"first_frame": True, "frames": 41, "resolution": 608, "clip_sampling": "spread"},
        ),
        (
            {"datasets": [CLIPS | {"do_i2v": True}], "model": {"arch": "wan21:1b"}},
            {"first_frame": None, "resolution": 624},
        ),
        (
            {"model": {"arch": "wan22_14b_i2v", "model_kwargs": {"train_low_noise": False}}},
            {"expert": "high", "first_frame": True},
        ),
        ({"datasets": [{"folder_path": "a"}, CLIPS | {"shrink_video_to_frames": False}]}, {"frames": 41, "fps": 24}),
        (
            {"network": None, "embedding": {"trigger": "mika"}},
            {"method": "textual_inversion", "token": "mika", "vectors": 4},
        ),
        ({"embedding": {"trigger": "mika"}, "train": {"embedding_lr": 0.01}}, {"method": "lora", "token_lr": 0.01}),
    ],
)
def test_ai_toolkits(sections, expected):
    config, _ = imported(job(**sections), "yaml")
    assert {name: getattr(config, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (WAN | videos(target_frames=[40]), {"frames": 37, "clip_sampling": "start", "resolution": (832, 480)}),
        (WAN | videos(frame_extraction="full", max_frames=80), {"frames": 77}),
        (WAN | videos(frame_extraction="slide", target_frames=[17]), {"clip_sampling": "chunks"}),
        (WAN | {"task": "i2v-A14B", "min_timestep": 900}, {"first_frame": True, "expert": "high", "noise_range": None}),
        ({"token_string": "mika", "use_style_template": True}, {"template": "style", "caption_column": "none"}),
        (
            {"datasets": [{"subsets": [{"image_dir": "a", "num_repeats": 5}]}]},
            {"subsets": [{"data": "a", "repeats": 5}]},
        ),
    ],
)
def test_kohyas(values, expected):
    config, _ = imported(values)
    assert {name: getattr(config, name) for name in expected} == expected


def test_each_target_length_is_a_subset():
    config, _ = imported(WAN | videos(target_frames=[1, 25]))
    assert [(subset["only"], subset["frames"]) for subset in config.subsets] == [("clips", 1), ("clips", 25)]


@pytest.mark.parametrize(
    ("values", "kind", "words"),
    [
        (job(adapter={"type": "ip"}), "yaml", "IP-Adapter"),
        (job(datasets=[{"folder_path": "a", "inpaint_path": "b"}]), "yaml", "inpainting"),
        (job(train={"train_unet": False}), "yaml", "without the denoiser"),
        (WAN | {"task": "flf2v-14B"}, "toml", "flf2v"),
        (WAN | videos(control_directory="b"), "toml", "control videos"),
        (WAN | {"datasets": [{"video_jsonl_file": "a.jsonl"}]}, "toml", "metadata.jsonl"),
        (LORA | {"conditioning_data_dir": "b"}, "toml", "ControlNet"),
        ({"pipeline_stages": 1, "model": {"type": "wan"}}, "toml", "diffusion-pipe's, which is not read"),
        ({"training_method": "LORA", "epochs": 3}, "json", "OneTrainer's, which is not read"),
        ({"--model_family": "flux"}, "json", "SimpleTuner's, which is not read"),
        ([{"id": "a", "caption_strategy": "textfile"}], "json", "SimpleTuner's, which is not read"),
    ],
)
def test_another_kind_of_job_is_refused(values, kind, words):
    with pytest.raises(UserError, match=words):
        imported(values, kind)


def test_an_edit_does_not_go_on_as_text_to_image():
    with pytest.raises(UserError, match="`reference_data` is set"):
        make_plan(quick(data=dataset(1), reference_data=dataset(1, "before")))

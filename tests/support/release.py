"""The jobs whose results under earlier releases are stored in `released/`."""

import json
import shutil
from pathlib import Path

from helpers import ROOT

from diffusion_kit import Config, practice_path

RELEASED = ROOT / "tests/released"
PINS = json.loads((RELEASED / "pins.json").read_text())
SHARED = {"steps": 4, "batch_size": 2, "preview_every": 0, "preview_steps": 1, "device": "cpu"}
SMALL_LORA = {"rank": 1, "targets": ["to_q"]}
TAGGED = {"data": "photos", "trigger": "sks heart", "shuffle_tags": True, "caption_dropout": 0.3, "flip": True}
BOOTH = {"method": "dreambooth", "model": "small-sd", "data": "photos", "resolution": 32, "lr": 1e-3}

STOPPED = {  # each was stopped after two of its four updates, with `out` unset
    "dreambooth": BOOTH | {"class_prompt": "a heart", "class_data": "class", "class_images": 2},
    "8-bit": BOOTH | {"optimizer": "adamw8bit"},
    "sd-pivotal": {"model": "practice-sd", "token_lr": 0.01, "ema": True, "max_norm": 0.01, **SMALL_LORA},
    "sdxl-pivotal": {"model": "untrained-sdxl", "token_lr": 0.01, "vectors": 2, **SMALL_LORA},
    "sd3-tags": {"model": "practice-sd3", "buckets": True, "noise_offset": 0.1, **TAGGED, **SMALL_LORA},
    "sd3-idle-rate": {"model": "practice-sd3", "text_encoder_lr": 1e-5, **SMALL_LORA},
    "sd-inversion": {"method": "textual_inversion", "lr_schedule": "cosine", "norm_decay": 0.3},
    "cogvideox": {"model": "untrained-cogvideox", **SMALL_LORA},
}
THIRD = {  # the same, by the third release. Each has met a default or a reading that has changed since.
    "textual_inversion-bbb5fbd3": {
        "method": "textual_inversion",
        "model": "practice-sd",
        "data": "photos",
        "trigger": "sks heart",
    },
    "lora-34b8d58c": {"model": "practice-sd", "data": "sorted", "prompt": "a photo of sks heart", **SMALL_LORA},
    "family-album": {"model": "practice-sd", "data": "family-album", **SMALL_LORA},
}


def job(settings):
    return Config(**SHARED | settings)


def lay_out_inputs():
    "The pictures and the model that the jobs name, in the working directory."
    shutil.copytree(RELEASED / "photos", "photos")
    shutil.copytree(RELEASED / "class", "class")
    shutil.copytree(practice_path("practice-sd"), "small-sd", ignore=shutil.ignore_patterns("unet"))
    shutil.copytree(RELEASED / "small-unet", Path("small-sd/unet"))


# Stopped like the others. Nearly every file of its data is now read in another way.
REREAD = {"model": "practice-sd", "data": "old-ways", "prompt": "a heart", "trigger": "ohwx", **SMALL_LORA}


def lay_out_old_ways():
    texts = {
        "0.txt": b"ohwx\nlong hair\nred eyes\n",
        "1.txt": "über".encode("mac_roman") + b" caf\x8e",
        "2.json": b'{"caption": "[trigger] at sea"}',
    }
    for name, number in {"0": 0, "1": 1, "2": 2, "mask/0": 1, "reg/1_heart/a": 2, "1000_heart/a": 0}.items():
        Path("old-ways", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(RELEASED / f"photos/{number}.png", f"old-ways/{name}.png")
    for name, content in texts.items():
        Path("old-ways", name).write_bytes(content)

"""Tiny copies of each kind of Wan, made from `untrained-wan`."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from diffusers import WanTransformer3DModel

from diffusion_kit import practice_path

FROM_PICTURE = {"_class_name": "WanImageToVideoPipeline"}
VARIANTS = {  # changes to the denoiser's config and to the index, and the settings that it needs
    "text": ({}, {}, {}),
    "5B": ({}, {"expand_timesteps": True}, {}),
    "5B from a picture": ({}, {"expand_timesteps": True}, {"first_frame": True}),
    "2.1 from a picture": (
        {"in_channels": 12, "image_dim": 8, "added_kv_proj_dim": 64},
        FROM_PICTURE,
        {"max_sequence_length": 512},
    ),
    "high": ({}, {"boundary_ratio": 0.875}, {"expert": "high"}),
    "low": ({}, {"boundary_ratio": 0.875}, {"expert": "low"}),
    "low from a picture": ({"in_channels": 12}, FROM_PICTURE | {"boundary_ratio": 0.9}, {"expert": "low"}),
}


def wan(variant):
    "The settings for a run on it."
    changes, more, settings = VARIANTS[variant]
    folder = Path(shutil.copytree(practice_path("untrained-wan"), "wan", dirs_exist_ok=True))
    index = json.loads((folder / "model_index.json").read_text()) | more
    config = WanTransformer3DModel.load_config(folder / "transformer") | changes
    torch.manual_seed(0)
    for name in ("transformer", "transformer_2")[: 1 + ("boundary_ratio" in more)]:
        WanTransformer3DModel.from_config(config).save_pretrained(folder / name)
        index[name] = index["transformer"]
    if "image_dim" in changes:
        shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
        clip = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(image_size=16, patch_size=8, **shape))
        clip.save_pretrained(folder / "image_encoder")
        transformers.CLIPImageProcessor(size=16, crop_size=16).save_pretrained(folder / "image_processor")
        index["image_encoder"] = ["transformers", "CLIPVisionModel"]
        index["image_processor"] = ["transformers", "CLIPImageProcessor"]
    (folder / "model_index.json").write_text(json.dumps(index))
    usual = {"model": "wan", "data": "practice-clips", "resolution": (48, 32), "frames": 9, "max_sequence_length": 32}
    return usual | {"rank": 4} | settings

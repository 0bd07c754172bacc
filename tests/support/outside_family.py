"""A family that the package knows nothing of: text of any length, and a codec with no model."""

import json
import shutil
from pathlib import Path

import torch
from diffusers import DDIMScheduler, UNet2DConditionModel
from torch import nn

from diffusion_kit import practice_path
from diffusion_kit.data.images import to_image
from diffusion_kit.families.base import Family
from diffusion_kit.families.blocks import unet_blocks
from diffusion_kit.families.codecs import Codec
from diffusion_kit.families.text_encoders import TextEncoder
from diffusion_kit.objectives import Diffusion


class Unpadded(TextEncoder):
    def template(self, prompt):
        return f"a picture of {prompt}"

    def tokenize(self, prompts):
        return dict(self.tokenizer(list(map(self.template, prompts)), truncation=True, return_tensors="pt"))

    def encode(self, model, tokens):
        return {"states": model(tokens["input_ids"])[0], "mask": tokens["attention_mask"]}

    def collate(self, entries):
        return {key: nn.utils.rnn.pad_sequence([entry[key][0] for entry in entries], True) for key in entries[0]}


class Folded(Codec):
    "Each square of 4×4 pixels becomes 48 channels."

    component = None
    factor = 4

    def encode(self, model, pixels):
        mean = nn.functional.pixel_unshuffle(pixels, 4)
        return {"mean": mean, "std": torch.zeros_like(mean)}

    def decode(self, model, latents, tiled):
        return to_image(nn.functional.pixel_shuffle(latents, 4))


class PixelFamily(Family):
    title = "Pixels"
    pipeline = "PixelPipeline"
    denoiser = "painter"

    @classmethod
    def defaults(cls, source):
        return {"resolution": 32, "targets": ["to_q", "to_v"], "preview_steps": 2, "preview_guidance": 1.0}

    def make_text_encoders(self):
        return [Unpadded(self.source, "text_encoder")]

    def make_codec(self):
        return Folded()

    def blocks(self, size):
        return unet_blocks(self.source.meta_model("painter"), size[0] * size[1] // 16)

    def objective(self):
        return Diffusion(self.scheduler.alphas_cumprod, predicts_v=False)

    def predict(self, denoiser, noisy, timesteps, inputs):
        return denoiser(noisy, timesteps, inputs["states"], encoder_attention_mask=inputs["mask"]).sample

    def denoise(self, denoiser, text, negative, request, on_step):
        self.scheduler.set_timesteps(request.steps)
        latents = torch.randn(self.noise_shape(request.size), generator=torch.Generator().manual_seed(request.seed))
        for timestep in self.scheduler.timesteps:
            latents = self.scheduler.step(self.predict(denoiser, latents, timestep, text), timestep, latents)[0]
        return latents


def build(folder):
    folder = Path(folder)
    for name in ("text_encoder", "tokenizer"):
        shutil.copytree(practice_path("practice-sd") / name, folder / name)
    DDIMScheduler().save_pretrained(folder / "scheduler")
    torch.manual_seed(0)
    UNet2DConditionModel(
        in_channels=48,
        out_channels=48,
        block_out_channels=(32,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=64,
    ).save_pretrained(folder / "painter")
    index = {
        "_class_name": "PixelPipeline",
        "painter": ["diffusers", "UNet2DConditionModel"],
        "scheduler": ["diffusers", "DDIMScheduler"],
        "text_encoder": ["transformers", "CLIPTextModel"],
        "tokenizer": ["transformers", "CLIPTokenizer"],
    }
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder

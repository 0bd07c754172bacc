"""A few updates of each method on a full-size SD 1.5 with random weights.

    python benchmarks/full_size.py PICTURES WORK_FOLDER

It shows that nothing assumes the practice models' dimensions. It needs about 16 GB of memory and 25 GB of disk.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

BUILD = """
import sys, torch
from diffusers import AutoencoderKL, PNDMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer
from diffusion_kit import practice_path

torch.manual_seed(0)
unet = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
vae = AutoencoderKL(**blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2, sample_size=512)
clip = CLIPTextModel(CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12, eos_token_id=2))
tokenizer = CLIPTokenizer.from_pretrained(practice_path("practice-sd") / "tokenizer", model_max_length=77)
scheduler = PNDMScheduler(1000, 0.00085, 0.012, "scaled_linear", skip_prk_steps=True, steps_offset=1)
pipeline = StableDiffusionPipeline(vae, clip, tokenizer, unet, scheduler, None, None, None, False)
pipeline.to(torch.float16).save_pretrained(sys.argv[1])
"""
FLAGS = "--steps 3 --batch-size 1 --resolution 256 --preview-every 3 --preview-steps 2 --preview-prompts sks"

pictures, work = Path(sys.argv[1]), Path(sys.argv[2])
if not (work / "model").exists():
    subprocess.run([sys.executable, "-c", BUILD, work / "model"], check=True)
for method in ("textual_inversion", "lora", "dreambooth"):
    command = [str(Path(sys.executable).with_name("diffusion-kit")), "train", "--method", method, *FLAGS.split()]
    command += ["--model", f"{work}/model", "--data", str(pictures), "--out", f"{work}/{method}"]
    began = time.monotonic()
    child = subprocess.Popen(command + ["--prompt", "a photo of sks toy"] * (method != "textual_inversion"))
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{method} failed")
    updates = [json.loads(line)["seconds"] for line in (work / method / "metrics.jsonl").read_text().splitlines()]
    seconds, peak = time.monotonic() - began, usage.ru_maxrss / 2**20
    print(f"== {method}: {seconds:.0f} s in all, updates {updates}, peak {peak:.1f} GiB", flush=True)
    shutil.rmtree(work / method / "checkpoints")

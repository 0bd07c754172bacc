"""The floor: forward, backward and fused AdamW on fixed tensors, with no data, clipping, logging or saving.

python benchmarks/bare.py METHOD MODEL RESOLUTION BATCH UPDATES PRECISION [TARGETS]
"""

import sys
from pathlib import Path

import torch
from diffusers import SD3Transformer2DModel, UNet2DConditionModel
from peft import LoraConfig
from transformers import CLIPTextModel

method, folder, resolution, batch, updates, precision, *targets = sys.argv[1:]
device, side, count = "cuda" if torch.cuda.is_available() else "cpu", int(resolution) // 8, int(batch)
dtype, sd3 = (
    {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[precision],
    Path(folder, "transformer").exists(),
)
kind, part = (SD3Transformer2DModel, "transformer") if sd3 else (UNet2DConditionModel, "unet")
model = kind.from_pretrained(folder, subfolder=part, torch_dtype=torch.float32 if method == "dreambooth" else dtype)
model.to(device).requires_grad_(method == "dreambooth").train()
if method == "lora":
    model.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=targets))
learning = [p for p in model.parameters() if p.requires_grad]
for p in learning:
    p.data = p.data.float()

torch.set_default_device(device)
latents, timesteps = torch.randn(count, model.config.in_channels, side, side), torch.full((count,), 500)
text = torch.randn(count, 154, 4096) if sd3 else torch.randn(count, 77, 768)
more = {"pooled_projections": torch.randn(count, 2048)} if sd3 else {}
if method == "textual_inversion":
    encoder = CLIPTextModel.from_pretrained(folder, subfolder="text_encoder", dtype=dtype).requires_grad_(False)
    learning = [torch.zeros(768, requires_grad=True)]
    encoder.get_input_embeddings().register_forward_hook(lambda _, ids, rows: rows + learning[0].to(rows))

optimizer = torch.optim.AdamW(learning, 1e-6, fused=True)
scaler = torch.amp.GradScaler(device, init_scale=256, enabled=precision == "fp16")
for _ in range(int(updates)):
    with torch.autocast(device, dtype, enabled=precision != "fp32"):
        if method == "textual_inversion":
            text = encoder(torch.arange(77).expand(count, -1))[0]
        answer = model(latents, timestep=timesteps, encoder_hidden_states=text, **more).sample
    scaler.scale((answer.float() - latents).square().mean()).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()

"""Run by test_lora.py on two ranks: Step under DDP, and the LoRA hooks under DDP and DeepSpeed."""

import copy
import sys

import pytest
import torch
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from safetensors.torch import load_file
from torch import nn

from diffusion_kit.lora import add_lora, register_lora_hooks
from diffusion_kit.step import Step

engine = sys.argv[1]
torch.manual_seed(0)
twins = [nn.Sequential(nn.Linear(4, 4)) for _ in range(2)]
for twin in twins:
    add_lora(twin, ["0"], rank=2)
    nn.init.normal_(twin[0].lora_B.default.weight)
both, samples = nn.Sequential(*twins), torch.randn(5, 4)
alone = copy.deepcopy(both)

options = {"cpu": True}
if engine != "ddp":
    zero = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": int(engine[-1])}}
    options = {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=zero)}
accelerator = Accelerator(kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")], **options)
model, optimizer = accelerator.prepare(both, torch.optim.AdamW([p for p in both.parameters() if p.requires_grad], 0.1))
assert accelerator.num_processes == 2
assert type(model).__name__ == ("DistributedDataParallel" if engine == "ddp" else "DeepSpeedEngine")

scheduler = accelerator.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)) if engine == "ddp" else None
register_lora_hooks(accelerator, {"first": twins[0], "second": twins[1], "whole": model})
accelerator.save_state("state")
accelerator.wait_for_everyone()
saved = load_file("state/pytorch_lora_weights.safetensors")
for index, name in enumerate(["first", "second"]):
    for key in (f"{name}.0.lora_B.weight", f"whole.{index}.0.lora_B.weight"):
        assert torch.equal(saved[key], alone[index][0].lora_B.default.weight), key
answer = torch.no_grad()(lambda: model(samples))  # DDP expects a backward after any forward with gradients
before = answer()

if engine == "ddp":
    shared = Step(model, optimizer, max_grad_norm=0.1, scheduler=scheduler, accelerator=accelerator)
    plain = torch.optim.AdamW([p for p in alone.parameters() if p.requires_grad], 0.1)
    single = Step(alone, plain, max_grad_norm=0.1, scheduler=torch.optim.lr_scheduler.StepLR(plain, 1, 0.5))
    for count in (5, 1, 3):  # uneven shares, and a rank with none
        ours = shared(samples[:count], lambda rows: model(rows).square().mean(1), micro_batch=2)
        theirs = single(samples[:count], lambda rows: alone(rows).square().mean(1))
        assert (ours.loss, ours.grad_norm, ours.lr) == pytest.approx(
            (theirs.loss, theirs.grad_norm, theirs.lr), rel=1e-4
        )
    torch.testing.assert_close(both.state_dict(), alone.state_dict())
else:
    accelerator.backward(model(samples).square().mean())

assert not torch.equal(answer(), before)
accelerator.load_state("state")
assert torch.equal(answer(), before)
print("all is well", flush=True)
accelerator.end_training()

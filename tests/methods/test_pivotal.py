"""A new token and a LoRA, learned together."""

import numpy as np
import pytest
from helpers import (
    go,
    of_case,
    quick,
    remember_start,
    saved,
)
from PIL import Image


@pytest.mark.parametrize("model", ["practice-sd", "untrained-sdxl"])
def test_pivotal_tuning_has_two_rates(model):
    start = {}
    run = go(quick(model=model, steps=1, lr=1e-4, token_lr=3e-2, weight_decay=0), remember_start(start))
    moved = {name: (value - start[name]).abs().max().item() for name, value in saved(run).items()}
    assert max(v for k, v in moved.items() if "lora" in k) == pytest.approx(1e-4, rel=0.02)  # Adam's first step
    tokens = [v for k, v in moved.items() if "lora" not in k]
    assert tokens == pytest.approx([3e-2] * (1 + ("xl" in model)), rel=0.02)


def test_an_earlier_pivotal_step_is_exported_whole_from_its_preview():
    run = go(of_case("sdxl-pivotal", preview_every=2, preview_prompts=["a <toy>"]))
    files = {path.name for path in run.export(2).parent.glob("*.safetensors")}
    assert files == {"pytorch_lora_weights.safetensors", "lora_comfy.safetensors", "learned_embeds.safetensors"}
    assert abs(np.asarray(run.sample("a <toy>", step=2, steps=2)[0], int) - Image.open(run.previews[2][0])).max() <= 1

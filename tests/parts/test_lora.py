"""Adapters, max-norm, and hooks for a user's own Accelerator."""

from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from checks import base_pipeline
from helpers import on_two_processes
from safetensors.torch import load_file
from torch import nn

from diffusion_kit import UserError
from diffusion_kit.lora import add_lora, apply_max_norm, register_lora_hooks

FILE = "state/pytorch_lora_weights.safetensors"


def randomise(model):
    for p in model.parameters():
        if p.requires_grad:
            p.data.normal_(std=0.1)
    return model


def adapted(seed=0, **options):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"wide": nn.Conv2d(4, 6, 3), "dot": nn.Conv2d(6, 6, 1), "to_q": nn.Linear(6, 5)})
    add_lora(model, ["wide", "dot", "to_q"], **{"rank": 3, "alpha": 6} | options)
    return randomise(model)


def learning(model):
    return [p.detach().clone() for p in model.parameters() if p.requires_grad]


@pytest.mark.parametrize("dora", [False, True])
def test_max_norm_is_the_norm_of_the_full_product(dora):
    model = adapted(dora=dora)
    before = {name: layer.get_delta_weight("default").detach() for name, layer in model.items()}
    limit = sorted(delta.norm().item() for delta in before.values())[1] * 0.9
    result = apply_max_norm(model, limit)
    after = {name: layer.get_delta_weight("default").detach() for name, layer in model.items()}
    for name, delta in before.items():
        torch.testing.assert_close(after[name], delta * min(1, limit / delta.norm().item()))
    norms = [delta.norm().item() for delta in after.values()]
    assert result == pytest.approx((2, sum(norms) / 3, limit), rel=1e-5)


def test_adapters_start_as_no_change_and_only_they_learn():
    model, rows = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).bfloat16(), torch.randn(2, 4).bfloat16()
    before = model(rows)
    add_lora(model, ["1"], rank=2)
    assert torch.equal(model(rows), before)
    assert [(p.dtype, p.shape) for p in learning(model)] == [(torch.float32, (2, 4)), (torch.float32, (4, 2))]
    with pytest.raises(UserError, match="already has adapters"):
        add_lora(model, ["0"])


def test_every_target_must_match():
    with pytest.raises(UserError, match="`to_qq` matches no .* Did you mean `to_q`"):
        add_lora(nn.ModuleDict({"to_q": nn.Linear(2, 2), "to_v": nn.Linear(2, 2)}), ["to_v", "to_qq"])


@pytest.mark.parametrize("wrap", ["bare", "compiled", "one container"])
def test_hooks_tell_twins_apart_by_name(wrap):
    accelerator, first, second, other = Accelerator(cpu=True), adapted(1), adapted(2), nn.Linear(2, 2)
    if wrap == "compiled":
        first, second = torch.compile(first), torch.compile(second)
    accelerator.prepare(*([nn.ModuleList([second, first])] if wrap == "one container" else [second, first]), other)
    register_lora_hooks(accelerator, {"text_encoder": first, "text_encoder_2": second})
    before = [learning(model) for model in (first, second, other)]
    accelerator.save_state("state")

    saved = load_file(FILE)
    assert torch.equal(saved["text_encoder.wide.lora_A.weight"], before[0][0]) and len(saved) == 12
    assert torch.equal(saved["text_encoder_2.wide.lora_A.weight"], before[1][0])
    assert [list(load_file(path)) for path in Path("state").glob("model*")] == [["bias", "weight"]]
    for model in (first, second, other):
        randomise(model)
    accelerator.load_state("state")
    torch.testing.assert_close([learning(model) for model in (first, second, other)], before, atol=0, rtol=0)


@pytest.mark.parametrize("upcast", [False, True])
def test_upcasting_leaves_the_live_model_alone(upcast):
    accelerator, model = Accelerator(cpu=True), adapted().half()
    register_lora_hooks(accelerator, {"unet": accelerator.prepare(model)}, upcast=upcast)
    accelerator.save_state("state")
    assert {value.dtype for value in load_file(FILE).values()} == {torch.float32 if upcast else torch.float16}
    assert {p.dtype for p in model.parameters()} == {torch.float16}


def test_another_rank_is_refused():
    saving, loading = Accelerator(cpu=True), Accelerator(cpu=True)
    register_lora_hooks(saving, {"unet": adapted()})
    register_lora_hooks(loading, {"unet": adapted(rank=1)})
    saving.save_state("state")
    with pytest.raises(UserError, match="other adapters"):
        loading.load_state("state")


def test_diffusers_loads_what_the_hooks_save_at_its_strength():
    accelerator, ours, theirs = Accelerator(cpu=True), base_pipeline("practice-sd3"), base_pipeline("practice-sd3")
    names = {"transformer": ["to_q"], "text_encoder": ["v_proj"], "text_encoder_2": ["k_proj"]}
    for name, targets in names.items():
        add_lora(getattr(ours, name), targets, rank=2, alpha=8)
    register_lora_hooks(accelerator, {name: randomise(getattr(ours, name)) for name in names})
    accelerator.save_state("state")
    theirs.load_lora_weights("state", weight_name=Path(FILE).name)
    options = {"num_inference_steps": 1, "output_type": "latent", "max_sequence_length": 1}
    torch.testing.assert_close(
        *(pipe("a heart", generator=torch.manual_seed(0), **options).images for pipe in (ours, theirs))
    )


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "zero2", pytest.param("zero3", marks=pytest.mark.long)])
def test_on_two_processes(engine):
    assert on_two_processes("two_processes.py", engine).count("all is well") == 2

"""The reusable parts in a loop of the user's own: a stock model, a DataLoader and an Accelerator."""

import copy
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator
from checks import base_pipeline, no_complaints, outputs
from helpers import dataset, distance, go, on_two_processes, quick, saved, stop_at
from own_loop import ARRANGEMENTS, run_cell
from safetensors.torch import load_file
from small_model import flat, losses, setting
from torch import nn
from torch.utils.data import DataLoader, default_collate

from diffusion_kit import UserError, save_lora, train
from diffusion_kit.ema import EMA
from diffusion_kit.lora import add_lora
from diffusion_kit.step import Step


def check_same_loop(out, alone):
    ours, theirs = (load_file(Path(folder, "pytorch_lora_weights.safetensors")) for folder in (out, alone))
    start = load_file("start/pytorch_lora_weights.safetensors")
    gap = distance(ours, theirs) / distance(theirs, start)
    print(f"{out}: {gap:.1e} of the update")
    assert gap < 1e-3
    figures = [json.loads(Path(folder, "result.json").read_text()) for folder in (out, alone)]
    assert figures[0] == pytest.approx(figures[1], rel=1e-3)


@pytest.fixture
def alone():
    run_cell("start", 6, epochs=1, changes={"lr=2e-3": "lr=0"}, cpu=True)
    run_cell("alone", 6, cpu=True)


def test_the_loop_ends_the_same_with_accelerates_accumulation(alone):
    run_cell("accumulated", 2, cpu=True, gradient_accumulation_steps=4)  # 2 + 2 + 1, and the loader's end
    check_same_loop("accumulated", "alone")


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "zero2"])
def test_the_loop_ends_the_same_on_two_processes(alone, engine):
    run_cell("alone-plain", 6, changes={"batch_sampler=dataset.batches(6, seed=0)": "batch_size=6"}, cpu=True)
    on_two_processes("own_loop.py", engine)
    for name in ARRANGEMENTS:
        check_same_loop(name, "alone-plain" if name == "plain" else "alone")


def stepper(model, **options):
    return Step(model, torch.optim.SGD(model.parameters(), 0.1), max_grad_norm=0.5, **options)


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_four_uneven_calls_make_one_update(dtype):
    model, samples = setting(10)
    twin, accelerator = copy.deepcopy(model), Accelerator(cpu=True, gradient_accumulation_steps=4)
    ema, scaler = EMA(model.parameters()), torch.amp.GradScaler("cpu", 2.0**22, enabled=bool(dtype))
    step, results = stepper(model, accelerator=accelerator, after_update=[ema.update], scaler=scaler), []
    for rows in samples.split([1, 4, 2, 3]):
        with accelerator.accumulate(model):
            results.append(step(rows, losses(model, dtype), micro_batch=3))
    whole = stepper(twin)(samples, losses(twin))
    assert [(result.ended_update, result.updated) for result in results] == [(False, False)] * 3 + [(True, True)]
    assert ema.state_dict()["updates"] == 1 and bool(results[-1].overflows) == bool(dtype)
    tolerance = 2e-3 if dtype else 1e-6
    assert (results[-1].loss, results[-1].grad_norm) == pytest.approx((whole.loss, whole.grad_norm), rel=tolerance)
    torch.testing.assert_close(flat(model), flat(twin), atol=tolerance / 10, rtol=0)


def test_outside_accumulate_each_call_is_an_update_and_says_so():
    model, samples = setting()
    step = stepper(model, accelerator=Accelerator(cpu=True, gradient_accumulation_steps=4))
    with pytest.warns(UserWarning, match="accelerator.accumulate"):
        assert step(samples, losses(model)).updated


def test_leaving_accumulate_in_mid_update_does_not_stop_the_updates():
    model, samples = setting()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    step = stepper(model, accelerator=accelerator)
    with accelerator.accumulate(model):
        assert not step(samples, losses(model)).updated
    with pytest.warns(UserWarning, match="accelerator.accumulate"):
        assert step(samples, losses(model)).updated


def test_an_overflow_is_not_repeated_against_a_later_batchs_targets():
    model, samples = setting(4)
    accelerator, before = Accelerator(cpu=True, gradient_accumulation_steps=2), flat(model)
    step = stepper(model, accelerator=accelerator, scaler=torch.amp.GradScaler("cpu", 2.0**22))

    def loss_fn(rows):
        with torch.autocast("cpu", torch.float16):
            return (model(rows).float() - targets).square().mean(1)

    with pytest.warns(UserWarning, match="`targets` has changed"):
        for rows in samples.split(2):
            targets = -rows
            with accelerator.accumulate(model):
                result = step(rows, loss_fn)
    assert result.ended_update and not result.updated and torch.equal(flat(model), before)
    assert step.state_dict()["scaler"]["scale"] < 2.0**22


@pytest.mark.slow
def test_a_prepared_loaders_last_round_counts_each_sample_once():
    dataset(5)
    on_two_processes("last_round.py")


def test_all_linear_leaves_a_namesake_alone():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4)))
    add_lora(model, "all-linear", rank=2)
    assert [name.partition(".lora_A")[0] for name in model.state_dict() if "lora_A" in name] == ["0", "1.1"]


@pytest.mark.parametrize("count", [2, 5])
def test_a_mapping_is_sliced_column_by_column(count):
    model, samples = setting(count)
    twin, seen = copy.deepcopy(model), []
    rows = [{"x": row, "more": {"name": f"n{i}"}, "size": (i, -i)} for i, row in enumerate(samples)]

    def loss_fn(batch):
        seen.append((batch["more"]["name"], [side.tolist() for side in batch["size"]], batch["flag"]))
        return losses(model)(batch["x"])

    stepper(model)(default_collate(rows) | {"flag": True}, loss_fn, micro_batch=1)
    stepper(twin)(samples, losses(twin))
    torch.testing.assert_close(flat(model), flat(twin))
    assert seen == [([f"n{i}"], [[i], [-i]], True) for i in range(count)]
    with pytest.raises(UserError, match="its 'y' has 1"):
        stepper(model)({"x": samples, "y": samples[:1]}, loss_fn)


@pytest.mark.parametrize("micro_batch", [None, 1])
def test_a_batch_of_inputs_and_targets_is_explained(micro_batch):
    model, samples = setting()

    def loss_fn(batch):
        x, y = batch
        return (model(x) - y).square().mean(1)

    with pytest.raises(UserError, match=r"looks like \[inputs, targets\].*list\(zip"):
        stepper(model)(next(iter(DataLoader([(row, row) for row in samples], 7))), loss_fn, micro_batch)
    assert stepper(model)(list(samples), lambda rows: losses(model)(torch.stack(rows)), micro_batch).updated


def test_an_optimizer_wrapper_is_not_bypassed():
    model, samples = setting()
    inner, calls = torch.optim.SGD(model.parameters(), 0.1), []
    wrapper = SimpleNamespace(optimizer=inner, step=lambda: calls.append(inner.step()))
    before = flat(model)
    assert Step(model, wrapper)(samples, losses(model)).updated
    assert len(calls) == 1 and not torch.equal(flat(model), before)


def adapted(model, targets, **options):
    pipe = base_pipeline(model)
    name = "unet" if hasattr(pipe, "unet") else "transformer"
    network = getattr(pipe, name)
    before = outputs({name: network})[name]
    add_lora(network, targets, rank=2, alpha=6, **options)
    for key, p in network.named_parameters():
        if "lora_B" in key:
            nn.init.normal_(p, std=0.05)
    return name, network, before


def test_a_diffusers_models_own_adapter_methods_work():
    name, unet, before = adapted("practice-sd", "all-linear")
    plain = base_pipeline("practice-sd").unet
    assert sum("lora_A" in key for key in unet.state_dict()) == sum(isinstance(m, nn.Linear) for m in plain.modules())
    after = outputs({name: unet})[name]
    unet.disable_adapters()
    assert torch.equal(outputs({name: unet})[name], before) and not torch.allclose(after, before)
    unet.enable_adapters()
    assert torch.equal(outputs({name: unet})[name], after) and unet.active_adapters() == ["default"]


@pytest.mark.parametrize(
    ("model", "targets", "comfy_name"),
    [
        ("practice-sd", ["to_q", "conv1"], "lora_unet_mid_block_resnets_0_conv1.lora_up.weight"),
        ("untrained-sdxl", ["to_q"], "lora_unet_middle_block_1_transformer_blocks_0_attn1_to_q.alpha"),
        ("practice-sd3", ["to_q"], "transformer.transformer_blocks.0.attn.to_q.lora_A.weight"),
        ("untrained-cogvideox", ["to_out.0"], "diffusion_model.blocks.0.attn_out.lora_down.weight"),
    ],
)
def test_one_call_saves_for_diffusers_and_comfyui(model, targets, comfy_name):
    name, network, before = adapted(model, targets)
    path, pipe = save_lora("mine", **{name: network}), base_pipeline(model)
    with no_complaints():
        pipe.load_lora_weights(path)
    after = outputs({name: network})[name]
    assert (outputs({name: getattr(pipe, name)})[name] - after).norm() < 1e-3 * (after - before).norm()
    assert comfy_name in load_file("mine/lora_comfy.safetensors")
    with pytest.raises(UserError, match="under its name in the pipeline"):
        save_lora("mine", model=network)


def test_the_trainer_takes_a_loss_and_holds_the_run_to_it():
    def squared(prediction, target, timesteps):
        return (prediction - target).square().flatten(1).mean(1)

    def huber(delta):
        return lambda prediction, target, _: nn.functional.huber_loss(prediction, target, reduction="none", delta=delta)

    config = quick(steps=2, out=None)
    usual, same = go(config), train(config, loss=squared, progress=False)
    assert usual.path != same.path and distance(saved(usual), saved(same)) == 0
    other = train(config, [stop_at(1)], loss=huber(0.1), progress=False)
    for wrong in (None, huber(0.2)):
        with pytest.raises(UserError, match="`train`'s loss: was <lambda>"):
            train(other.config, loss=wrong, progress=False)
    assert distance(saved(train(config, loss=huber(0.1), progress=False)), saved(usual)) > 0
    with pytest.raises(UserError, match='reduction="none"'):
        train(quick(), loss=lambda prediction, target, _: (prediction - target).mean(), progress=False)

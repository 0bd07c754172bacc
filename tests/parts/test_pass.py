"""An update in few operations and one wait, with gradients as good as before."""

from collections import Counter

import pytest
import torch
from contenders import TARGETS
from cuda_on_cpu import CudaAutocastRules, OnEachWait
from full_size_plans import planned
from helpers import Loaded, OnStart, denoiser, distance, full, go, quick, remember_start, saved
from internals import AdamW, Components, FastLoraLayer, MaxNorm, PlainBackend, losses
from peft.tuners.lora import layer as peft_layers
from torch.utils._python_dispatch import TorchDispatchMode

from diffusion_kit import Callback
from diffusion_kit.ema import EMA
from diffusion_kit.lora import add_lora
from diffusion_kit.step import Step


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts, self.is_paused = Counter(), False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "aten" and not self.is_paused:
            self.counts["views" if operation.is_view else "kernels"] += 1
        return operation(*args, **kwargs or {})


def with_autocast(components):
    "The usual way: autocast, and peft's own layers."
    components.needs_autocast = True
    for layer in components.models.modules():
        if isinstance(layer, FastLoraLayer):
            layer.__class__ = type(layer).__bases__[1]
    return components


@pytest.fixture
def outside_the_pass(monkeypatch):
    operations, work = Operations(), PlainBackend._work

    def paused(*args):
        operations.is_paused = True
        loss = work(*args)
        operations.is_paused = False
        return loss

    monkeypatch.setattr(PlainBackend, "_work", paused)
    return operations


class DuringUpdate3(Callback):
    def __init__(self, mode):
        self.mode = mode

    def on_update(self, trainer):
        if trainer.step == 2:
            self.mode.__enter__()
        elif trainer.step == 3:
            self.mode.__exit__(None, None, None)


@pytest.mark.parametrize("model", ["sd15", "sdxl", "sd35"])
def test_that_does_not_grow_with_a_full_size_models_adapters(model, outside_the_pass):
    "The step, max-norm and EMA, on real adapters of the real shapes. Making a batch takes under 50 more."
    plan = planned("large CPU", model, targets=TARGETS[model], rank=1)
    network = plan.method.family.source.empty(plan.method.family.denoiser)
    add_lora(network, plan.settings.targets, rank=1)
    for name, p in list(network.named_parameters()):
        if p.requires_grad:
            network.get_submodule(name.rpartition(".")[0]).weight = torch.nn.Parameter(torch.ones(p.shape))
    learning = {name: p for name, p in network.named_parameters() if p.requires_grad}
    adamw, ema, max_norm = (
        AdamW(learning, lambda _: 1e-4, 0.0, flat=True),
        EMA(learning.values()),
        MaxNorm(network, 1.0),
    )
    adamw.make_state()
    hooks = [lambda: max_norm.shrink(max_norm.measure().tolist()), ema.update]
    step, rows = Step(network, adamw.optimizer, max_grad_norm=0.1, after_update=hooks), torch.ones(1)
    with outside_the_pass:
        step(rows, lambda rows: rows * next(iter(learning.values())).sum())
    print(model, len(learning), outside_the_pass.counts)
    assert len(learning) > 350 and outside_the_pass.counts.total() <= 100


@pytest.mark.parametrize("method", ["lora", "textual_inversion", "dreambooth"])
def test_an_update_waits_for_the_device_once(method, monkeypatch):
    waits, tolist = [], torch.Tensor.tolist
    watcher = OnEachWait(lambda operation: "lift_fresh" in str(operation) or waits.append(operation))

    def reading(tensor):
        waits.extend(["tolist"] * (torch.utils._python_dispatch._get_current_dispatch_mode() is watcher))
        return tolist(tensor)

    monkeypatch.setattr(torch.Tensor, "tolist", reading)
    run = go(full(method, precision="fp16", batch_size=2, micro_batch=1), DuringUpdate3(watcher))
    assert waits == ["tolist"] and not run.metrics[2]["overflows"]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("model", ["practice-sd", "untrained-sdxl", "practice-sd3"])
def test_the_lean_gradient_is_about_as_near_to_fp32s_as_the_first_releases(model, precision):
    loaded = Loaded(
        quick(model=model, batch_size=5, targets=TARGETS["sd15"] if "3" not in model else None), attach=False
    )
    batch = loaded.batch()

    def gradient(precision, way=lambda components: components):
        method = loaded.plan.method
        components = Components(method.family, torch.device("cpu"), precision)
        method.attach(components)
        way(components)
        random = torch.Generator().manual_seed(0)
        for name, p in components.trainable().items():
            if "lora_B" in name:
                p.data.normal_(std=0.01, generator=random)
        with CudaAutocastRules():
            loss = losses(components, batch).mean()
        (1024 * loss).backward()
        return {name: p.grad for name, p in components.trainable().items()}

    exact = gradient("fp32")
    ours, usual = distance(gradient(precision), exact), distance(gradient(precision, with_autocast), exact)
    print(f"{model} {precision}: {ours / usual:.2f} times the error under autocast")
    assert ours <= 1.5 * usual


def test_peft_itself_is_left_alone_and_adapters_can_still_be_turned_off():
    def look(trainer):
        layer = denoiser(trainer).transformer_blocks[0].attn.to_q
        rows = torch.ones(1, layer.in_features)
        assert type(layer).forward is not peft_layers.Linear.forward and "peft" in peft_layers.Linear.forward.__module__
        torch.testing.assert_close(layer(rows), peft_layers.Linear.forward(layer, rows))
        assert not torch.equal(layer(rows), layer.base_layer(rows))
        layer.enable_adapters(False)
        assert torch.equal(layer(rows), layer.base_layer(rows))
        layer.enable_adapters(True)

    go(quick(steps=1), look)


@pytest.mark.slow
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.long), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_compiled_blocks_give_the_same_run(device):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    config, start = quick(device=device, precision="fp32", preview_every=2, preview_prompts=["a heart"]), {}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        plain, compiled = go(config, remember_start(start)), go(config.replace(out="compiled", compile=True))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] and list(compiled.previews) == [0, 2, 4]
    assert distance(saved(compiled), saved(plain)) < 1e-3 * distance(saved(plain), start)


def test_without_a_compiler_the_run_goes_on(monkeypatch):
    def broken(graph, inputs):
        raise OSError("no compiler here")

    compile_with = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_with(function, backend=broken, **options))
    with pytest.warns(UserWarning, match="could not be compiled"):
        run = go(quick(compile=True))
    assert distance(saved(run), saved(go(quick()))) == 0


def test_the_plan_suggests_compiling_only_a_long_run_on_a_newer_gpu():
    tips = [
        planned(device, "sd15", steps=steps).summary.get("Tip")
        for device, steps in [("L4", 5000), ("L4", 500), ("T4", 5000)]
    ]
    assert "`compile`" in tips[0] and tips[1:] == [None, None]


def test_deterministic_kernels_are_on_only_during_the_run():
    seen = []
    go(quick(steps=1, deterministic=True), OnStart(lambda _: seen.append(torch.are_deterministic_algorithms_enabled())))
    assert seen == [True] and not torch.are_deterministic_algorithms_enabled()

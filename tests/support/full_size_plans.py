"""Plans for the real architectures on described devices, and their models as tensors with shapes and no numbers."""

import copy
import tempfile
import weakref
from functools import cache
from pathlib import Path

import torch
from full_size import build
from helpers import clip, dataset
from internals import USUAL_TOKENS, Components, KreaQwen, PooledClip, UnpaddedQwen, describe_device, make_plan
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from diffusion_kit import Config

GB = 2**30
DEVICES = {
    "T4": describe_device("cuda", "Tesla T4", 14.7 * GB, 7),
    "P100": describe_device("cuda", "Tesla P100", 15.9 * GB, 6),
    "L4": describe_device("cuda", "NVIDIA L4", 22 * GB, 8),
    "A100": describe_device("cuda", "NVIDIA A100", 39.5 * GB, 8),
    "H100": describe_device("cuda", "NVIDIA H100", 79 * GB, 9),
    "3090": describe_device("cuda", "RTX 3090", 23.6 * GB, 8),
    "4090": describe_device("cuda", "RTX 4090", 23.5 * GB, 8),
    "MPS": describe_device("mps", "Apple's GPU", 10.7 * GB),
    "CPU": describe_device("cpu", "the CPU", 24 * GB),
    "large CPU": describe_device("cpu", "the CPU", 500 * GB),
    "bare T4": describe_device("cuda", "Tesla T4", 14.7 * GB, 7, bitsandbytes=False),
}
ROOT = tempfile.TemporaryDirectory()


@cache
def _inputs(model, pictures):
    root = Path(ROOT.name)
    if not (root / model).exists():
        build(root / model, weights=False)
    if model in ("cogvideox", "wan"):
        for number in range(pictures):
            clip(root / f"{pictures}-clips/{number}.mp4", range(number, 200)).with_suffix(".txt").write_text("sks")
        return root / model, root / f"{pictures}-clips"
    return root / model, dataset(pictures, root / f"{pictures}-photos", [(1024, 1024)])


def planned(device, model, method="lora", pictures=5, **changes):
    folder, data = _inputs(model, pictures)
    return make_plan(Config(method=method, model=folder, data=data, **changes), hardware=DEVICES[device])


def fake_components(method, precision, mode):
    "With what learns attached. Use them inside `mode`, a FakeTensorMode."
    family = method.family
    components = Components(family, torch.device("cpu"), precision)
    network = copy.deepcopy(family.source.meta_model(family.denoiser))
    components.models[family.denoiser] = network.requires_grad_(method.learns_all).train()
    components.needs_autocast |= method.learns_all
    method.attach(components)
    with mode:
        in_fp32 = set(network._keep_in_fp32_modules or ())
        for name, layer in network.named_modules():
            for held in (layer._parameters, layer._buffers):
                for key, old in held.items():
                    if old is not None:
                        dtype = components.dtype if old.is_floating_point() and not old.requires_grad else old.dtype
                        dtype = dtype if in_fp32.isdisjoint([*name.split("."), key]) else torch.float32
                        held[key] = torch.empty(old.shape, dtype=dtype, requires_grad=old.requires_grad)
    return components


class PeakMemory(TorchDispatchMode):
    "The most bytes that tensors made inside it held at once."

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = {}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if torch.is_tensor(tensor) and not operation.is_view:
                storage = tensor.untyped_storage()
                self.sizes[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, storage._cdata, None)
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def fake_batch(plan):
    "One picture's, from an empty cache entry of the right shapes."
    from internals import Batch, NoisedBatch, TextInputs

    family, pool = plan.method.family, plan.dataset.pool
    cached = {}
    for name, encoder in family.text_encoders.items():
        width, layers = (
            family.source.meta_model(name).config.get_text_config().hidden_size,
            getattr(encoder, "layers", [0]),
        )
        length = USUAL_TOKENS if isinstance(encoder, UnpaddedQwen | KreaQwen) else encoder.length
        states = torch.ones(1, length, width * len(layers))
        entry = {"states": states, "prompt_embeds": states, "pooled": states[:, 0]}
        if isinstance(encoder, KreaQwen):
            entry = {"prompt_embeds": states.unflatten(2, (len(layers), width))}
        elif isinstance(encoder, PooledClip):
            entry = {"pooled_prompt_embeds": states[:, 0]}
        cached[name] = encoder.collate([entry])
    noisy = torch.ones(1, *family.latent_shape(plan.settings.size))
    one = torch.ones(1)
    text = TextInputs({}, cached, one.bool())
    return Batch(
        NoisedBatch(noisy, one, noisy, one), one, one, text, family.extra_inputs(pool.items[:1], pool.entries[0][1])
    )

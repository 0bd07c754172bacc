"""Small runs, and ways to compare them."""

import json
import os
import shutil
import subprocess
import sys
import uuid
from fractions import Fraction
from hashlib import sha256
from pathlib import Path

import numpy as np
import torch
from internals import Components, Encodings, Examples, SampleRequest, losses, make_batch, make_plan, sample
from PIL import Image
from safetensors.torch import load_file, save, save_file

from diffusion_kit import Callback, Config, practice_path, train

METHODS = ["textual_inversion", "dreambooth", "lora"]
CLI = [str(Path(sys.executable).with_name("diffusion-kit"))]
ROOT = Path(__file__).parents[2]
FULL = {  # each method with all that has state or runs after an update
    "textual_inversion": {"vectors": 2, "norm_decay": 0.3},
    "dreambooth": {"train_text_encoder": True},
    "lora": {"train_text_encoder": True, "rank": 4, "alpha": 8, "max_norm": 0.01},
}


CASES = {  # the later families and methods, for the tests that every one must pass
    "sdxl-lora": ("lora", {"model": "untrained-sdxl"}),
    "sdxl-dreambooth": ("dreambooth", {"model": "untrained-sdxl", "lr": 1e-4}),
    "sdxl-inversion": ("textual_inversion", {"model": "untrained-sdxl"}),
    "sdxl-pivotal": ("lora", {"model": "untrained-sdxl", "token_lr": 0.01, "token": "<toy>", "vectors": 2}),
    "sd-pivotal": ("lora", {"model": "practice-sd", "token_lr": 0.01, "train_text_encoder": False}),
    "cogvideox": ("lora", {"model": "untrained-cogvideox", "train_text_encoder": False}),
    "flux2-lora": ("lora", {"model": "untrained-flux2", "train_text_encoder": False}),
    "flux2-dreambooth": ("dreambooth", {"model": "untrained-flux2", "train_text_encoder": False, "lr": 1e-4}),
    "zimage-lora": ("lora", {"model": "untrained-zimage", "train_text_encoder": False}),
    "zimage-dreambooth": ("dreambooth", {"model": "untrained-zimage", "train_text_encoder": False, "lr": 1e-4}),
    "flux": ("lora", {"model": "untrained-flux"}),
    "krea2": ("lora", {"model": "untrained-krea2", "train_text_encoder": False}),
    "wan": ("lora", {"model": "untrained-wan", "train_text_encoder": False}),
    "ddpm-lora": ("lora", {"model": "untrained-ddpm", "train_text_encoder": False}),
    "ddpm-dreambooth": ("dreambooth", {"model": "untrained-ddpm", "train_text_encoder": False, "lr": 1e-4}),
}
OVERFLOWING = {  # by the ends of weights' names: gains that take activations a hundred times past fp16's range
    "flux2": {"to_v.weight": 3e3, "to_out.0.weight": 2e4, "linear_in.weight": 100, "linear_out.weight": 1e4},
    "zimage": {"to_v.weight": 3e4, "to_out.0.weight": 600, "w1.weight": 30, "w3.weight": 3e3, "w2.weight": 230},
    "cogvideox": {"to_v.weight": 3e3, "to_out.0.weight": 2e4, "net.0.proj.weight": 1e3, "net.2.weight": 2e4},
}


def scaled_copy(family, gains=None):
    "The settings for a copy of an untrained model, some of whose weights are far larger."
    folder = Path(shutil.copytree(practice_path(f"untrained-{family}"), f"large-{uuid.uuid4().hex[:8]}"))
    file = folder / "transformer/diffusion_pytorch_model.safetensors"
    weights = {name: weight.float() for name, weight in load_file(file).items()}
    for end, gain in (gains or OVERFLOWING[family]).items():
        weights |= {name: weight * gain for name, weight in weights.items() if name.endswith(end)}
    file.unlink()
    save_file(
        {name: weight.half().float() if weight.abs().max() < 6e4 else weight for name, weight in weights.items()}, file
    )
    if family == "cogvideox":
        return {"model": folder, "data": "practice-clips", "resolution": (48, 32), "rank": 4}
    return {"model": folder, "data": "practice-subject", "resolution": 32, "max_sequence_length": 64, "rank": 4}


def status(run):
    return json.loads((run.path / "status.json").read_text())


def of_case(name, **changes):
    method, settings = CASES[name]
    return full(method, **settings | changes)


def quick(method="lora", **changes):
    model = "practice-sd3" if method == "lora" else "practice-sd"
    settings = {"model": model, "steps": 4, "batch_size": 3, "preview_every": 0, "preview_steps": 2, "device": "cpu"}
    settings |= {"class_images": 2} if method == "dreambooth" and "data" not in changes else {}
    return Config(method=method, **settings | {"out": f"run-{uuid.uuid4().hex[:8]}"} | changes)


def full(method, **changes):
    shared = {"ema": True, "flip": True, "max_grad_norm": 0.002, "lr_schedule": "cosine", "warmup_steps": 1}
    return quick(method, **FULL[method] | shared | changes)


def go(config, *callbacks):
    return train(config, callbacks, progress=False)


class Loaded:
    "A config's models with what learns attached, outside any loop."

    def __init__(self, config, attach=True):
        self.plan = plan = make_plan(config)
        self.family, self.items = plan.method.family, plan.dataset.pool.items
        self.components = Components(
            self.family, torch.device("cpu"), plan.placement.precision, plan.placement.quantize
        )
        self.encodings = Encodings(self.components)
        self.examples = Examples(plan.settings, plan.dataset, plan.dataset.class_items)
        if attach:
            plan.method.attach(self.components)

    def batch(self, count=None):
        return make_batch(self.encodings, self.family.objective(), self.examples.of_update(0)[:count])

    def given_to_denoiser(self, count=1):
        return given_to(self.components.denoiser, lambda: losses(self.components, self.batch(count)))

    def latents(self, shape, flip=False):
        return self.encodings.cache.get(*self.encodings.latent_entry(self.items[0], shape, flip))

    def sample(self, *request, **more):
        return sample(self.encodings, SampleRequest(*request, **more))


def given_to(model, action):
    "The keyword arguments of the first call of `model` during `action`."
    seen = []
    with model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs), with_kwargs=True):
        action()
    return seen[0]


def samples_of(config, updates=1):
    examples = Loaded(config, attach=False).examples
    return [example.sample for update in range(updates) for example in examples.of_update(update)]


def stop_at(step):
    return lambda trainer: trainer.step == step and trainer.stop()


class OnStart(Callback):
    def __init__(self, action):
        self.on_start = action


def remember_start(into):
    return OnStart(lambda trainer: into.update({k: p.detach().cpu().clone() for k, p in trainer.parameters.items()}))


def denoiser(trainer):
    return trainer.models.get("unet") or trainer.models["transformer"]


def saved(run, group="weights"):
    "A group of tensors from the newest checkpoint, read without the package."
    newest = max(path for path in (run.path / "checkpoints").glob("step-*") if not path.suffix)
    return {k: v for file in newest.glob(f"{group}-*.safetensors") for k, v in load_file(file).items()}


def distance(a, b):
    assert a and a.keys() == b.keys()
    return sum((a[key].double() - b[key].double()).square().sum() for key in a).sqrt().item()


def without_time(metrics):
    return [{key: value for key, value in line.items() if key != "seconds"} for line in metrics]


def checksum(path):
    "Compare these, not contents: in CI, pytest's diff of two large unequal byte strings takes over an hour."
    return sha256(Path(path).read_bytes()).hexdigest()


def snapshot(folder):
    return {path: checksum(path) for path in Path(folder).rglob("*") if path.is_file()}


def assert_identical(a, b, headers=True):
    "The same exports, optimizer state and metrics, bit for bit."

    def files(run):
        read = checksum if headers else lambda path: sha256(save(load_file(path))).hexdigest()
        return {path.relative_to(run.path): read(path) for path in run.path.glob("export/**/*.safetensors")}

    assert files(a) and files(a) == files(b), "the exports differ"
    groups = {file.name.split("-")[0] for file in a.path.glob("checkpoints/*/*.safetensors")}
    assert len(groups) >= 4
    for group in groups:
        assert distance(saved(a, group), saved(b, group)) == 0
    assert without_time(a.metrics) == without_time(b.metrics)


def picture(seed, size=(32, 32)):
    colours = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.BILINEAR)


def dataset(count, folder="photos", sizes=((32, 32),), caption="sks heart, number {}, red, small, my toy"):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for i in range(count):
        picture(i, sizes[i % len(sizes)]).save(folder / f"{i}.png")
        if caption:
            (folder / f"{i}.txt").write_text(caption.format(i))
    return folder


def clip(path, greys, times=None, rate=24, size=(48, 32), codec=None, rotation=0, options=None):
    "Frames of one grey each, with a red mark at the top left. `times` are in milliseconds."
    import av

    path, tick = Path(path), Fraction(1, 1000) if times else Fraction(1, rate)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec or {".webm": "libvpx-vp9"}.get(path.suffix, "h264"), rate, {"crf": "4"})
        (stream.width, stream.height), stream.codec_context.time_base = size, tick
        if rotation:
            stream.set_display_rotation(rotation)
        for number, grey in enumerate(greys):
            image = Image.new("RGB", size, (grey,) * 3)
            image.paste((255, 0, 0), (0, 0, 8, 8))
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = times[number] if times else number, tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def clips(folder="clips"):
    "In two shapes and two lengths, at 16 frames a second."
    for i, (count, size) in enumerate([(17, (64, 32)), (12, (64, 32)), (20, (32, 32)), (9, (32, 32)), (17, (64, 32))]):
        clip(f"{folder}/{i}.mp4", [30 * i + 5 * n for n in range(count)], rate=16, size=size)
        Path(f"{folder}/{i}.txt").write_text(f"sks heart, {'abcde'[i]}")
    return {"data": folder, "frames": 17, "resolution": 48}


def stock(run):
    "The run's export in a stock pipeline, by the very lines that the user is shown."
    names = {}
    exec(run.load_code(), names)
    names["pipe"].set_progress_bar_config(disable=True)
    return names["pipe"].to("cpu", torch.float32)


def group_environment():
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # DeepSpeed looks for ninja there
    return os.environ | {"PATH": path, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}


def on_two_processes(script, *arguments):
    "Runs a script of this folder as a user's torchrun would, on loopback. Returns what it printed."
    start = "import sys, diffusion_kit.training.supervisor as s; exit(len(s.torchrun(2, sys.argv[1:], 'logs')))"
    command = [sys.executable, "-c", start, sys.executable, ROOT / "tests/support" / script, *arguments]
    done = subprocess.run(command, env=group_environment(), capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-9000:]
    return done.stdout


def cli(*arguments, **options):
    return subprocess.run([*CLI, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)

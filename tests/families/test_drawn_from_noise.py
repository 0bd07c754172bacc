"""Each family learns one picture, which the stock pipeline must then draw from noise.

A falling loss would not catch a wrong sign, direction of time or latent scale. This does.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from checks import base_pipeline
from conftest import edit_json
from helpers import go, quick, stock
from internals import COLOURS, SUBJECT, batches, make_plan, prepared_tensors, save_clip, to_tensor
from PIL import Image
from safetensors.torch import load_file, save_file
from wan_variants import wan

from diffusion_kit import practice_path

pytestmark = pytest.mark.slow
LORA = {"method": "lora", "targets": ["all-linear"], "rank": 32, "lr": 3e-3}
WHOLE = {"method": "dreambooth", "train_text_encoder": False, "lr": 2e-3}
FLOW = LORA | {"steps": 700, "timestep_sampling": "uniform"}
STEADY = {"steps": 2200, "warmup_steps": 300, "batch_size": 8}  # or some seeds end in a poor optimum
WAYS = {
    "practice-sd": WHOLE | {"steps": 400},
    "practice-sd3": FLOW | {"steps": 500},
    "untrained-sdxl": WHOLE | {"steps": 1200, "lr": 5e-3, "batch_size": 8},
    "untrained-cogvideox": LORA | {"steps": 1500, "lr": 6e-3, "frames": 9, "resolution": (32, 32)},
    "untrained-flux2": FLOW | {"lr": 6e-3},
    "untrained-zimage": FLOW | {"lr": 6e-3},
    "untrained-flux": FLOW | {"lr": 6e-3, "max_sequence_length": 8},
    "untrained-krea2": FLOW | {"lr": 6e-3},
    "untrained-wan": FLOW | STEADY | {"lr": 6e-3, "frames": 9, "resolution": (32, 32), "max_sequence_length": 8},
}
# One step cannot draw with a model that predicts the noise, and for the tiny Wan it swings from seed to seed.
FEW_STEPS = {"untrained-sdxl": 4, "untrained-wan": 2}
PROMPT = "a photo"


def with_a_narrow_posterior(model):
    "As a trained VAE has. A random one adds more noise to a latent than the clip puts in."
    folder = shutil.copytree(practice_path(model), "narrow", dirs_exist_ok=True)
    weights = load_file(file := Path(folder, "vae/diffusion_pytorch_model.safetensors"))
    weights["encoder.conv_out.conv.bias"][4:] = -12
    save_file({key: value.clone() for key, value in weights.items()}, file)
    return folder


def config_for(model, **changes):
    picture, way = SUBJECT.draw(COLOURS["blue"]), WAYS[model]
    Path("one").mkdir(exist_ok=True)
    if "frames" in way:
        model = with_a_narrow_posterior(model) if "cogvideox" in model else model
        save_clip([picture.rotate(5 * turn) for turn in range(9)], 16, Path("one/a.mp4"))
    else:
        picture.save("one/a.png")
    usual = {"data": "one", "prompt": PROMPT, "batch_size": 4, "lr_schedule": "cosine", "buckets": False}
    return quick(model=model, **usual | way | changes)


@torch.no_grad()
def errors(config, pipes, steps):
    "Of what each pipeline draws, against the picture after a round trip through the stock VAE."
    plan = make_plan(config)
    family, (item, shape) = plan.method.family, plan.dataset.pool.entries[0]
    vae = pipes[0].vae
    pixels, _ = prepared_tensors(item, shape, flip=False)
    is_clip_of_one = "krea2" in config.model
    wanted = vae.decode(vae.encode(pixels[None, :, None] if is_clip_of_one else pixels[None]).latent_dist.mode()).sample
    wanted = (wanted[:, :, 0] if is_clip_of_one else wanted).clamp(-1, 1) / 2 + 0.5
    options = {"prompt": PROMPT, "width": 32, "height": 32, "num_inference_steps": steps, "output_type": "pt"}
    options |= family.pipeline_arguments() | {
        "guidance_scale": int(not family.is_guided(1) and "zimage" not in config.model)
    }
    for pipe in pipes:
        drawn = torch.cat([pipe(generator=torch.manual_seed(seed), **options)[0] for seed in range(3)])
        yield ((drawn.transpose(1, 2) if drawn.ndim == 5 else drawn) - wanted).square().mean().sqrt().item()


def share_of_error_left(config):
    "The worse of few sampling steps and many. Given many, a model of one picture recovers from a wrong timestep."
    pipes = base_pipeline(config.model), stock(go(config))
    few = FEW_STEPS.get(config.model, 1)
    share = max(after / before for before, after in (errors(config, pipes, steps) for steps in (few, 50)))
    print(f"{config.model}: {share:.2f} of the untrained model's error")
    return share


@pytest.mark.parametrize("model", WAYS)
def test_the_stock_pipeline_draws_what_was_learned(model):
    assert share_of_error_left(config_for(model)) < 0.3


FAULTS = {
    "sign": lambda noised: noised._replace(target=-noised.target),
    "time": lambda noised: noised._replace(timesteps=(999 - noised.timesteps).clamp(min=0)),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("model", WAYS)
@pytest.mark.long
def test_a_wrong_convention_fails_that(model, fault, monkeypatch):
    def faulty(*arguments, make=batches.make_batch):
        batch = make(*arguments)
        return batch._replace(noised=FAULTS[fault](batch.noised))

    monkeypatch.setattr(batches, "make_batch", faulty)
    assert share_of_error_left(config_for(model)) > 0.3


def two_colours(seed, swapped=False):
    "Red and blue squares, at random places on white."
    colours = np.array([COLOURS["blue"], COLOURS["red"]][:: -1 if swapped else 1] + [COLOURS["white"]], np.uint8)
    cells = np.random.default_rng(seed).integers(0, 3, (2, 2))
    return Image.fromarray(colours[cells]).resize((64, 64), Image.Resampling.NEAREST)


def test_an_edit_is_learned_and_carries_over_to_other_pictures():
    seeds = list({two_colours(seed).tobytes(): seed for seed in range(200)}.values())
    held, trained = seeds[:8], seeds[8:56]
    for folder in ("before", "after"):
        Path(folder).mkdir()
        for seed in trained:
            two_colours(seed, swapped=folder == "after").save(f"{folder}/{seed}.png")
    pairs = {"data": "after", "reference_data": "before", "prompt": "swap the colours", "resolution": 64}
    run = go(quick(model="untrained-flux2", steps=600, batch_size=4, lr_schedule="cosine", **LORA | pairs))
    pipe, right = stock(run), []
    options = {"prompt": pairs["prompt"], "num_inference_steps": 10, "guidance_scale": 1, "max_sequence_length": 32}
    palette = torch.stack([to_tensor(Image.new("RGB", (1, 1), COLOURS[name])) for name in ("blue", "red", "white")])

    def named(picture):
        return (to_tensor(picture.reduce(32)) - palette).square().sum(1).argmin(0)

    for seed in held:
        drawn = pipe(image=two_colours(seed), generator=torch.manual_seed(seed), **options).images[0]
        [ours] = run.sample(pairs["prompt"], reference=two_colours(seed), steps=10, guidance=1)
        right += [named(picture) == named(two_colours(seed, swapped=True)) for picture in (drawn, ours)]
    print(share := torch.stack(right).float().mean().item())
    assert share >= 0.9


@pytest.mark.parametrize("variant", ["5B from a picture", "low from a picture"])
def test_image_to_video_carries_on_from_a_held_out_first_frame(variant):
    "Each clip keeps its own colour, which only its first frame can tell."
    colours = [tuple(map(int, colour)) for colour in np.random.default_rng(0).integers(0, 256, (28, 3))]
    held, pictures = 4, [Image.new("RGB", (32, 32), colour) for colour in colours]
    Path("clips").mkdir()
    for number, picture in enumerate(pictures[held:]):
        save_clip([picture] * 5, 16, Path(f"clips/{number}.mp4"))
    settings = wan(variant) | FLOW | {"data": "clips", "resolution": (32, 32), "frames": 5, "max_sequence_length": 8}
    edit_json(Path("wan/model_index.json"), boundary_ratio=2 if "expert" in settings else None)  # one does it all
    pipe = stock(go(quick(**settings | {"lr": 6e-3}, prompt=PROMPT, batch_size=4, lr_schedule="cosine")))
    options = {"prompt": PROMPT, "width": 32, "height": 32, "num_frames": 5, "max_sequence_length": 8}
    options |= {"num_inference_steps": 10, "guidance_scale": 1, "output_type": "pt"}
    with torch.no_grad():
        clips = torch.stack([to_tensor(picture) for picture in pictures[:held]]).unsqueeze(2).expand(-1, -1, 5, -1, -1)
        wanted = pipe.vae.decode(pipe.vae.encode(clips).latent_dist.mode()).sample[:, :, -1] / 2 + 0.5
    drawn = [pipe(picture, generator=torch.manual_seed(0), **options).frames[0, -1] for picture in pictures[:held]]
    distances = torch.cdist(torch.stack(drawn).flatten(1), wanted.flatten(1))
    print(share := distances.diag().mean() / (distances.sum() - distances.trace()) * held * (held - 1))
    assert distances.argmin(1).tolist() == list(range(held)) and share < 0.3

"""Real pretrained weights, which are downloaded: a DDPM, and Stable Diffusion's VAE."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from checks import check_split
from conftest import edit_json
from diffusers import AutoencoderKL
from helpers import Loaded, assert_identical, dataset, go, quick, stock, stop_at
from internals import to_tensor

from diffusion_kit import Config, practice_path, score
from diffusion_kit.data.images import load_image

pytestmark = pytest.mark.slow
DDPM = "google/ddpm-cifar10-32"


def download(online, model, *files):
    "Into the usual cache, where this process finds it although it is offline. Returns the folder."
    script = "import sys, huggingface_hub as h; print(*(h.hf_hub_download(sys.argv[1], f) for f in sys.argv[2:]))"
    paths = subprocess.check_output([sys.executable, "-c", script, model, *files], env=online, text=True)
    return Path(paths.split()[0]).parent


@pytest.fixture
def ddpm(online):
    files = "model_index.json", "scheduler_config.json", "config.json", "diffusion_pytorch_model.safetensors"
    download(online, DDPM, *files)
    return Config(model=DDPM, data="practice-subject", device="cpu", preview_every=0, out="run")


def test_the_ddpm_learns_a_subject_and_stock_diffusers_draws_it(ddpm, online):
    scorer = str(download(online, "facebook/dinov2-small", "config.json", "model.safetensors"))
    run = go(ddpm.replace(steps=90))
    options = {"num_inference_steps": 8, "use_clipped_model_output": True}
    after = np.mean(score(stock(run)(4, generator=torch.manual_seed(0), **options).images, ddpm.data, model=scorer))
    before = np.mean(score(run.sample("", count=4, steps=8, strength=0), ddpm.data, model=scorer))
    print(f"likeness {before:.2f} before, {after:.2f} after")
    assert after >= before + 0.15


@pytest.mark.parametrize("method", ["lora", pytest.param("dreambooth", marks=pytest.mark.long)])
def test_another_split_and_a_resume_give_the_ddpm_the_same_weights(ddpm, method):
    config = ddpm.replace(method=method, steps=3, batch_size=2)
    straight = check_split(config, micro_batch=1)
    stopped = config.replace(out="stopped")
    go(stopped, stop_at(1))
    assert_identical(straight, go(stopped))


def test_sds_codec_and_cache_on_its_real_vae(online):
    vae = download(online, "stabilityai/sd-vae-ft-mse", "config.json", "diffusion_pytorch_model.safetensors")
    model = Path(shutil.copytree(practice_path("practice-sd"), "model", ignore=shutil.ignore_patterns("vae")))
    shutil.copytree(vae, model / "vae")
    edit_json(model / "unet/config.json", sample_size=16)
    config = quick(model=model, data=dataset(2, sizes=[(128, 128)]), precision="fp16", steps=1)
    loaded = Loaded(config, attach=False)
    entry, picture = loaded.latents((128, 128)), load_image(loaded.items[0].picture)

    with torch.no_grad():
        posterior = AutoencoderKL.from_pretrained(vae).encode(to_tensor(picture)[None]).latent_dist
        decoded = loaded.family.codec.decode(loaded.components.load_codec(), entry["mean"], tiled=False)
    torch.testing.assert_close(entry["mean"], posterior.mean * 0.18215, atol=1e-4, rtol=0)
    error = (np.asarray(decoded, float) - picture) / 255
    print(f"{-10 * np.log10(np.square(error).mean()):.1f} dB; latents' deviation {entry['mean'].std():.2f}")
    assert np.square(error).mean() < 1e-3 and 0.5 < entry["mean"].std() < 1.5

    again = Loaded(config, attach=False)
    assert torch.equal(again.latents((128, 128))["mean"], entry["mean"]) and not again.components.encoders
    assert go(config).state == "finished"

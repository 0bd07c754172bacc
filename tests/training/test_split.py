"""The same weights however an update is split."""

import random

import pytest
import torch
import torch.nn.functional as F
from checks import base_pipeline, check_max_norm, check_split
from helpers import METHODS, dataset, distance, full, go, quick, remember_start, saved
from internals import Examples, generator, make_plan
from peft import LoraConfig
from PIL import Image

from diffusion_kit import Config


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("method", METHODS)
def test_any_split_gives_the_same_weights(method, seed):
    draw = random.Random(f"{method}{seed}")
    batch_size, buckets = draw.randint(2, 7), seed % 2 == 1
    settings = {"batch_size": batch_size, "seed": seed, "steps": 5, "buckets": buckets, "trigger": "sks heart"}
    settings["data"] = dataset(draw.randint(1 + 2 * buckets, 9), sizes=[(32, 32), (64, 32), (24, 48)])
    if method != "textual_inversion" and seed < 3:
        settings |= {"class_prompt": "a heart", "class_images": draw.randint(1, 3), "prior_weight": 0.7}
    if seed >= 2:
        settings |= {"caption_dropout": 0.3, "shuffle_tags": True, "noise_offset": 0.05}
    if method != "textual_inversion" and seed == 4:
        settings |= {"train_text_encoder": False, "model": "practice-sd" if method == "lora" else "practice-sd3"}
    run = check_split(full(method, **settings), micro_batch=draw.randint(1, batch_size - 1))
    assert any(line["clipped_grad_norm"] < 0.9 * line["grad_norm"] for line in run.metrics)


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_any_split_gives_the_same_weights_on_cuda(method):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check_split(full(method, device="cuda", precision="fp32", batch_size=5), micro_batch=2)


def test_max_norm_bounds_the_export():
    check_max_norm(full("lora", micro_batch=1))


def plain_loss(pipe, example, sd3):
    "One sample's loss, from stock components. Only the choice of picture, caption and seeds is the package's."
    pixels = pipe.image_processor.preprocess(Image.open(example.sample.item.picture))
    posterior = pipe.vae.encode(pixels.flip(-1) if example.sample.flip else pixels).latent_dist
    draw = generator(*example.address)
    latent = posterior.sample(draw) - (pipe.vae.config.shift_factor or 0)
    clean, noise = latent * pipe.vae.config.scaling_factor, torch.randn(latent.shape, generator=draw)
    if sd3:
        sigma = torch.special.ndtri(torch.tensor([example.quantile])).sigmoid()
        sigma = 3 * sigma / (1 + 2 * sigma)
        text, _, pooled, _ = pipe.encode_prompt(example.sample.caption, None, None, max_sequence_length=1)
        answer = pipe.transformer((1 - sigma) * clean + sigma * noise, text, pooled, 1000 * sigma).sample
        return F.mse_loss(answer, noise - clean)
    t, text = (
        torch.tensor([int(1000 * example.quantile)]),
        pipe.encode_prompt(example.sample.caption, "cpu", 1, False)[0],
    )
    answer = pipe.unet(pipe.scheduler.add_noise(clean, noise, t), t, text).sample
    return F.mse_loss(answer, pipe.scheduler.get_velocity(clean, noise, t))


@pytest.mark.parametrize("method", METHODS)
def test_updates_match_plain_pytorch(method):
    config = quick(method, steps=3, micro_batch=2, flip=True, max_grad_norm=0.05, weight_decay=0.01)
    if method != "textual_inversion":
        config = config.replace(class_prompt="a heart", class_data=dataset(2, caption=None), class_images=2)
        config = config.replace(prior_weight=0.5, train_text_encoder=False)
    start = {}
    run, plan = go(config, remember_start(start)), make_plan(config)

    pipe = base_pipeline(config.model)
    if method == "textual_inversion":
        pipe.load_textual_inversion({"<my-heart>": next(iter(start.values()))})
        params = {next(iter(start)): pipe.text_encoder.get_input_embeddings().weight}
    elif method == "dreambooth":
        params = dict(pipe.unet.named_parameters("unet"))
    else:
        pipe.transformer.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=run.config.targets))
        params = {
            k.replace(".default", ""): p for k, p in pipe.transformer.named_parameters("transformer") if "lora" in k
        }
        for name, p in params.items():
            p.data = start[name].clone()
    optimizer = torch.optim.AdamW(params.values(), lr=run.config.lr, weight_decay=0.01)

    for update, line in enumerate(run.metrics):
        examples = Examples(plan.settings, plan.dataset, plan.dataset.class_items).of_update(update)
        losses = torch.stack([plain_loss(pipe, example, method == "lora") for example in examples]).view(3, -1)
        loss = losses[:, 0].mean() + 0.5 * losses[:, 1:].sum(1).mean()
        optimizer.zero_grad()
        loss.backward()
        if method == "textual_inversion":
            [table] = params.values()
            table.grad[:-1], vocabulary = 0, table.detach()[:-1].clone()
        norm = torch.nn.utils.clip_grad_norm_(params.values(), 0.05)
        optimizer.step()
        if method == "textual_inversion":
            table.data[:-1] = vocabulary
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)
    plain = {name: p[-len(start[name]) :] for name, p in params.items()}
    assert distance(saved(run), plain) < 1e-3 * distance(plain, start)


def test_training_neither_reads_nor_moves_the_global_generators():
    runs = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        random.seed(seed)
        before = torch.get_rng_state(), random.getstate()
        runs.append(go(full("lora", preview_every=2)))
        assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    assert distance(saved(runs[0]), saved(runs[1])) == 0
    assert distance(saved(runs[0]), saved(go(Config(**dict(runs[0].config) | {"seed": 1, "out": "other"})))) > 0

"""Checks that the product must pass, and that test_injected_faults.py shows can fail."""

import logging
import re
import uuid
from contextlib import contextmanager
from logging.handlers import BufferingHandler

import pytest
import torch
from helpers import distance, go, remember_start, saved, stock
from internals import COLOURS, SUBJECT, UNSEEN_BACKGROUNDS, matches
from safetensors.torch import load_file

from diffusion_kit import Callback, practice_path

LEARNED = {"textual_inversion": 0.8, "dreambooth": 0.8, "lora": 0.5}


def share_matched(pipe, run):
    "Of 48 pictures, on backgrounds that training never showed."
    config, backgrounds = run.config, UNSEEN_BACKGROUNDS * 12
    prompts = [f"a photo of {config.token or 'sks heart'} on a {name} background" for name in backgrounds]
    options = {"max_sequence_length": config.max_sequence_length} if config.max_sequence_length else {}
    pictures = pipe(prompts, num_inference_steps=20, guidance_scale=2, generator=torch.manual_seed(0), **options).images
    return sum(matches(p, SUBJECT, COLOURS[name]) for p, name in zip(pictures, backgrounds, strict=True)) / 48


def base_pipeline(model):
    from diffusers import DiffusionPipeline

    folder = practice_path(model) if model.startswith(("practice-", "untrained-")) else model
    absent = {"text_encoder_3": None, "tokenizer_3": None} if model == "practice-sd3" else {}
    pipe = DiffusionPipeline.from_pretrained(folder, **absent)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def check_learned(run):
    assert share_matched(stock(run), run) >= LEARNED[run.config.method], "the subject was not learned"


def check_split(config, micro_batch, tolerance=1e-3):
    start = {}
    whole = go(config.replace(micro_batch=config.batch_size), remember_start(start))
    split = go(config.replace(micro_batch=micro_batch, out=f"{config.out}-split"))
    for group in ("weights", "ema")[: 1 + config.ema]:
        assert distance(saved(split, group), saved(whole, group)) < tolerance * distance(saved(whole, group), start), (
            f"the split changed the {group}"
        )
    assert [line["lr"] for line in split.metrics] == [line["lr"] for line in whole.metrics], (
        "the split changed the schedule"
    )
    for name in ("loss", "grad_norm"):
        a, b = (torch.tensor([line[name] for line in run.metrics]) for run in (whole, split))
        assert torch.allclose(a, b, rtol=10 * tolerance)
    return whole


def reference(config):
    "The run in one process and in one piece, and the weights that it started from."
    start, alone = {}, {"processes": None, "deepspeed": None, "micro_batch": config.batch_size}
    return go(config.replace(out=f"alone-{uuid.uuid4().hex[:8]}", **alone), remember_start(start)), start


def check_same_run(run, alone, start, tolerance=1e-3):
    assert run.state == "finished" and len(run.metrics) == len(alone.metrics), run
    for group in ("weights", "ema")[: 1 + run.config.ema]:
        gap = distance(saved(run, group), saved(alone, group)) / distance(saved(alone, group), start)
        print(f"{run.path.name} {group}: {gap:.1e} of the update")
        assert gap < tolerance, (run, group)
    for ours, theirs in zip(run.metrics, alone.metrics, strict=True):
        for name in theirs.keys() - {"seconds", "loss_scale", "overflows", "max_norm_scaled"}:
            assert ours[name] == pytest.approx(theirs[name], rel=10 * tolerance), (run, name)
    exported = [
        {file.name: load_file(file).keys() for file in r.path.glob("export/*.safetensors")} for r in (run, alone)
    ]
    assert exported[0] == exported[1]


def check_max_norm(config):
    run = go(config.replace(ema=False))
    weights = load_file(run.export())
    norms = [(weights[k.replace("lora_A", "lora_B")] @ weights[k]).norm().item() for k in weights if "lora_A" in k]
    assert max(norms) <= config.max_norm * 1.001, "the export is over the limit"
    last = run.metrics[-1]
    assert last["max_norm_scaled"] > 0
    assert abs(last["max_norm_largest"] - max(norms)) < 1e-6
    assert abs(last["max_norm_mean"] - sum(norms) / len(norms)) < 1e-6


def outputs(models):
    "What each model answers to a fixed input."
    draw, answers = torch.Generator().manual_seed(0), {}
    latents, text = torch.randn(1, 4, 8, 8, generator=draw), torch.randn(1, 25, 160, generator=draw)
    with torch.no_grad():
        for name, model in models.items():
            if name == "unet" and "cross_attention_dim" not in model.config:
                answers[name] = model(latents[:, :3], 500).sample
            elif name == "unet":
                added = {"text_embeds": text[:, 0, :24], "time_ids": torch.ones(1, 6)}
                answers[name] = model(
                    latents, 500, text[..., : model.config.cross_attention_dim], added_cond_kwargs=added
                ).sample
            elif name == "transformer" and "sample_frames" in model.config:
                answers[name] = model(torch.stack([latents, -latents], 1), text[..., :16], torch.tensor([500])).sample
            elif name == "transformer" and "cap_feat_dim" in model.config:
                answers[name] = model([latents.transpose(0, 1)], torch.tensor([0.5]), [text[0, :, :16]]).sample[0]
            elif name == "transformer" and "ffn_dim" in model.config:
                clip = latents.repeat(1, model.config.in_channels // 4, 1, 1).unsqueeze(2)
                context = torch.ones(1, 512, 16) if model.config.image_dim else text[..., :16]
                features = text[..., : model.config.image_dim] if model.config.image_dim else None
                answers[name] = model(clip, torch.tensor([500]), context, features).sample
            elif name == "transformer" and "num_text_layers" in model.config:
                states, ids = text[..., :48].unflatten(2, (3, 16)), torch.arange(123).view(41, 3)
                answers[name] = model(latents.view(1, 16, 16), states, torch.tensor([0.5]), ids).sample
            elif name == "transformer" and "axes_dims_rope" in model.config and "pooled_projection_dim" in model.config:
                ids = {
                    "img_ids": torch.arange(48).view(16, 3),
                    "txt_ids": torch.zeros(25, 3),
                    "guidance": torch.ones(1),
                }
                inputs = latents.view(1, 16, 16), text[..., :16], text[:, 0, :16], torch.tensor([0.5])
                answers[name] = model(*inputs, **ids).sample
            elif name == "transformer" and "num_single_layers" in model.config:
                ids = {"img_ids": torch.arange(64).view(16, 4), "txt_ids": torch.arange(100).view(25, 4)}
                answers[name] = model(latents.view(1, 16, 16), text[..., :48], torch.tensor([0.5]), **ids).sample
            elif name == "transformer":
                answers[name] = model(latents, text, text[:, 0, :128], torch.tensor([500.0])).sample
            else:  # the last two rows are a new token's, if there is one
                table = model.get_input_embeddings()
                rows = table.first + len(table.rows) if hasattr(table, "rows") else table.num_embeddings
                answers[name] = model(torch.cat([torch.arange(22) * 7 + 400, rows - 1 - torch.arange(2)])[None])[0]
    return answers


def check_export_is_the_trained_model(config, load=stock):
    live = {}

    class Record(Callback):
        def on_start(self, trainer):
            live["before"] = outputs(trainer.models)

        def on_end(self, trainer):
            live["after"] = outputs(trainer.models)

    run = go(config, Record())
    with no_complaints():
        pipe = load(run)
    loaded = outputs({name: getattr(pipe, name) for name in live["after"]})
    for name, answer in loaded.items():
        moved = (live["after"][name] - live["before"][name]).norm()
        assert (answer - live["after"][name]).norm() <= 1e-3 * moved, name
    assert any(not torch.equal(live["after"][name], live["before"][name]) for name in loaded)
    return run


@contextmanager
def no_complaints():
    "diffusers and transformers only log a key that they could not use."
    handler, logs = BufferingHandler(1000), [logging.getLogger(name) for name in ("diffusers", "transformers", "peft")]
    for log in logs:
        log.addHandler(handler)
    try:
        yield
    finally:
        for log in logs:
            log.removeHandler(handler)
    assert not [
        said
        for said in map(logging.LogRecord.getMessage, handler.buffer)
        if re.search("unexpected keys|not used", said, re.I)
    ]

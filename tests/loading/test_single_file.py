"""Whole models in one file, under their original names. diffusers' own loader confirms that the files are right."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from checks import base_pipeline, check_export_is_the_trained_model
from helpers import distance, go, quick, saved, stock, stop_at
from internals import make_plan, open_source, original_name
from safetensors.torch import load_file, save_file

from diffusion_kit import UserError, practice_path

UNET = [(r"(_block\S*\.\d+)\.norm1$", r"\1.in_layers.0"), (r"(_block\S*\.\d+)\.norm2$", r"\1.out_layers.0")]
VAE = [
    ("down_blocks", "down"),
    (r"up_blocks\.(\d)", lambda match: f"up.{2 - int(match[1])}"),
    (r"mid_block\.resnets\.(\d)", lambda match: f"mid.block_{int(match[1]) + 1}"),
    ("resnets", "block"),
    (r"samplers\.0", "sample"),
    ("conv_shortcut", "nin_shortcut"),
    ("conv_norm_out", "norm_out"),
]
OPEN_CLIP = [
    (r"text_model\.", ""),
    ("embeddings.position_embedding.weight", "positional_embedding"),
    (r"embeddings\.", ""),
    ("final_layer_norm", "ln_final"),
    ("encoder.layers", "transformer.resblocks"),
    ("layer_norm", "ln_"),
    ("fc1", "c_fc"),
    ("fc2", "c_proj"),
    ("self_attn", "attn"),
    (r"q_proj\.", "in_proj_"),
    ("text_projection.weight", "text_projection"),
]
MMDIT = [
    ("pos_embed.pos_embed", "pos_embed"),
    ("pos_embed.proj", "x_embedder.proj"),
    (
        r"time_text_embed\.t(imestep|ext)_embedder\.linear_(\d)",
        lambda m: f"{'y' if m[1] == 'ext' else 't'}_embedder.mlp.{2 * int(m[2]) - 2}",
    ),
    ("transformer_blocks", "joint_blocks"),
    ("attn.to_q", "x_block.attn.qkv"),
    ("attn.add_q_proj", "context_block.attn.qkv"),
    ("attn.to_out.0", "x_block.attn.proj"),
    ("attn.to_add_out", "context_block.attn.proj"),
    (r"attn\.norm_(added_)?([qk])", lambda m: f"{'context' if m[1] else 'x'}_block.attn.ln_{m[2]}"),
    (r"norm1(_context)?\.linear", lambda m: f"{'context' if m[1] else 'x'}_block.adaLN_modulation.1"),
    (r"ff(_context)?\.net\.(0\.proj|2)", lambda m: f"{'context' if m[1] else 'x'}_block.mlp.fc{1 + (m[2] == '2')}"),
    ("^proj_out", "final_layer.linear"),
    ("^norm_out.linear", "final_layer.adaLN_modulation.1"),
]


def renamed(tensors, prefix, rules=()):
    def rename(name):
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return prefix + name

    return {rename(name): value.contiguous() for name, value in tensors.items()}


def fused(tensors, *triples):
    for q, k, v in triples:
        for name in [name for name in tensors if f".{q}." in name]:
            tensors[name] = torch.cat([tensors[name], *(tensors.pop(name.replace(q, other)) for other in (k, v))])
    return tensors


def unet_tensors(unet):
    found = {}
    for key, value in unet.state_dict().items():
        layer, leaf = key.rsplit(".", 1)
        name = "out.0" if layer == "conv_norm_out" else original_name(layer, unet.config)
        for pattern, replacement in UNET if "resnets" in layer else ():
            name = re.sub(pattern, replacement, name)
        found[f"model.diffusion_model.{name}.{leaf}"] = value
    return found


def single_file(model, **more):
    pipe = base_pipeline(model)
    tensors, clip = renamed(pipe.vae.state_dict(), "first_stage_model.", VAE), pipe.text_encoder.state_dict()
    if "sd3" in model:  # as SD3.5's: no text encoders
        weights = fused(
            pipe.transformer.state_dict(), ("to_q", "to_k", "to_v"), ("add_q_proj", "add_k_proj", "add_v_proj")
        )
        for name in [n for n in weights if n.startswith(("norm_out.", "transformer_blocks.2.norm1_context."))]:
            weights[name] = torch.cat(weights[name].chunk(2)[::-1])
        tensors |= renamed(weights, "model.diffusion_model.", MMDIT)
    elif "xl" in model:
        second = fused(pipe.text_encoder_2.state_dict(), ("q_proj", "k_proj", "v_proj"))
        second["text_projection.weight"] = second["text_projection.weight"].T
        tensors |= unet_tensors(pipe.unet) | renamed(clip, "conditioner.embedders.0.transformer.text_model.")
        tensors |= renamed(second, "conditioner.embedders.1.model.", OPEN_CLIP)
    else:
        tensors |= unet_tensors(pipe.unet) | renamed(clip, "cond_stage_model.transformer.text_model.")
    save_file(tensors | more, "model.safetensors")
    return "model.safetensors"


def hollow(model):
    "The model's config files, and only those weights that its single file lacks."
    folder = Path(shutil.copytree(practice_path(model), "base"))
    for path in folder.rglob("*.safetensors"):
        if not ("sd3" in model and "text" in path.parent.name):
            path.unlink()
    return folder


def job(model, **changes):
    settings = {"lr": 3e-3, "rank": 4, "train_text_encoder": True, "buckets": False, "max_sequence_length": 1}
    return quick(model=model, data="practice-subject", **settings | changes)


@pytest.mark.parametrize("model", ["practice-sd", "untrained-sdxl", "practice-sd3"])
def test_a_single_file_trains_as_its_folder_does(model):
    run = check_export_is_the_trained_model(job(single_file(model), base_model=hollow(model)))
    assert distance(saved(run), saved(go(job(model)))) == 0
    assert run.sample("a heart", steps=1)


def test_dreambooth_from_a_file_marked_as_v_prediction():
    file = single_file("untrained-sdxl", v_pred=torch.zeros(0))
    for method in ("lora", "dreambooth"):
        run = go(job(file, base_model="untrained-sdxl", steps=1).replace(method=method))
        assert stock(run).scheduler.config.prediction_type == "v_prediction"
    assert run.metrics[0]["loss"] != go(job("untrained-sdxl", steps=1)).metrics[0]["loss"]


def test_zero_terminal_snr_is_taken_from_the_file(epsilon_sd):
    config = job(
        single_file("practice-sd", v_pred=torch.zeros(0), ztsnr=torch.zeros(0)), base_model=epsilon_sd, steps=1
    )
    for levels in (make_plan(config).method.family.objective(), stock(go(config)).scheduler):
        assert levels.alphas_cumprod[-1] == 0


def test_sdxls_projection_under_its_other_name():
    tensors, key = load_file(single_file("untrained-sdxl")), "conditioner.embedders.1.model.text_projection"
    projection = tensors.pop(key).T.contiguous()
    save_file(tensors, "without.safetensors")
    save_file(tensors | {f"{key}.weight": projection}, "with.safetensors")
    source = open_source("with.safetensors", base="untrained-sdxl")
    assert torch.equal(source.load_model("text_encoder_2", torch.float32).text_projection.weight, projection)
    with pytest.raises(UserError, match="text_projection"):
        go(job("without.safetensors", base_model="untrained-sdxl"))


@pytest.mark.parametrize(
    ("key", "message"), [("model.diffusion_model.scaled_fp8", "fp8"), ("cond_stage_model.model.x", "512 or the 768")]
)
def test_a_file_that_would_be_misread_is_refused(key, message):
    with pytest.raises(UserError, match=message):
        go(job(single_file("practice-sd", **{key: torch.zeros(1)})))


def test_a_run_knows_its_file_by_content():
    config = job(single_file("practice-sd"), base_model="practice-sd")
    go(config, stop_at(2))
    shutil.copy("model.safetensors", "moved.safetensors")
    save_file({name: value * 1.01 for name, value in load_file("moved.safetensors").items()}, "model.safetensors")
    with pytest.raises(UserError, match="its files have changed"):
        go(config)
    assert go(config.replace(model="moved.safetensors")).state == "finished"


def test_the_base_is_recognised_and_a_wrong_one_is_named():
    file = single_file("practice-sd")
    with pytest.raises(UserError, match="`base_model`.*stable-diffusion-v1-5"):  # the tests are offline
        go(job(file))
    with pytest.raises(UserError, match="does not match .* Set `base_model`"):
        go(job(file, base_model="untrained-sdxl"))


class Trap:
    def __reduce__(self):
        return Path("sprung").touch, ()


def test_no_pickle_is_executed():
    folder = Path(shutil.copytree(practice_path("practice-sd"), "pickled"))
    for part, name in (("unet", "diffusion_pytorch_model.bin"), ("text_encoder", "pytorch_model.bin")):
        next((folder / part).glob("*.safetensors")).unlink()
        torch.save({"weight": Trap()}, folder / part / name)
    for name in ("a.ckpt", "a.safetensors"):
        torch.save(Trap(), name)
    for config in [
        job("a.ckpt"),
        job("a.safetensors"),
        job(folder),
        job(folder, train_text_encoder=False),
        quick(init_lora="a.ckpt"),
        quick("textual_inversion", init_embedding="a.ckpt"),
    ]:
        with pytest.raises(UserError):
            go(config)
    assert not Path("sprung").exists()
    torch.load("a.ckpt", weights_only=False)
    assert Path("sprung").exists()

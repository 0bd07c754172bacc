"""The real architectures with random weights, written a shard at a time. Run: python benchmarks/full_size.py FOLDER"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from safetensors.torch import save_file

from diffusion_kit import practice_path

SD3_BLOCKS = 6  # of 24, in the model that is timed
CLIP_L = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "projection_dim": 768}
CLIP_G = {"hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 20, "projection_dim": 1280}


def vae(**more: Any) -> Any:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return diffusers.AutoencoderKL(**blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2, **more)


def sd15() -> dict[str, Any]:
    return {
        "unet": diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768),
        "vae": vae(sample_size=512),
        "text_encoder": transformers.CLIPTextModel(transformers.CLIPTextConfig(**CLIP_L, eos_token_id=2)),
    }


def sd3(whole: bool) -> dict[str, Any]:
    "SD3.5-medium; or SD3-medium cut down to a few blocks, and one of T5."
    shape = {"num_attention_heads": 24, "caption_projection_dim": 1536}
    shape |= (
        {"num_layers": 24, "pos_embed_max_size": 384}
        if whole
        else {"num_layers": SD3_BLOCKS, "pos_embed_max_size": 192}
    )
    newer = {"dual_attention_layers": tuple(range(13)), "qk_norm": "rms_norm"} if whole else {}
    t5 = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
    clips = [
        transformers.CLIPTextConfig(**size, eos_token_id=2) for size in (CLIP_L, CLIP_G | {"num_hidden_layers": 32})
    ]
    return {
        "transformer": diffusers.SD3Transformer2DModel(**shape, **newer),
        "vae": vae(
            latent_channels=16,
            shift_factor=0.0609,
            scaling_factor=1.5305,
            use_quant_conv=False,
            use_post_quant_conv=False,
        ),
        "text_encoder": transformers.CLIPTextModelWithProjection(clips[0]),
        "text_encoder_2": transformers.CLIPTextModelWithProjection(clips[1]),
        "text_encoder_3": transformers.T5EncoderModel(transformers.T5Config(**t5, num_layers=24 if whole else 1)),
    }


def sdxl() -> dict[str, Any]:
    unet = diffusers.UNet2DConditionModel(
        sample_size=128,
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        use_linear_projection=True,
        cross_attention_dim=2048,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    return sd15() | {"unet": unet, "text_encoder_2": sd3(whole=False)["text_encoder_2"]}


def cogvideox() -> dict[str, Any]:
    "2B."
    parts = {"transformer": diffusers.CogVideoXTransformer3DModel(), "vae": diffusers.AutoencoderKLCogVideoX()}
    return parts | {"text_encoder": sd3(whole=True)["text_encoder_3"]}


def qwen(kind: Any) -> Any:
    "4B."
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
    return kind(transformers.Qwen3Config(**heads, **sizes, tie_word_embeddings=True))


def klein() -> dict[str, Any]:
    "4B."
    shape = {"num_layers": 5, "num_single_layers": 20, "num_attention_heads": 24, "joint_attention_dim": 7680}
    return {
        "transformer": diffusers.Flux2Transformer2DModel(**shape, guidance_embeds=False),
        "vae": diffusers.AutoencoderKLFlux2(),
        "text_encoder": qwen(transformers.Qwen3ForCausalLM),
    }


def zimage() -> dict[str, Any]:
    parts = {"transformer": diffusers.ZImageTransformer2DModel(), "text_encoder": qwen(transformers.Qwen3Model)}
    return parts | {"vae": sd3(whole=False)["vae"]}


def flux() -> dict[str, Any]:
    "dev."
    others = sd3(whole=True)
    parts = {"transformer": diffusers.FluxTransformer2DModel(guidance_embeds=True), "vae": others["vae"]}
    return parts | {"text_encoder": sd15()["text_encoder"], "text_encoder_2": others["text_encoder_3"]}


def krea2() -> dict[str, Any]:
    language = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    language |= {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
    vision = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2560}
    encoder = transformers.Qwen3VLModel(transformers.Qwen3VLConfig(text_config=language, vision_config=vision))
    parts = {"transformer": diffusers.Krea2Transformer2DModel(), "vae": diffusers.AutoencoderKLQwenImage()}
    return parts | {"text_encoder": encoder}


def wan() -> dict[str, Any]:
    "1.3B."
    umt5 = transformers.UMT5Config(vocab_size=256384, d_model=4096, d_ff=10240, num_heads=64, num_layers=24)
    return {
        "transformer": diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30),
        "vae": diffusers.AutoencoderKLWan(),
        "text_encoder": transformers.UMT5EncoderModel(umt5),
    }


def ddpm() -> dict[str, Any]:
    "The 256-pixel kind, such as google/ddpm-celebahq-256."
    unet = diffusers.UNet2DModel(
        sample_size=256,
        block_out_channels=(128, 128, 256, 256, 512, 512),
        down_block_types=(*["DownBlock2D"] * 4, "AttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "AttnUpBlock2D", *["UpBlock2D"] * 4),
        attention_head_dim=None,
    )
    return {"unet": unet}


PNDM = diffusers.PNDMScheduler(1000, 0.00085, 0.012, "scaled_linear", skip_prk_steps=True, steps_offset=1)
FLOW = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
MODELS = {
    "sd15": ("StableDiffusionPipeline", sd15, PNDM),
    "sdxl": ("StableDiffusionXLPipeline", sdxl, PNDM),
    "sd3-cut": ("StableDiffusion3Pipeline", lambda: sd3(whole=False), FLOW),
    "sd35": ("StableDiffusion3Pipeline", lambda: sd3(whole=True), FLOW),
    "klein": ("Flux2KleinPipeline", klein, diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)),
    "zimage": ("ZImagePipeline", zimage, FLOW),
    "flux": ("FluxPipeline", flux, diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)),
    "krea2": (
        "Krea2Pipeline",
        krea2,
        diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, max_image_seq_len=6400),
    ),
    "wan": (
        "WanPipeline",
        wan,
        diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
    ),
    "ddpm": ("DDPMPipeline", ddpm, diffusers.DDPMScheduler()),
    "cogvideox": ("CogVideoXPipeline", cogvideox, diffusers.CogVideoXDDIMScheduler(prediction_type="v_prediction")),
}


def write_weights(model: Any, folder: Path) -> None:
    "In fp16. Stretches of one pool of noise are as good for timing as fresh noise, and far quicker."
    ours, pool = hasattr(model, "save_config"), torch.randn(2**22, generator=torch.manual_seed(0))
    stem, shards, size = "diffusion_pytorch_model" if ours else "model", [dict[str, torch.Size]()], 0
    for name, tensor in model.state_dict().items():
        if type(model).__name__ == "CLIPTextModel":  # as the published files have it
            name = f"text_model.{name.removeprefix('text_model.')}"
        if (size := size + tensor.numel()) > 2**30:
            shards, size = [*shards, {}], tensor.numel()
        shards[-1][name] = tensor.shape

    def values(name: str, shape: torch.Size) -> torch.Tensor:
        if len(shape) <= 1:
            return torch.full(shape, float(name.endswith(("weight", "running_var"))), dtype=torch.float16)
        noise = (pool.roll(int(torch.randint(2**22, ()))) * 0.5 / shape[1:].numel() ** 0.5).half()
        return noise.repeat(shape.numel() // len(pool) + 1)[: shape.numel()].view(shape).clone()

    places = {}
    for number, shard in enumerate(shards, 1):
        file = stem + f"-{number:05d}-of-{len(shards):05d}" * (len(shards) > 1) + ".safetensors"
        save_file({name: values(name, shape) for name, shape in shard.items()}, folder / file, {"format": "pt"})
        places |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def write_tokenizer(folder: Path, model_type: str) -> str:
    if toy_model := {"qwen3": "untrained-flux2", "qwen3_vl": "untrained-krea2"}.get(model_type):
        shutil.copytree(practice_path(toy_model) / "tokenizer", folder)
        return "Qwen2TokenizerFast"
    if model_type.endswith("t5"):
        pieces = ["<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz"]
        transformers.T5Tokenizer(vocab=[(piece, 0.0) for piece in pieces], extra_ids=0).save_pretrained(folder)
        return "T5TokenizerFast"
    toy = json.loads((practice_path("practice-sd") / "tokenizer/tokenizer.json").read_text())["model"]
    marks = ["<|startoftext|>", "<|endoftext|>"]
    words = [word for word in toy["vocab"] if word not in marks]
    words += [f"spare{i}" for i in range(49406 - len(words))] + marks  # the peers train the whole table
    folder.mkdir(exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({word: i for i, word in enumerate(words)}))
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in toy["merges"]), "utf-8")
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 77, "tokenizer_class": "CLIPTokenizer"}')
    return "CLIPTokenizer"


def build(folder: Path, weights: bool = True) -> None:
    "The folder's name says which of MODELS."
    (pipeline, make, scheduler), is_sd = MODELS[folder.name], folder.name == "sd15"
    with init_empty_weights(include_buffers=True):
        models = make()
    scheduler.save_pretrained(folder / "scheduler")
    index: dict[str, Any] = {"_class_name": pipeline}
    index |= {"_diffusers_version": "0.30.0", "scheduler": ["diffusers", type(scheduler).__name__]}
    index |= dict.fromkeys(["safety_checker", "feature_extractor"] * is_sd, [None, None])
    for name, model in models.items():
        if hasattr(model, "save_config"):
            model.save_config(folder / name)
        else:
            # Without a dtype here, the peers would load it in its file's fp16, which is very slow on a CPU.
            model.config.architectures, model.config.dtype = [type(model).__name__], torch.float32
            model.config.save_pretrained(folder / name)
        if weights:
            write_weights(model, folder / name)
        index[name] = [type(model).__module__.split(".")[0], type(model).__name__]
        if name.startswith("text"):
            tokenizer = name.replace("text_encoder", "tokenizer")
            index[tokenizer] = ["transformers", write_tokenizer(folder / tokenizer, model.config.model_type)]
    (folder / "model_index.json").write_text(json.dumps(index))


if __name__ == "__main__":
    build(Path(sys.argv[1]))

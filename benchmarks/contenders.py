"""The command line of each contender: the same job, with its fastest equivalent options."""

import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent.resolve()
PROMPT = "a photo of sks heart"
JOBS = {  # method, model
    "Textual inversion": ("textual_inversion", "sd15"),
    "SD LoRA": ("lora", "sd15"),
    "DreamBooth": ("dreambooth", "sd15"),
    "SD3 LoRA": ("lora", "sd3-cut"),
    "SDXL LoRA": ("lora", "sdxl"),
    "SD3.5 LoRA": ("lora", "sd35"),
}
ON_A_CPU = list(JOBS)[:4]  # the others need a GPU
UNET = "to_q to_k to_v to_out.0 ff.net.0.proj ff.net.2 proj_in proj_out"  # kohya's, which it cannot narrow
JOINT = "to_q to_k to_v to_out.0 add_q_proj add_k_proj add_v_proj to_add_out"
TARGETS = {"sd15": UNET, "sdxl": UNET, "sd3-cut": JOINT, "sd35": JOINT}


class Contender(NamedTuple):
    name: str
    python: str
    script: Path
    flags: str
    repeated: bool = True  # if not, it is there for its peak memory


def contenders(job: str, given: Namespace) -> Iterator[Contender]:
    (method, kind), prompt = JOBS[job], shlex.quote(PROMPT)
    model, data, tokenizers = (shlex.quote(str(given.work / name)) for name in (kind, "data", "tokenizers"))
    pictures, lora, sd3 = f"{data}/'1_{PROMPT}'", method == "lora", kind.startswith("sd3")
    resolution = given.resolution * (2 if kind in ("sdxl", "sd35") else 1)
    rate = {"textual_inversion": 2e-3, "lora": 1e-4, "dreambooth": 2e-6}[method]

    flags = f"train --method {method} --model {model} --data {pictures} --resolution {resolution} --lr {rate} "
    flags += f"--batch-size {given.batch} --steps {given.updates} --precision {given.precision} --preview-every 0 "
    flags += "--out out --cache-dir cache " + f"--targets {TARGETS[kind]} " * lora + "--max-sequence-length 77 " * sd3
    flags += "--token '<toy>' --trigger 'sks heart' --no-flip" * (method == "textual_inversion")
    ours = Contender("diffusion_kit", sys.executable, Path(sys.executable).with_name("diffusion-kit"), flags)
    yield ours
    if given.gpu:
        yield ours._replace(name="diffusion_kit, plain", flags=f"{flags} --no-replay")
        yield ours._replace(name="diffusion_kit, compiled", flags=f"{flags} --compile")
    if method == "dreambooth":
        flags += " --optimizer adamw8bit --gradient-checkpointing"
        yield ours._replace(name="diffusion_kit, low-memory plan", flags=flags, repeated=False)

    flags = f"{method} {model} {resolution} {given.batch} {given.updates} {given.precision} {TARGETS[kind]}"
    if kind != "sdxl":
        yield Contender("bare loop", sys.executable, HERE / "bare.py", flags)

    shared = f"--pretrained_model_name_or_path {model} --resolution {resolution} --learning_rate {rate} "
    shared += f"--train_batch_size {given.batch} --max_train_steps {given.updates} --output_dir out "
    shared += f"--mixed_precision {given.precision.replace('fp32', 'no')} "
    if given.diffusers and (sd3 or not lora):
        python, examples = given.diffusers_python, given.diffusers / "examples"
        flags = shared + f"--center_crop --instance_data_dir {pictures} --instance_prompt {prompt} "
        if sd3:
            script = examples / "dreambooth/train_dreambooth_lora_sd3.py"
            yield Contender("diffusers, default", python, script, flags + "--rank 16")
            yield Contender("diffusers", python, script, flags + "--rank 16 --cache_latents")
        elif method == "dreambooth":
            script = examples / "dreambooth/train_dreambooth.py"
            yield Contender("diffusers, default", python, script, flags, repeated=False)
            yield Contender("diffusers", python, script, flags + "--pre_compute_text_embeddings --set_grads_to_none")
        else:
            flags = (
                shared
                + f"--center_crop --train_data_dir {pictures} --placeholder_token '<toy>' --initializer_token heart"
            )
            yield Contender("diffusers", python, examples / "textual_inversion/textual_inversion.py", flags)

    if given.kohya and not sd3:  # it cannot load an SD3 with fewer blocks
        script, own = {
            "textual_inversion": (
                "train_textual_inversion.py",
                "--token_string newtoy --init_word heart --use_object_template",
            ),
            "lora": ("train_network.py", "--network_module networks.lora --network_dim 16 --network_train_unet_only"),
            "dreambooth": ("train_db.py", "--stop_text_encoder_training -1"),
        }[method]
        script = f"sdxl_{script}" if kind == "sdxl" else script
        flags = shared + f"--train_data_dir {data} --tokenizer_cache_dir {tokenizers} --cache_latents --sdpa "
        flags += f"--optimizer_type AdamW --optimizer_args fused=True --max_data_loader_n_workers 0 {own}"
        yield Contender("kohya", given.kohya_python, given.kohya / script, flags)

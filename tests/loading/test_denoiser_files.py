"""ComfyUI's files of a denoiser alone train as the folders that they were made from."""

import re
from collections import defaultdict

import pytest
import torch
from checks import check_export_is_the_trained_model
from diffusers.loaders import single_file_utils
from helpers import distance, go, quick, saved
from internals import Shards, family_class, make_plan, open_source
from safetensors.torch import load_file, save_file
from wan_variants import wan

from diffusion_kit import UserError, practice_path

NORMS = {  # the original names of what has no adapter, and so no `lora_names`
    "flux": {
        r"^single_transformer_blocks(\.\d+)\.attn\.norm_q.*": r"single_blocks\1.norm.query_norm.scale",
        r"^single_transformer_blocks(\.\d+)\.attn\.norm_k.*": r"single_blocks\1.norm.key_norm.scale",
        r"^transformer_blocks": "double_blocks",
        r"attn\.norm_q.*": "img_attn.norm.query_norm.scale",
        r"attn\.norm_k.*": "img_attn.norm.key_norm.scale",
        r"attn\.norm_added_q.*": "txt_attn.norm.query_norm.scale",
        r"attn\.norm_added_k.*": "txt_attn.norm.key_norm.scale",
    },
    "zimage": {r"norm_([qk])\.": r"\1_norm."},
    "krea2": {
        r"^transformer_blocks": "blocks",
        r"^text_fusion": "txtfusion",
        r"attn\.norm_([qk])\.weight": r"attn.qknorm.\1norm.scale",
        r"norm1\.weight": "prenorm.scale",
        r"norm2\.weight": "postnorm.scale",
        r"^txt_in\.norm\.weight": "txtmlp.0.scale",
        r"^final_layer\.norm\.weight": "last.norm.scale",
        r"^final_layer\.scale_shift_table": "last.modulation.lin",
        r"scale_shift_table": "mod.lin",
    },
    "wan": {"attn1": "self_attn", "attn2": "cross_attn", "norm2": "norm3", "^scale_shift_table": "head.modulation"}
    | {"scale_shift_table": "modulation"},
}
NORMS["flux2"] = NORMS["flux"]
DATA = {"wan": {"data": "practice-clips", "resolution": (48, 32), "frames": 9}}


def original_tensors(name, folder=None):
    source = open_source(f"untrained-{name}")
    family, model, parts = family_class(source), source.meta_model("transformer"), defaultdict(list)
    weights = load_file(next((folder or practice_path(f"untrained-{name}") / "transformer").glob("*.safetensors")))
    for key in sorted(model.state_dict(), key=lambda key: "proj_mlp" in key):
        layer, _, kind = key.rpartition(".")
        tensor, original = weights[key], key
        if isinstance(model.get_submodule(layer), torch.nn.Linear):
            original = f"{family.lora_names(model.config, 'transformer', layer)[-1]}.{kind}"
        else:
            for pattern, replacement in NORMS[name].items():
                original = re.sub(pattern, replacement, original)
        if layer in family.swapped_layers:
            tensor = tensor.roll(len(tensor) // 2, 0)
        parts[original.removeprefix("diffusion_model.")].append(
            tensor.flatten() if "mod.lin" in original[-7:] else tensor
        )
    return {key: torch.cat(tensors) for key, tensors in parts.items()}


def settings_for(name):
    usual = {"data": "practice-subject", "resolution": 32, "max_sequence_length": 32, "rank": 4, "lr": 3e-3, "steps": 2}
    return usual | {"weight_decay": 0, "buckets": False} | DATA.get(name, {})


def skip_without_converter(name):
    if not hasattr(single_file_utils, family_class(open_source(f"untrained-{name}")).file_converter):
        pytest.skip("this diffusers has no converter for it")


@pytest.mark.parametrize("name", NORMS)
def test_a_file_gives_the_same_weights_as_its_folder(name):
    skip_without_converter(name)
    prefix = "model.diffusion_model." * (name in ("flux2", "wan"))
    save_file({prefix + key: value for key, value in original_tensors(name).items()}, "model.safetensors")
    config = quick(model="model.safetensors", base_model=f"untrained-{name}", **settings_for(name))
    # Stock diffusers reads a FLUX.1 file only at the real width.
    run = go(config) if name == "flux" else check_export_is_the_trained_model(config)
    assert distance(saved(run), saved(go(quick(model=f"untrained-{name}", **settings_for(name))))) == 0


@pytest.mark.parametrize("name", ["flux", "krea2"])
def test_a_file_with_comfyuis_norm_names_or_with_spare_tensors_is_the_same_model(name):
    skip_without_converter(name)
    tensors = original_tensors(name)
    if name == "flux":
        tensors = {key.replace("_norm.scale", "_norm.weight"): value for key, value in tensors.items()}
    else:
        tensors |= {f"last.{side}.weight": torch.ones(4, 4) for side in ("up", "down")}
    save_file(tensors, "model.safetensors")
    read = open_source("model.safetensors", base=f"untrained-{name}").tensors("transformer")
    assert distance(dict(read), dict(open_source(f"untrained-{name}").tensors("transformer"))) == 0


@pytest.mark.parametrize("ending", ["scale_weight", "weight_scale"])
def test_scaled_fp8_is_read_tensor_by_tensor(ending, monkeypatch):
    tensors = original_tensors("flux2") | {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)}
    for key in [key for key in tensors if "blocks" in key and key.endswith(".weight")]:
        layer, scale = key.removesuffix("weight"), tensors[key].float().abs().max() / 448
        tensors |= {key: (tensors[key] / scale).to(torch.float8_e4m3fn), layer + ending: scale}
        tensors |= {f"{layer}input_scale": torch.ones(()), f"{layer}comfy_quant": torch.zeros(3, dtype=torch.uint8)}
    save_file(tensors, "fp8.safetensors")
    read, real = [], Shards.__getitem__
    monkeypatch.setattr(Shards, "__getitem__", lambda self, name: read.append(name) or real(self, name))
    weights = open_source("fp8.safetensors", base="untrained-flux2").weights("transformer")
    key = "transformer_blocks.0.attn.to_k.weight"
    exact = open_source("untrained-flux2").weights("transformer")[key].float()
    assert 0 < (weights[key] - exact).norm() < 0.04 * exact.norm() and len(read) == 3
    config = quick(model="fp8.safetensors", base_model="untrained-flux2", **settings_for("flux2"))
    check_export_is_the_trained_model(config)
    assert go(config.replace(out="held", quantize=8)).state == "finished"


@pytest.mark.filterwarnings("ignore:With `expert`")
def test_an_experts_file_stands_for_that_expert(tmp_path):
    settings = wan("low")
    save_file(original_tensors("wan", tmp_path / "wan/transformer_2"), "low.safetensors")
    run = go(quick(**settings | {"model": "low.safetensors"}, base_model="wan"))
    assert distance(saved(run), saved(go(quick(**settings)))) == 0 and "transformer_2=denoiser" in run.load_code()


@pytest.mark.parametrize(
    ("changes", "base", "said"),
    [
        ({}, None, "`base_model`. Its tensors fit Tongyi-MAI/Z-Image or Tongyi-MAI/Z-Image-Turbo"),
        ({}, "untrained-flux2", "does not match"),
        ({}, "practice-sd", "does not match"),
        ({"vae.a": torch.ones(1), "diffusion_model.a": torch.ones(1)}, "untrained-zimage", "denoiser alone"),
        ({"control_layers.0.weight": torch.ones(2, 2)}, "untrained-zimage", "does not match.*control_layers"),
        ({"cap_embedder.1.weight": None}, "untrained-zimage", "does not match.*cap_embedder.1"),
        ({"cap_embedder.1.weight": torch.ones(64, 16, dtype=torch.int8)}, "untrained-zimage", "quantized in a way"),
        ({"cap_embedder.1.weight_scale": torch.ones(4, 2)}, "untrained-zimage", "quantized in a way"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(changes, base, said):
    tensors = {key: value for key, value in (original_tensors("zimage") | changes).items() if value is not None}
    save_file(tensors, "model.safetensors")
    with pytest.raises(UserError, match=said):
        make_plan(quick(model="model.safetensors", base_model=base, **settings_for("zimage")))

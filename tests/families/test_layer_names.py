"""Layers are found under the names that users and other tools give them."""

import pytest
import torch
from checks import base_pipeline
from diffusers import LTXVideoTransformer3DModel
from diffusers.loaders.single_file_utils import convert_flux2_transformer_checkpoint_to_diffusers
from helpers import Loaded, distance, go, quick
from internals import read_lora
from safetensors.torch import load_file

from diffusion_kit import save_lora
from diffusion_kit.lora import add_lora


def test_a_wildcard_takes_a_whole_block_and_passes_over_its_norms():
    loaded = Loaded(quick(targets=["transformer_blocks.1.*"]))
    block = base_pipeline("practice-sd3").transformer.transformer_blocks[1]
    learning = loaded.components.trainable()
    assert len(learning) == 2 * sum(isinstance(layer, torch.nn.Linear) for layer in block.modules())
    assert all(name.startswith("transformer.transformer_blocks.1.") for name in learning)


def test_save_lora_writes_the_diffusers_file_for_any_model():
    def other():
        return LTXVideoTransformer3DModel(num_attention_heads=2, attention_head_dim=12, num_layers=1)

    trained, fresh = other(), other()
    add_lora(trained, ["to_q"], rank=2, alpha=4)
    ours = trained.transformer_blocks[0].attn1.to_q
    torch.nn.init.normal_(ours.lora_B["default"].weight)
    with pytest.warns(UserWarning, match="lora_comfy.safetensors is not written"):
        fresh.load_lora_adapter(load_file(save_lora("mine", transformer=trained)))
    theirs = fresh.transformer_blocks[0].attn1.to_q
    torch.testing.assert_close(theirs.get_delta_weight(*theirs.lora_A), ours.get_delta_weight("default"))


def test_kleins_outer_layers_go_out_and_come_in_under_their_original_names():
    config = quick(model="untrained-flux2", targets="all-linear", rank=2, steps=1)
    export, family = go(config).export(), Loaded(config, attach=False).family
    comfy = load_file(export.with_name("lora_comfy.safetensors"))
    changes = {
        f"transformer.{layer}.weight": up @ down
        for layer, (down, up) in read_lora(export, family)["transformer"].items()
    }

    # diffusers' converter of whole models is the oracle, for the names and for the order of scale and shift.
    original = {
        key.replace(".lora_up", ""): up @ comfy[key.replace("_up", "_down")]
        for key, up in comfy.items()
        if ".lora_up." in key
    }
    original = {key.removeprefix("diffusion_model."): change for key, change in original.items()}
    converted = convert_flux2_transformer_checkpoint_to_diffusers(original)
    outer = {key: change for key, change in changes.items() if "transformer_blocks" not in key}
    assert len(outer) >= 9 and distance(outer, {f"transformer.{key}": v for key, v in converted.items()}) < 1e-9

    again = read_lora(export.with_name("lora_comfy.safetensors"), family)["transformer"]
    assert distance(changes, {f"transformer.{name}.weight": up @ down for name, (down, up) in again.items()}) < 1e-9

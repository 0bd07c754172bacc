"""Finished files go out: under a name, as one file with the change that it claims, and to the hub."""

import re
from pathlib import Path

import pytest
import torch
from checks import base_pipeline, no_complaints
from helpers import checksum, dataset, go, quick, snapshot, stock, stop_at
from internals import main
from mock_hub import serving
from safetensors import safe_open
from safetensors.torch import load_file

from diffusion_kit import Config, UserError, launch


def test_a_name_names_the_folder_the_file_and_the_card():
    config = quick(name="Mika v2 #1", out=None, steps=2)
    run = go(config, stop_at(1))
    assert run.path == Path("runs/Mika v2 #1").absolute() == go(config).path and run.state == "finished"
    export = run.export().parent
    assert checksum(export / "Mika v2 #1.safetensors") == checksum(export / "lora_comfy.safetensors")
    assert "\n# Mika v2 &#35;1\n" in (export / "README.md").read_text() and stock(run)
    assert safe_open(run.export(), "pt").metadata()["modelspec.title"] == "Mika v2 #1"
    other = go(config.replace(lr=0.01))
    assert re.fullmatch("Mika v2 #1-[0-9a-f]{8}", other.path.name)
    assert [go(config.replace(steps=3, lr=lr)).path for lr in (None, 0.01)] == [run.path, other.path]
    for name in ("../up", "a:b", ".hidden", "x" * 200):
        with pytest.raises(UserError, match="becomes a file name"):
            Config(name=name)


@pytest.mark.slow
def test_a_launched_run_is_found_by_its_name_too():
    config = quick(name="mika", out=None, steps=1)
    assert launch(config).wait().path.name == go(config.replace(steps=2)).path.name == "mika"


def changes(model, file):
    "By layer, as stock diffusers makes them."
    pipe = base_pipeline(model)
    with no_complaints():
        pipe.load_lora_weights(str(Path(file).parent), weight_name=Path(file).name)
    denoiser = getattr(pipe, "unet", None) or pipe.transformer
    layers = {name: layer for name, layer in denoiser.named_modules() if hasattr(layer, "lora_A")}
    return {name: layer.get_delta_weight(layer.active_adapters[0]).float().flatten(1) for name, layer in layers.items()}


def norm(tensors):
    return sum(tensor.square().sum() for tensor in tensors).sqrt().item()


@pytest.mark.parametrize(
    ("model", "targets"),
    [("practice-sd", ["to_q", "conv1", "conv_out"]), ("practice-sd3", None), ("untrained-flux2", None)],
)
def test_a_saved_file_has_the_change_that_it_claims(model, targets, capsys):
    run = go(quick(model=model, targets=targets, rank=4, alpha=2, lr=0.01, checkpoint_every=2))
    early, late = (changes(model, run.export(step)) for step in (2, 4))
    mean = {name: (early[name] + late[name]) / 2 for name in late}
    before = snapshot(run.path / "export")

    def gap(file, expected):
        found = changes(model, file)
        return norm(found[name] - expected[name] for name in expected) / norm(expected.values())

    assert gap(run.save("plain"), late) < 1e-6 and not capsys.readouterr().out
    half = run.save(Path("out/early.safetensors"), step=2, dtype="fp16", format="diffusers")
    assert gap(half, early) < 2e-3 and {tensor.dtype for tensor in load_file(half).values()} == {torch.float16}
    assert gap(run.save("mean", steps=[4, 2]), mean) < 1e-5 and "rank 8, it keeps 100.0%" in capsys.readouterr().out
    for rank in (1, 6):
        best = norm(torch.linalg.svdvals(change)[rank:] for change in mean.values()) / norm(mean.values())
        assert gap(run.save("small", steps=[2, 4], rank=rank), mean) == pytest.approx(best, abs=1e-4)
        said = float(re.search(rf"rank {rank}, it keeps ([\d.]+)%", capsys.readouterr().out)[1])
        assert said == pytest.approx(100 * (1 - best**2) ** 0.5, abs=0.06)
    assert snapshot(run.path / "export") == before


def test_the_other_methods_and_the_command(capsys):
    pivotal = go(quick(model="practice-sd", token_lr=0.01, name="toy", checkpoint_every=2))
    assert main(["export", str(pivotal.path), "--steps", "2", "4", "--rank", "2", "--dtype", "bf16"]) == 0
    assert capsys.readouterr().out.endswith("toy_embedding.safetensors.\ntoy.safetensors\n")
    rows = [load_file(pivotal.export(step).with_name("learned_embeds.safetensors"))["<sks-heart>"] for step in (2, 4)]
    assert torch.equal(load_file("toy_embedding.safetensors")["<sks-heart>"], (sum(rows) / 2).bfloat16())

    whole = go(quick("dreambooth", steps=1))
    single, saved = load_file(whole.path / "export/model.safetensors"), load_file(whole.save("whole", dtype="fp16"))
    assert single.keys() == saved.keys() and all(torch.equal(saved[k], single[k].to(saved[k].dtype)) for k in single)

    dora = go(quick(model="practice-sd", dora=True, steps=1))
    assert load_file(dora.save("dora")).keys() == load_file(dora.path / "export/lora_comfy.safetensors").keys()
    for call, message in [
        (lambda: dora.save("a", rank=1), "DoRA"),
        (lambda: whole.save("a", rank=1), "Only a LoRA"),
        (lambda: whole.save("a", format="diffusers"), "Use the folder"),
        (lambda: dora.save("a", dtype="fp8"), "`dtype` cannot be"),
        (lambda: dora.save("a", steps=[1, 7]), "Step 7 was not kept"),
        (lambda: dora.save("a.ckpt"), "pickle"),
        (lambda: dora.save(dora.export()), "run's own files"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
    assert not list(Path().glob("a.*"))


PUSH = """
import os
from diffusion_kit import Run, UserError
from diffusion_kit.cli import main

for token, name, options in {calls}:
    os.environ["HF_TOKEN"] = token
    try:
        print(Run("run").push_to_hub(name, **options))
    except UserError as error:
        print(str(error).replace("\\n", " "))
assert main(["publish", "run", "me/open", "--public"]) == {status}
"""


@pytest.mark.slow
def test_publishing():
    subsets = [{"data": dataset(2).absolute(), "trigger": "sks heart"}]
    run = go(quick(name="mika", out="run", subsets=subsets, preview_every=4, cache_dir="cache"))
    (run.path / "export/notes.txt").write_text("mine")
    with serving() as hub:
        hub.drops_uploads = True
        calls = [("hf_read", "me/mika", {}), ("hf_write", "me/mika", {})]
        refused, cut_short = hub.run(PUSH.format(calls=calls, status=2)).splitlines()
        assert "a token that may write" in refused and "safe to try again" in cut_short
        assert not any(model["files"] for model in hub.models.values())

        hub.drops_uploads = False
        calls = [("hf_write", "me/open", {}), ("hf_write", "mika", {})]
        is_public, address, _ = hub.run(PUSH.format(calls=calls, status=0)).splitlines()
    assert "exists and is public" in is_public and address == f"{hub.address}/me/mika"
    assert {name: model["private"] for name, model in hub.models.items()} == {"me/mika": True, "me/open": False}
    files = hub.models["me/mika"]["files"]
    assert {"README.md", "mika.safetensors", "previews/00.png"} < files.keys() and "notes.txt" not in files
    for name, content in files.items():
        assert content == (run.path / "export" / name).read_bytes()
        assert str(Path.cwd().parent).encode() not in content and b"hf_write" not in content

"""Real two-process jobs under a user's own torchrun, each held to the run in one process."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from checks import check_same_run, reference
from helpers import (
    CLI,
    ROOT,
    clips,
    dataset,
    full,
    go,
    group_environment,
    of_case,
    on_two_processes,
    quick,
    saved,
    scaled_copy,
    status,
    stock,
    stop_at,
)
from PIL import Image

from diffusion_kit import Run

pytestmark = pytest.mark.slow
long = pytest.mark.long
ENGINES = ["ddp", pytest.param("zero1", marks=long), "zero2", pytest.param("zero2-offload", marks=long), "zero3"]
PRIOR = {"class_prompt": "a heart", "class_images": 3, "prior_weight": 0.7}


def case(method, **changes):
    "Five samples over two ranks in micro-batches of two, in three shapes, with all that has state."
    data = {"data": dataset(7, sizes=[(32, 32), (64, 32), (24, 48)]), "buckets": True, "trigger": "sks heart"}
    watching = {"validation_split": 0.2, "validate_every": 2, "preview_every": 2, "preview_prompts": ["a heart"]}
    saving = {"checkpoint_every": 1, "keep_checkpoints": 1}
    return full(method, **data | watching | saving | {"batch_size": 5, "micro_batch": 2} | changes)


def on_two(engine, configs):
    Path("jobs").mkdir(exist_ok=True)
    for name, config in configs.items():
        deepspeed = None if engine == "ddp" else engine
        config.replace(out=name, deepspeed=deepspeed, cache_dir=f"cache-{name}").save(f"jobs/{name}.toml")
    on_two_processes("ranks.py", "jobs")
    return {name: Run(name) for name in configs}


def calls(name, what):
    return [set(Path(f"{name}.{what}.{rank}").read_text().splitlines()) for rank in (0, 1)]


@pytest.mark.parametrize("engine", ENGINES)
def test_every_engine_gives_the_one_process_run(engine):
    configs = {
        "lora": case("lora", train_text_encoder=False),
        "encoders": case("lora", text_encoder_lr=3e-4, gradient_checkpointing=True, **PRIOR),
        "dora": case("lora", dora=True, batch_size=1, train_text_encoder=False),  # one rank has no share
        "dreambooth": case("dreambooth", **PRIOR),
        "inversion": case("textual_inversion"),
    }
    for name, run in on_two(engine, configs).items():
        alone, start = reference(configs[name])
        check_same_run(run, alone, start)
        notes = status(alone)["notes"]
        assert (status(run)["engine"], status(run)["processes"]) == (engine, 2)
        assert ["no picture to work on" in note for note in status(run)["notes"] if note not in notes] == [True] * (
            name == "dora"
        )
        kept = {f"step-{step:06d}" for step in (4, alone.recommend()[0])}  # the newest, and the best
        assert kept <= set(os.listdir(run.path / "checkpoints")) == set(os.listdir(alone.path / "checkpoints"))
        assert len(os.listdir(run.path / "checkpoints")) <= 2 and list(run.previews) == [0, 2, 4]
        assert any(line["clipped_grad_norm"] < 0.9 * line["grad_norm"] for line in run.metrics)
        assert run.metrics[-1].get("max_norm_scaled", 1) > 0
        assert abs(np.asarray(Image.open(run.previews[4][0]), int) - Image.open(alone.previews[4][0])).max() <= 2
        assert stock(run)
        first, second = calls(name, "write")
        assert first and second and not first & second, "the cache was not shared out"
    drawn = [own - {"0"} for own in calls("dreambooth", "denoise")]  # previews have the seed 0
    assert [len(own) for own in drawn] == [2, 1], "the class images were not shared out"


@pytest.mark.parametrize("engine", ["ddp", pytest.param("zero2", marks=long), pytest.param("zero3", marks=long)])
def test_the_later_families_give_the_one_process_run(engine):
    shared = {"batch_size": 5, "micro_batch": 2, "preview_every": 4, "preview_prompts": ["a heart"]}
    names = ["sdxl-pivotal", "sdxl-dreambooth", "cogvideox", "flux2-lora", "zimage-dreambooth"]
    configs = {name: of_case(name, **shared | (clips() if name == "cogvideox" else {})) for name in names}
    if engine == "ddp":
        configs["packed"] = of_case("sd-pivotal", quantize=True, **shared)
        configs["replayed"] = of_case("sd-pivotal", replay=True, **shared | {"steps": 8, "preview_every": 0})
    for name, run in on_two(engine, configs).items():
        check_same_run(run, *reference(configs[name]))
        if name == "replayed":
            assert json.loads((run.path / "status.json").read_text())["replays"] > 0
        else:
            assert list(run.previews) == [0, 4]


@pytest.mark.parametrize("engine", ["ddp", pytest.param("zero2", marks=long), pytest.param("zero3", marks=long)])
def test_resuming_and_mishaps(engine):
    config = case("lora", rank=3, text_encoder_lr=3e-4, checkpoint_every=0)
    booth, half = case("dreambooth", checkpoint_every=0), config.replace(precision="fp16")
    go(config.replace(out="from-one"), stop_at(2))
    go(booth.replace(out="from-one-booth"), stop_at(2))
    overflowing = go(half.replace(out="half"), stop_at(1))
    raise_the_loss_scale(overflowing)
    configs = dict.fromkeys(["from-one", "stop", "error", "nan", "launch"], config)
    configs |= {"from-one-booth": booth, "stop-booth": booth, "half": half, "slip": config.replace(micro_batch=5)}
    runs = on_two(engine, configs | {"slow": config.replace(preview_every=3)})

    ended = {name: (runs[name].state, runs[name].kept_steps) for name in ("stop", "error", "nan")}
    assert ended == {"stop": ("stopped", [2]), "error": ("failed", [2]), "nan": ("failed", [])}
    for name in ("stop", "error", "nan", "stop-booth"):  # on in one process
        go(runs[name].config.replace(deepspeed=None))
    references = {"booth": reference(booth), "half": reference(half), "": reference(config)}
    for name, run in runs.items():
        kind = name.split("-")[-1]
        check_same_run(run, *references.get(kind, references[""]), tolerance=2e-2 if kind == "half" else 1e-3)
    assert runs["half"].metrics[1]["overflows"] > 0
    assert all(tensor.isfinite().all() for tensor in saved(runs["slip"], "adam_exp_avg").values())


@pytest.mark.parametrize("engine", ["ddp", pytest.param("zero2", marks=long), pytest.param("zero3", marks=long)])
def test_safe_fp16_from_the_start_and_after_an_overflow(engine):
    shared = {"precision": "fp16", "preview_every": 4, "preview_prompts": ["a heart"]}
    configs = {"large": quick(**scaled_copy("flux2") | shared, lr=1e-6), "overflow": quick(**shared)}
    for name, run in on_two(engine, configs).items():
        assert json.loads((run.path / "run.json").read_text())["safe_fp16"] and list(run.previews) == [0, 4]
        assert ("Update 2 overflowed" in str(status(run)["notes"])) == (name == "overflow")
        alone, _ = reference(configs[name])
        for key in ("loss", "grad_norm"):
            assert [line[key] for line in run.metrics] == pytest.approx([line[key] for line in alone.metrics], rel=0.02)


def raise_the_loss_scale(run):
    from internals import digest

    [path] = run.path.glob("checkpoints/*/checkpoint.json")
    manifest = json.loads(path.read_text())
    del manifest["checksum"]
    manifest["state"]["scaler"]["scale"] = 2.0**26
    path.write_text(json.dumps(manifest | {"checksum": digest(manifest)}))


NODE = """
from torch.distributed import TCPStore, run
if {node} == 0:  # torchrun shares this meeting point; its own would listen beyond loopback
    store = TCPStore("127.0.0.1", {port}, None, True,
                     wait_for_workers=False, multi_tenant=True, master_listen_fd={descriptor})
run.main()
"""


def test_two_nodes_train_together():
    config = case("lora", **PRIOR)
    config.replace(out="shared", deepspeed="zero2").save("config.toml")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, descriptor, nodes = listener.getsockname()[1], listener.fileno(), []
        for node in (0, 1):
            where = [
                f"--node-rank={node}",
                "--master-addr=127.0.0.1",
                "--local-addr=127.0.0.1",
                f"--master-port={port}",
            ]
            command = [
                sys.executable,
                "-c",
                NODE.format(port=port, descriptor=descriptor, node=node),
                "--nnodes=2",
                *where,
            ]
            command += ["--no-python", *CLI, "train", "config.toml", "--cache-dir", f"cache-{node}"]
            options = {"env": group_environment(), "pass_fds": [descriptor], "stdout": subprocess.PIPE, "text": True}
            nodes.append(subprocess.Popen(command, **options))
        try:
            said = [node.communicate(timeout=900)[0] for node in nodes]
        finally:
            for node in nodes:
                node.terminate()
    assert [node.returncode for node in nodes] == [0, 0]
    assert ["load_lora_weights" in text for text in said] == [True, False]
    assert (status(Run("shared"))["engine"], status(Run("shared"))["processes"]) == ("zero2", 2)
    check_same_run(Run("shared"), *reference(config))


def test_a_script_that_ends_straight_after_training_does_not_abort():
    subprocess.run([sys.executable, ROOT / "tests/support/late_threads.py"], env=group_environment(), check=True)

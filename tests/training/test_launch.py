"""Runs in processes that we start ourselves: they are watched, stopped, killed and run out of memory."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from checks import check_same_run, reference
from helpers import CLI, full, go, quick

from diffusion_kit import Run, UserError, launch, train

slow = pytest.mark.slow


def status(run):
    return json.loads((run.path / "status.json").read_text())


def until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def family_of(run):
    "The supervisor, and the workers by rank."
    supervisor = psutil.Process(status(run)["pid"]).parent()
    return supervisor, sorted(supervisor.children(), key=lambda child: child.environ()["RANK"])


def all_gone(*processes):
    def gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    until(lambda: all(map(gone, processes)), 20)


@pytest.fixture
def in_workers(monkeypatch):
    "Has each worker run some lines before every pass through the SD3 transformer."

    def install(lines):
        Path("site").mkdir()
        Path("site/sitecustomize.py").write_text(f"""
import os, time
if "RANK" in os.environ:
    import torch
    rank, passes = int(os.environ["RANK"]), []
    def before(module, inputs):
        if type(module).__name__ == "SD3Transformer2DModel" and torch.is_grad_enabled():
            passes.append(len(inputs[0]))
            {lines}
    torch.nn.modules.module.register_module_forward_pre_hook(before)
""")
        monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))

    return install


@slow
@pytest.mark.parametrize(("deepspeed", "victim"), [(None, 0), pytest.param("zero2", 1, marks=pytest.mark.long)])
def test_a_killed_rank_ends_them_all_and_the_run_resumes(deepspeed, victim, in_workers):
    in_workers("while len(passes) > 3 and not os.path.exists('go-on'): time.sleep(0.1)")
    config = full("lora", steps=6, checkpoint_every=2, processes=2, deepspeed=deepspeed)
    run = launch(config)
    until(lambda: run.step == 3)
    assert run.state == "running"
    supervisor, workers = family_of(run)
    for process in (supervisor, *workers):
        for address in (c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"):
            assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    with pytest.raises(UserError, match="Another trainer"):
        launch(config)
    workers[victim].kill()  # the other is stuck, as it would be in NCCL
    with pytest.warns(UserWarning, match=f"Process {victim} was ended by SIGKILL"):
        run.wait(60)
    assert run.state == "failed" and run.kept_steps == [2]
    all_gone(supervisor, *workers)

    Path("go-on").touch()
    check_same_run(train(config, progress=False), *reference(config))
    assert (status(run)["engine"], status(run)["processes"], run.error) == (deepspeed or "ddp", 2, None)


@slow
def test_a_notebook_shows_the_ranks_own_error(in_workers):
    "In a kernel that has made an Accelerator, which notebook_launcher would refuse."
    import nbformat  # here, since this file's `gpu` test must run without these
    from nbclient import NotebookClient

    in_workers("assert rank == 0 or len(passes) < 3, 'the <real> cause'")
    quick(processes=2, out="run").save("config.toml")
    cells = ["import accelerate; accelerate.Accelerator(cpu=True)", "from diffusion_kit import *"]
    cells += ["train(Config.load('config.toml'))"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    NotebookClient(notebook, timeout=600, allow_errors=True).execute()
    assert "Process 1 failed: AssertionError: the <real> cause" in notebook.cells[-1].outputs[-1].evalue
    widgets = json.dumps(notebook.metadata.widgets)
    assert "the &lt;real&gt; cause" in widgets and "ddp on 2 devices" in widgets
    assert "Traceback" in Path("run/launch.log").read_text()


@slow
@pytest.mark.long
def test_out_of_memory_starts_again_in_smaller_pieces(in_workers):
    in_workers("if rank and len(passes) > 2 and passes[-1] > 1: raise torch.OutOfMemoryError('CUDA out of memory')")
    config = full("lora", batch_size=4, checkpoint_every=2, processes=2, deepspeed="zero2")
    with pytest.warns(UserWarning, match="started again .* micro_batch = 1"):
        run = train(config, progress=False)
    check_same_run(run, *reference(config))


@slow
def test_a_detached_run_outlives_its_caller_and_not_its_supervisor():
    quick(steps=100_000, checkpoint_every=5, out="run").save("config.toml")
    script = "from diffusion_kit import *; launch(Config.load('config.toml'))"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
    run = Run("run")
    try:
        until(lambda: run.step > 6)
        supervisor, workers = family_of(run)
    finally:
        run.stop()
    assert (run.wait(60).state, run.kept_steps[-1]) == ("stopped", run.step)
    all_gone(supervisor, *workers)

    before, run = run.step, launch(run.config)
    until(lambda: run.step > before)
    supervisor, workers = family_of(run)
    supervisor.kill()
    all_gone(*workers)
    assert run.state == "stopped"


@slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_ending_the_command_saves_and_stops_every_rank(number, code):
    quick(steps=100_000, checkpoint_every=0, out="run").save("config.toml")
    process = subprocess.Popen([*CLI, "train", "config.toml", "--processes", "2"])
    try:
        until(lambda: Path("run/metrics.jsonl").exists() and Run("run").step > 2)
        supervisor, workers = family_of(run := Run("run"))
        process.send_signal(number)
        assert process.wait(60) == code
    finally:
        process.kill()
    assert (run.wait(60).state, run.kept_steps) == ("stopped", [run.step])
    all_gone(supervisor, *workers)


def test_what_cannot_work_is_refused_before_anything_starts(monkeypatch, loads):
    from internals import zero

    with pytest.raises(UserError, match="cannot follow a run"):
        go(quick(processes=2), print)
    monkeypatch.setattr(zero, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install deepspeed"):
        launch(quick(deepspeed="zero2"))
    monkeypatch.setattr(zero, "find_spec", lambda name: True)
    Path("deepspeed-99.dist-info").mkdir()  # `make test` does not install it
    Path("deepspeed-99.dist-info/METADATA").write_text("Name: deepspeed\nVersion: 99\n")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UserError, match=r"C\+\+ compiler"):
        go(quick(deepspeed="ZeRO2_offload"))
    assert loads == [] and not [name for name in os.listdir() if name.startswith("run")]


def test_more_processes_than_gpus_are_refused():
    from internals import require_devices

    require_devices(None, 8, gpus=0)
    require_devices("cpu", 8, gpus=1)
    require_devices("cuda", 2, gpus=2)
    with pytest.raises(UserError, match="2 processes need a GPU each, and this machine has 1"):
        require_devices(None, 2, gpus=1)


def test_launching_a_finished_run_starts_nothing():
    run = go(quick(steps=1))
    with pytest.warns(UserWarning, match="already finished"):
        assert launch(run.config.replace(processes=2)).state == "finished"
    assert not (run.path / "launch.log").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("deepspeed", [None, "zero2", "zero3"])
def test_on_the_gpus(deepspeed, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    config = full("lora", device="cuda", precision="fp32", processes=torch.cuda.device_count(), deepspeed=deepspeed)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check_same_run(launch(config).wait(), *reference(config))

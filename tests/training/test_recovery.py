"""Kills, interrupts, damage, full disks, no memory and losses that are not finite."""

import errno
import math
import multiprocessing
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from helpers import (
    METHODS,
    OnStart,
    assert_identical,
    denoiser,
    distance,
    full,
    go,
    quick,
    remember_start,
    saved,
    stop_at,
    without_time,
)
from internals import checkpoints, files

from diffusion_kit import Run, UserError


@pytest.fixture(scope="module")
def processes():
    "Real processes that start in an instant, because the imports are done once."
    context = multiprocessing.get_context("forkserver")
    pipelines = "diffusers.pipelines.stable_diffusion", "diffusers.pipelines.stable_diffusion_3"
    context.set_forkserver_preload(
        ["diffusion_kit.training.trainer", *(f"{p}.pipeline_{p.split('.')[-1]}" for p in pipelines)]
    )
    return context


def in_child(config, folder):
    os.chdir(folder)
    go(config.replace(cache_dir="cache"))


def wait_for(condition, child):
    deadline = time.monotonic() + 120
    while not condition():
        assert child.is_alive() and time.monotonic() < deadline
        time.sleep(0.0005)


def lines(config):
    path = Path(config.out, "metrics.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_kills_at_random_moments_change_no_bit(method, processes):
    config = full(method, steps=40, batch_size=2, checkpoint_every=2, keep_checkpoints=1)
    config = config.replace(preview_every=5, preview_prompts=["a heart"])
    draw, folder, caught_saving = random.Random(method), Path(config.out), 0

    def saving():
        return any((folder / "checkpoints").glob(".partial-*/weights-*"))

    for moment in ["starting", "saving", "training", "saving", "training", "saving"]:
        child, before = processes.Process(target=in_child, args=(config, Path.cwd())), lines(config)
        child.start()
        try:
            wait_for(folder.exists if moment == "starting" else lambda before=before: lines(config) > before, child)
            if moment == "saving":
                wait_for(saving, child)
            else:
                time.sleep(draw.uniform(0, 0.2))
        finally:
            child.kill()
            child.join()
        assert child.exitcode == -signal.SIGKILL
        caught_saving += saving()
    assert caught_saving and Run(folder).state == "stopped"
    assert_identical(
        go(config.replace(cache_dir="cache")), go(config.replace(out="straight", preview_every=0, checkpoint_every=0))
    )
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["step-000040"]
    assert not list(folder.rglob(".partial*"))


def test_sigterm_saves_and_ends_the_process(processes):
    config = quick(steps=10_000, checkpoint_every=0)
    child = processes.Process(target=in_child, args=(config, Path.cwd()))
    child.start()
    try:
        wait_for(lambda: lines(config) >= 2, child)
        child.terminate()
        child.join(120)
    finally:
        child.kill()
    run = Run(config.out)
    assert child.exitcode == 143 and run.state == "stopped"
    assert distance(saved(run), saved(go(quick(steps=run.step)))) == 0


def during_forward(action):
    "Calls `action(trainer, output)` after each pass of the denoiser."
    return OnStart(
        lambda trainer: denoiser(trainer).register_forward_hook(lambda m, args, output: action(trainer, output))
    )


def test_an_interrupt_finishes_the_update_and_a_second_does_not():
    def interrupt(at, times):
        left = [signal.SIGINT] * times

        def action(trainer, output):
            while trainer.step == at and left:
                signal.raise_signal(left.pop())

        return during_forward(action)

    config, handler = quick(steps=5, micro_batch=1, checkpoint_every=0), signal.getsignal(signal.SIGINT)
    run = go(config, interrupt(at=1, times=1))
    assert (run.state, run.step) == ("stopped", 2)
    with pytest.raises(KeyboardInterrupt):
        go(config, interrupt(at=3, times=2))
    assert os.listdir(run.path / "checkpoints") == ["step-000002"] and signal.getsignal(signal.SIGINT) is handler
    assert_identical(go(config), go(config.replace(out="straight")))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "a flipped bit": lambda folder: flip_a_bit(folder / "adam_exp_avg-000.safetensors"),
    "a truncated shard": lambda folder: os.truncate(folder / "weights-000.safetensors", 100),
    "a missing shard": lambda folder: (folder / "ema-000.safetensors").unlink(),
    "no manifest": lambda folder: (folder / "checkpoint.json").unlink(),
    "an edited manifest": lambda folder: (folder / "checkpoint.json").write_text(
        (folder / "checkpoint.json").read_text().replace('"step": 4', '"step": 5')
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage):
    config, steps = quick(steps=5, ema=True, checkpoint_every=2), []
    DAMAGE[damage](go(config, stop_at(4)).path / "checkpoints/step-000004")
    with pytest.warns(UserWarning, match="step-000004 is damaged"):
        run = go(config, lambda trainer: steps.append(trainer.step))
    assert steps == [3, 4, 5]
    assert_identical(run, go(config.replace(out="straight")))


@pytest.mark.parametrize("rest", [b"", b'{"step": 1, "loss": 0.1}\n{"step": 2, "lo', b"\0" * 50])
def test_a_lost_log_costs_only_its_own_lines(rest):
    config = quick()
    (go(config, stop_at(3)).path / "metrics.jsonl").write_bytes(rest)
    run, straight = go(config), go(quick())
    assert distance(saved(run), saved(straight)) == 0 and [line["step"] for line in run.metrics] == [1, 2, 3, 4]
    assert without_time(run.metrics[3:]) == without_time(straight.metrics[3:])


def test_checkpoints_are_plain_sharded_files(monkeypatch):
    monkeypatch.setattr(checkpoints, "SHARD_BYTES", 200_000)
    config = quick("dreambooth", ema=True)
    go(config, stop_at(2))
    run = go(config)
    found = [path for path in (run.path / "checkpoints").rglob("*") if not path.is_dir()]
    assert {path.suffix for path in found} == {".safetensors", ".json"} and max(
        path.stat().st_size for path in found
    ) < 400_000
    assert not any(path.is_symlink() for path in run.path.rglob("*"))
    monkeypatch.setattr(checkpoints, "SHARD_BYTES", 2**30)
    assert_identical(run, go(config.replace(out="straight")))


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(files, "RETRY_WAITS", (0, 0, 0))


def test_a_full_disk_is_reported_and_the_last_checkpoint_stays(no_waiting):
    config, limits = quick(steps=6, checkpoint_every=2, keep_checkpoints=1), resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_up(trainer):  # the kernel now refuses to grow any file past 50 kB
        if trainer.step == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))

    try:
        with pytest.raises(UserError, match="save step 4 .* The disk is full"):
            go(config, fill_up)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(Path(config.out, "checkpoints")) == ["step-000002"] and Run(config.out).state == "failed"
    assert_identical(go(config), go(quick(steps=6)))


@pytest.mark.parametrize("failures", [2, 100])
def test_a_dropped_mount_is_retried_then_reported(failures, no_waiting, monkeypatch):
    config, left, fsync = quick(checkpoint_every=2), [], os.fsync

    def flaky(descriptor):
        if left:
            raise OSError(left.pop(), "Transport endpoint is not connected")
        fsync(descriptor)

    def drop(trainer):
        left.extend([errno.ENOTCONN] * failures * (trainer.step == 3))

    monkeypatch.setattr(os, "fsync", flaky)
    if failures > 3:
        with pytest.raises(UserError, match="mount it again"):
            go(config, drop)
        left.clear()
    assert_identical(go(config, *[drop] * (failures <= 3)), go(quick()))


@pytest.mark.parametrize("moment", ["training", "saving"])
def test_a_folder_that_vanishes_is_not_made_again_in_silence(moment, no_waiting, monkeypatch):
    shards = checkpoints._shards

    def vanish(now):
        if now == moment and not Path("unmounted").exists():
            shutil.move("drive", "unmounted")

    monkeypatch.setattr(checkpoints, "_shards", lambda tensors: vanish("saving") or shards(tensors))
    with pytest.raises(UserError, match="mount it again"):
        go(quick(out="drive/run", checkpoint_every=2), lambda trainer: vanish("training"))
    assert not Path("drive").exists()


@pytest.mark.parametrize("room", [2, 0, -1])
def test_out_of_memory_splits_the_update_then_recomputes(room):
    def limit(trainer, output):
        recomputing = denoiser(trainer).is_gradient_checkpointing
        if trainer.step >= 1 and len(output.sample) > room + recomputing:
            torch.empty(2**60)  # the allocator's own error

    config, start = quick(batch_size=5), {}
    whole = go(config.replace(out="whole"), remember_start(start))
    with pytest.warns(UserWarning, match="Out of memory") as said:
        if room < 0:
            with pytest.raises(UserError, match="even for one picture"):
                go(config, during_forward(limit))
            assert os.listdir(Path(config.out, "checkpoints")) == ["step-000001"]
            return
        run = go(config, during_forward(limit))
    assert ("micro_batch = 2" if room else "gradient checkpointing") in str(said[-1].message)
    assert distance(saved(run), saved(whole)) < 1e-3 * distance(saved(whole), start)


def test_out_of_memory_at_one_slot_parts_it_from_its_class_picture():
    config, start = quick("dreambooth", batch_size=2, prior_weight=0.5, steps=2), {}
    whole = go(config.replace(out="whole"), remember_start(start))
    with pytest.warns(UserWarning, match="Out of memory"):
        run = go(config, during_forward(lambda trainer, output: torch.empty(2**60) if len(output.sample) > 1 else None))
    assert distance(saved(run), saved(whole)) < 1e-3 * distance(saved(whole), start)


def test_on_drive_old_checkpoints_reach_the_trash_empty():
    def keep_in_trash(trainer):
        if trainer.step == 2:
            os.link("MyDrive/run/checkpoints/step-000001/weights-000.safetensors", "trash")

    go(quick(out="MyDrive/run", checkpoint_every=1, keep_checkpoints=1), keep_in_trash)
    assert Path("trash").stat().st_size == 0 and os.listdir("MyDrive/run/checkpoints") == ["step-000004"]


def test_a_failing_preview_does_not_end_the_run():
    def fail(trainer, output):
        if not torch.is_grad_enabled():
            raise torch.OutOfMemoryError("no room for a preview")

    with pytest.warns(UserWarning, match="preview at step . failed.*no room"):
        run = go(quick(ema=True, preview_every=2), during_forward(fail))
    assert_identical(run, go(quick(ema=True)))


def poison(when):
    def action(trainer, output):
        if when(trainer):
            output.sample = output.sample * math.nan

    return during_forward(action)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_one_bad_loss_leaves_no_trace(precision):
    left = [True]
    run = go(quick(precision=precision), poison(lambda trainer: trainer.step == 2 and left and left.pop()))
    assert not left
    assert_identical(run, go(quick(precision=precision)))


def test_a_draw_that_is_always_bad_is_replaced():
    left = [True] * 2
    with pytest.warns(UserWarning, match="Update 3 .* other noise"):
        run = go(quick(), poison(lambda trainer: trainer.step == 2 and left and left.pop()))
    assert [line.get("redraws") for line in run.metrics] == [None, None, 1, None] and run.state == "finished"


@pytest.mark.parametrize("method", METHODS)
def test_a_loss_that_stays_bad_stops_the_run_and_names_the_cause(method):
    config = quick(method, optimizer="prodigy", lr=1e30, checkpoint_every=1, steps=9)
    with pytest.raises(UserError, match="(?s)finite.*`lr`"):
        go(config)
    run = Run(config.out)
    assert run.state == "failed" and not (run.path / "export").exists()
    assert all(tensor.isfinite().all() for tensor in saved(run).values())
    assert all(math.isfinite(line["loss"]) for line in run.metrics)


def test_a_callback_that_raises_loses_no_update():
    config = quick(checkpoint_every=0)
    with pytest.raises(ZeroDivisionError):
        go(config, lambda trainer: 1 / (3 - trainer.step))
    assert os.listdir(Path(config.out, "checkpoints")) == ["step-000003"]
    assert_identical(go(config), go(quick()))

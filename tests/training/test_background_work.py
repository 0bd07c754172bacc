"""Checkpoints are written behind training and spaced by time, and the next batch is made early."""

import errno
import os
import threading
from pathlib import Path

import psutil
import pytest
from helpers import assert_identical, full, go, quick, stop_at
from internals import PlainBackend, batches, checkpoints, files
from internals import checkpoints as checkpoint_writer

from diffusion_kit import Run, UserError


@pytest.fixture
def gate(monkeypatch):
    "A checkpoint that is written behind training waits for this."
    event, write = threading.Event(), checkpoints.write_folder

    def waiting(path, fill):
        assert threading.current_thread() is threading.main_thread() or event.wait(60)
        write(path, fill)

    monkeypatch.setattr(checkpoint_writer, "SMALL_BYTES", 0)
    monkeypatch.setattr(checkpoints, "write_folder", waiting)
    return event


def kept(config):
    return sorted(int(path.name[5:]) for path in Path(config.out).glob("checkpoints/step-*"))


def test_no_copy_is_made_beyond_a_containers_limit(gate, monkeypatch):
    Path("unlimited").write_text("max\n")
    Path("limited").write_text("1000000\n")
    monkeypatch.setattr("diffusion_kit.utils.host.CONTAINER_LIMITS", ["unlimited", "absent", "limited"])
    with pytest.raises(UserError, match="the CPU has 977 KB"):
        go(quick())
    Path("limited").write_text(f"{psutil.Process().memory_info().rss // 2}\n")
    config, seen = quick(steps=3, checkpoint_every=1), []
    go(config, lambda trainer: seen.append(kept(config)))
    assert 1 in seen[1]


@pytest.mark.parametrize("method", ["lora", "dreambooth"])
def test_training_goes_on_and_the_checkpoint_is_of_its_own_step(method, gate):
    config = full(method, steps=5, checkpoint_every=3)

    def open_the_gate(trainer):
        if trainer.step == 5:
            assert kept(config) == []
            gate.set()

    straight = go(config.replace(out="straight", checkpoint_every=0))
    go(config, open_the_gate)
    assert kept(config) == [3, 5]
    for name in ("checkpoints/step-000005", "export"):
        files.remove_folder(Path(config.out, name))
    assert_identical(go(config), straight)


def test_a_stop_waits_for_it(gate):
    config = quick(checkpoint_every=2)
    threading.Timer(2, gate.set).start()
    assert go(config, stop_at(2)).kept_steps == [2]


def test_with_too_little_ram_it_is_written_at_once(gate, monkeypatch):
    monkeypatch.setattr(checkpoint_writer, "RAM_SHARE", 1e-9)
    config, seen = quick(checkpoint_every=2), []
    go(config, lambda trainer: seen.append(kept(config)))
    assert seen[2] == [2]


def test_its_failure_ends_the_run_and_spares_the_one_before(gate, monkeypatch):
    gate.set()
    config, fsync = quick(steps=50, checkpoint_every=2, keep_checkpoints=1), os.fsync

    def full_disk(descriptor):
        if kept(config) == [2] and any(Path(config.out).glob("checkpoints/.partial-*")):
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(files, "RETRY_WAITS", ())
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(UserError, match="save step 4 .* The disk is full"):
        go(config)
    assert kept(config) == [2] and Run(config.out).state == "failed" and Run(config.out).step <= 6


def test_unless_told_they_are_spaced_by_time(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(checkpoint_writer, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    config = quick(steps=8, keep_checkpoints=9)
    go(config, lambda trainer: now.__setitem__(0, 50.0 * trainer.step))
    assert kept(config) == [3, 6, 8]


def test_the_next_batch_is_made_before_the_wait_and_only_once(monkeypatch):
    events, make, finish = [], batches.make_batch, PlainBackend.finish
    monkeypatch.setattr(batches, "make_batch", lambda *args: events.append(args[2][0].address[2]) or make(*args))
    monkeypatch.setattr(PlainBackend, "finish", lambda *args: events.append("wait") or finish(*args))
    go(quick(steps=3))
    assert events[2:-2] == [0, 1, "wait", 2, "wait", "wait"]  # between the probes for divergence

"""`diffusion-kit selftest`, and the `gpu` tests' own needs."""

import subprocess
import sys

import pytest
import torch
from cuda_on_cpu import imitate_graphs
from helpers import CLI, ROOT
from internals import CHECKS, selftest

from diffusion_kit.ema import EMA


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_passes_and_names_no_folder(device):
    done = subprocess.run([*CLI, "selftest", "--device", device], capture_output=True, text=True)
    print(done.stdout, done.stderr)
    verdicts = [line[11:].split()[0] for line in done.stdout.splitlines()[-5:]]
    assert verdicts == ["ok", "ok", "ok", "ok", "ok" if device == "cuda" else "skipped"]
    assert done.returncode == 0 and "/" not in done.stdout and torch.__version__ in done.stdout


def test_replay_is_checked_and_a_broken_resume_is_reported(monkeypatch, capsys):
    imitate_graphs(monkeypatch.setattr)
    assert selftest("cpu", {"Replay": CHECKS["Replay"]})
    monkeypatch.setattr(EMA, "update", lambda self, update=EMA.update: update(self) or drift(self))
    assert not selftest("cpu", {"Resume": CHECKS["Resume"]})
    report = capsys.readouterr().out
    assert "Resume     FAILED" in report and "Replay     ok      the same bits" in report


def test_safe_fp16_is_timed_against_plain(capsys):
    assert selftest("cpu", {"Safe fp16": CHECKS["Safe fp16"]})
    assert "ms a pass plain" in capsys.readouterr().out


def drift(ema):
    "State that no checkpoint holds: the number of updates since this object was made."
    ema.age = getattr(ema, "age", 0) + 1
    for average in ema.state_dict()["shadows"]:
        average.add_(1e-3 * ema.age)


WITHOUT_NOTEBOOKS = """
import sys, pytest
sys.modules.update(dict.fromkeys("nbformat nbclient nbdev ipywidgets IPython ipykernel playwright".split()))
sys.exit(pytest.main(["-q", "--collect-only", "-m", "gpu", "tests"]))
"""


@pytest.mark.slow
def test_the_gpu_tests_need_no_notebook_packages():
    done = subprocess.run([sys.executable, "-c", WITHOUT_NOTEBOOKS], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "test_replay" in done.stdout, done.stdout

"""Where an update's time goes, and what EMA, max-norm and the dashboard add to a LoRA's.

    python benchmarks/update.py WORK_FOLDER

These are shares of the same updates, so they hold on a machine whose speed drifts by more than they are.
"""

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from bench import prepare

from diffusion_kit import Config, train
from diffusion_kit.backends.passes import PlainBackend
from diffusion_kit.ema import EMA
from diffusion_kit.methods.lora import Lora
from diffusion_kit.store.status import Status
from diffusion_kit.ui.dashboard import Dashboard

UPDATES = 100
spent: Counter[str] = Counter()
profile = torch.profiler.profile()


def timed(owner: Any, name: str, label: str) -> None:
    real = getattr(owner, name)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter()
        answer = real(*args, **kwargs)
        spent[label] += time.perf_counter() - began
        return answer

    setattr(owner, name, wrapper)


def watch(trainer: Any) -> None:
    "The first update warms up, the last is profiled, and those between are timed."
    if trainer.step == 1:
        status = trainer._stop.__self__
        dashboard = Dashboard(trainer.config.out)
        dashboard.in_cell = True
        status.watcher = dashboard.refresh
        status.publish()
        spent.clear()
        spent["all"] -= time.perf_counter()
    elif trainer.step == UPDATES - 1:
        spent["all"] += time.perf_counter()
        print(f"{spent['all'] / (UPDATES - 2):.2f} s an update")
        print(
            *(f"{label}: {seconds / spent['all']:.2%}" for label, seconds in spent.items() if label != "all"), sep="\n"
        )
        profile.start()
    elif trainer.step == UPDATES:
        profile.stop()
        operations = Counter({event.key: event.self_cpu_time_total for event in profile.key_averages()})
        print(*(f"{name}: {share / operations.total():.1%}" for name, share in operations.most_common(10)), sep="\n")


timed(PlainBackend, "accumulate", "forward and backward, with their inputs")
timed(EMA, "update", "EMA")
timed(Lora, "measure", "max-norm")
timed(Lora, "adjust", "max-norm")
timed(Status, "publish", "dashboard")
work = Path(sys.argv[1]).resolve()
prepare(work, "sd15")
with tempfile.TemporaryDirectory(dir=work) as folder:
    config = Config(model=work / "sd15", data=work / "data", resolution=256, steps=UPDATES, ema=True, max_norm=1e-3)
    train(config.replace(preview_every=0, device="cpu", out=folder, cache_dir=work / "cache"), [watch], progress=False)

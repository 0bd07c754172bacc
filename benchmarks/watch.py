"""Runs any trainer's script, and records when each optimizer update ends, and the peak memory.

    python benchmarks/watch.py RESULT.json STOP_AFTER SCRIPT [ARGUMENTS]

So every contender is timed by the same clock, from outside. With STOP_AFTER 0, the script runs to its end.
"""

import json
import os
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

result, stop_after, *sys.argv = sys.argv[1:]
ends: list[float] = []


def peak_ram() -> int:
    "Not getrusage's, which starts from the peak of the process that started this one."
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def report() -> None:
    on_gpu = torch.cuda.is_initialized()
    peak = torch.cuda.max_memory_reserved() if on_gpu else peak_ram()
    Path(result).write_text(json.dumps({"ends": ends, "peak": peak}))


def on_update(*_: Any) -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    ends.append(time.perf_counter())
    if len(ends) == int(stop_after):
        report()
        os._exit(0)


register_optimizer_step_post_hook(on_update)
sys.path[0] = str(Path(sys.argv[0]).parent)
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    report()

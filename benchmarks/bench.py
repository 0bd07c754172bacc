"""Time and peak memory against a bare loop and the peers, on full-size models with random weights.

Each contender has a process of its own. They take turns, in an order that rotates from round to round. The first round
runs each to its end, for the peak; later ones stop after the last update. Results are kept in the work folder, so an
interrupted benchmark goes on where it was. SDXL and SD3.5 run at twice the resolution.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from contenders import HERE, JOBS, ON_A_CPU, PROMPT, Contender, contenders
from data import photo

# glibc otherwise gives large blocks back after each update. That cost has no counterpart on a GPU, so nobody pays it.
KEPT_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


def prepare(work: Path, model: str) -> None:
    if not (work / model / "model_index.json").exists():
        subprocess.run([sys.executable, HERE / "full_size.py", work / model], check=True)
    (pictures := work / "data" / f"1_{PROMPT}").mkdir(parents=True, exist_ok=True)
    for number in range(4):
        photo(np.random.default_rng(number), (1024, 1024)).save(pictures / f"{number}.jpg")
    for name in ("openai_clip-vit-large-patch14", "laion_CLIP-ViT-bigG-14-laion2B-39B-b160k"):
        # Where kohya looks before it asks the hub.
        shutil.copytree(work / model / "tokenizer", work / "tokenizers" / name, dirs_exist_ok=True)


def measure(contender: Contender, work: Path, stop_after: int = 0) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=work) as folder:
        command = [contender.python, HERE / "watch.py", "result.json", str(stop_after), contender.script]
        env = os.environ | {"HF_HUB_OFFLINE": "1"} | KEPT_HEAP
        options = {"cwd": folder, "env": env, "capture_output": True, "text": True}
        done = subprocess.run(command + shlex.split(contender.flags), **options)
        if done.returncode:
            sys.exit(f"{contender.name} failed:\n{done.stderr[-3000:]}")
        result, status = json.loads(Path(folder, "result.json").read_text()), Path(folder, "out/status.json")
        estimate = json.loads(status.read_text())["plan"]["Estimated memory"].split()[0] if status.exists() else ""
    return {
        "seconds": [b - a for a, b in pairwise(result["ends"])],
        "peak": result["peak"] / 2**30,
        "estimate": estimate,
    }


def spread(values: list[float]) -> str:
    middle = f"{median(values):.3g}"
    return f"{middle} ({min(values):.3g}–{max(values):.3g})" if len(values) > 1 else middle


def table(job: str, results: dict[str, list[dict[str, Any]]]) -> None:
    "A ratio is the median of the rounds' ratios, since a machine's speed drifts."
    ours = [median(run["seconds"]) for run in results["diffusion_kit"]]
    for name, runs in results.items():
        times = [median(run["seconds"]) for run in runs]
        ratios = [theirs / own for theirs, own in zip(times, ours, strict=False)]
        time, ratio = map(spread, (times, ratios))
        first = name == "diffusion_kit"
        cells = [job * first, name, time, ratio * (not first), f"{runs[0]['peak']:.2f}", runs[0]["estimate"]]
        print("|", " | ".join(cells), "|")


def arguments() -> argparse.Namespace:
    import torch

    gpu, parser = torch.cuda.is_available(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/bench"), help="30 GB, or 60 on a GPU")
    for peer in ("diffusers", "kohya"):
        parser.add_argument(f"--{peer}", type=lambda path: Path(path).resolve(), help="a clone of it")
        parser.add_argument(f"--{peer}-python", type=os.path.abspath, default=sys.executable, help="its interpreter")
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS) if gpu else ON_A_CPU)
    parser.add_argument("--precision", choices=["fp32", "fp16", "bf16"], default="fp16" if gpu else "fp32")
    for name, value in {
        "resolution": 512 if gpu else 256,
        "batch": 1,
        "updates": 40 if gpu else 5,
        "rounds": 3,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=value)
    given = parser.parse_args()
    given.gpu = gpu
    given.work = given.work.resolve()
    return given


if __name__ == "__main__":
    given = arguments()
    kept = given.work / f"results-{given.resolution}-{given.batch}-{given.updates}-{given.precision}.json"
    results = json.loads(kept.read_text()) if kept.exists() else {}
    for turn in range(given.rounds):
        for job in given.jobs:
            prepare(given.work, JOBS[job][1])
            field = [contender for contender in contenders(job, given) if contender.repeated or not turn]
            for contender in field[turn % len(field) :] + field[: turn % len(field)]:
                if len(runs := results.setdefault(job, {}).setdefault(contender.name, [])) == turn:
                    runs.append(measure(contender, given.work, given.updates if turn else 0))
                    print(job, contender.name, runs[-1], file=sys.stderr, flush=True)
                    kept.write_text(json.dumps(results))
    print("| Job | Contender | Seconds an update | Times ours | Peak GiB | Our estimate |\n|---|---|---|---|---|---|")
    for job in given.jobs:
        table(job, results[job])
    print(f"\nTo measure afresh, delete {kept}.", file=sys.stderr)

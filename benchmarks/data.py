"""How data preparation scales, and how `check` compares with plain decoding. Run: python benchmarks/data.py"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from diffusion_kit import check

REPEATS = 3
JOBS = {
    "check": "from diffusion_kit import check",
    "train": "from diffusion_kit import Config, train",
}
CALLS = {
    "check": "check({data!r}, resolution=32, progress=False)",
    # One update, so nearly all of the time is checking and filling an empty cache.
    "train": "train(Config(model='practice-sd', data={data!r}, steps=1, "
    "preview_every=0, out='run', cache_dir='cache'), progress=False)",
}


def photo(rng: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    "Detail at every scale, and grain, so that it compresses about as a photo does."
    layers = [Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)).resize(size) for n in (4, 32, 256)]
    mixed = sum(weight * np.asarray(layer, np.float32) for weight, layer in zip((0.6, 0.25, 0.15), layers, strict=True))
    return Image.fromarray((mixed + rng.normal(0, 4, (*size[::-1], 1))).clip(0, 255).astype(np.uint8))


def in_new_process(job: str, data: Path) -> tuple[float, float]:
    "Seconds after the imports, and the process's peak memory in MB."
    peak = "[line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line][0]"
    call = CALLS[job].format(data=str(data))
    code = f"import time; {JOBS[job]}; t = time.time(); {call}; print(time.time() - t, {peak})"
    with tempfile.TemporaryDirectory() as folder:
        seconds, kilobytes = subprocess.check_output([sys.executable, "-W", "ignore", "-c", code], cwd=folder).split()
    return float(seconds), int(kilobytes) / 1000


def scaling(root: Path) -> None:
    rng = np.random.default_rng(0)
    for i in range(10_000):
        folder = root / ("first" if i < 1000 else "rest")
        folder.mkdir(parents=True, exist_ok=True)
        photo(rng, (128, 96)).save(folder / f"{i}.jpg")
        (folder / f"{i}.txt").write_text(f"a photo of sks heart, {i}")
    for job in JOBS:
        runs = [
            [in_new_process(job, data) for data in (root / "first", root)]
            for _ in range(REPEATS if job == "check" else 1)
        ]
        (few, few_mb), (many, many_mb) = np.median(runs, axis=0)
        print(f"{job}: 1,000 pictures {few:.2f} s, {few_mb:.0f} MB; 10,000 {many:.2f} s, {many_mb:.0f} MB", end="; ")
        print(f"time x{many / few:.1f}, memory {many_mb / few_mb - 1:+.0%}", flush=True)


def against_pillow(root: Path) -> None:
    root.mkdir()
    for i in range(16):
        photo(np.random.default_rng(i), (4032, 3024)).save(root / f"{i}.jpg", quality=92)
    paths, cores = list(root.iterdir()), os.sched_getaffinity(0)

    def plain() -> None:
        for path in paths:
            Image.open(path).load()

    def timed(action: Callable[[], object]) -> float:
        began = time.perf_counter()
        action()
        return time.perf_counter() - began

    print(f"16 JPEGs of 12 megapixels, {statistics.mean(path.stat().st_size for path in paths) / 1e6:.1f} MB each")
    for allowed in (cores, {min(cores)}):
        os.sched_setaffinity(0, allowed)
        ratios = [timed(plain) / timed(lambda: check(root, progress=False)) for _ in range(7)]
        print(f"{len(allowed)} core(s): x{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    os.sched_setaffinity(0, cores)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        against_pillow(Path(folder, "large"))
        scaling(Path(folder, "small"))

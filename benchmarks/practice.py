"""The figures behind the learning and split tests. Run: PYTHONPATH=tests python benchmarks/practice.py"""

import contextlib
import tempfile

from checks import base_pipeline, share_matched
from helpers import METHODS, distance, full, go, remember_start, saved, stock

from diffusion_kit import Config

with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    for method in METHODS:
        model = full(method).model
        runs = [go(Config(method=method, model=model, seed=seed, preview_every=0, device="cpu")) for seed in range(3)]
        before, after = share_matched(base_pipeline(model), runs[0]), [share_matched(stock(run), run) for run in runs]
        print(
            f"{method}: matched {before:.2f} before, {', '.join(f'{share:.2f}' for share in after)} after", flush=True
        )
        for precision in ("fp32", "fp16", "bf16"):
            start, settings = {}, {"steps": 12, "batch_size": 4, "precision": precision}
            whole = saved(go(full(method, **settings), remember_start(start)))
            split = saved(go(full(method, **settings, micro_batch=1)))
            print(f"{method}: split in {precision}: {distance(split, whole) / distance(whole, start):.0e}", flush=True)

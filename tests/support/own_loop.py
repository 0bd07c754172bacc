"""The first cell of own_loop.ipynb, shortened, in several arrangements. test_own_loop.py runs this on two ranks."""

import json
import sys
from pathlib import Path

from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from helpers import ROOT

CELLS = json.loads((ROOT / "nbs/train/own_loop.ipynb").read_text("utf-8"))["cells"]
SOURCE = next("".join(cell["source"]) for cell in CELLS if cell["cell_type"] == "code")

PREPARE = "unet, optimizer, loader = accelerator.prepare(pipe.unet, optimizer, loader)"
ARRANGEMENTS = {  # for two processes that accumulate twice
    "sharded": (2, {}),  # 2 + 2, then 1 and a repeated batch
    "same": (3, {PREPARE: PREPARE.replace(", loader", "")}),  # both are given 3, then 2
    "plain": (2, {"batch_sampler=dataset.batches(2, seed=0)": "batch_size=2"}),  # filled up sample by sample
}


def run_cell(out, batch_size, epochs=4, changes=(), **options):
    "Each update is one epoch of the five pictures, however it is cut. Returns the cell's names."
    source = SOURCE
    for old, new in {
        "batches(6,": f"batches({batch_size},",
        "range(1, 301)": f"range(1, {epochs + 1})",
        "Accelerator(gradient_accumulation_steps=1)": "make_accelerator()",
        '"heart-lora"': repr(out),
        "max_grad_norm=1.0": "max_grad_norm=0.01, after_update=[lambda: hooks.append(1)]",
        **dict(changes),
    }.items():
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    names = {"make_accelerator": lambda: Accelerator(**options), "hooks": []}
    exec(source, names)
    assert len(names["hooks"]) == epochs
    Path(out).mkdir(exist_ok=True)
    Path(out, "result.json").write_text(json.dumps([names["result"].loss, names["result"].grad_norm]))
    return names


if __name__ == "__main__":
    engine = sys.argv[1]
    options = {"kwargs_handlers": [InitProcessGroupKwargs(backend="gloo")], "gradient_accumulation_steps": 2}
    if engine == "ddp":
        options["cpu"] = True
    else:
        zero = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 2,
            "zero_optimization": {"stage": 2},
        }
        options["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=zero)
    for name, (batch_size, changes) in ARRANGEMENTS.items():
        names = run_cell(name, batch_size, changes=changes, **options)
        assert type(names["unet"]).__name__ == ("DistributedDataParallel" if engine == "ddp" else "DeepSpeedEngine")
        assert names["accelerator"].num_processes == 2
        options.pop("deepspeed_plugin", None)  # a process's later accelerators take the first one's

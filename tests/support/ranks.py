"""Run on each rank by test_processes.py: trains the configs of a folder, with any mishap that a name asks for."""

import gc
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from cuda_on_cpu import imitate_graphs
from helpers import OnStart, denoiser
from internals import Cache, Family

from diffusion_kit import Config, UserError, launch, train

dist.init_process_group("gloo")
rank = dist.get_rank()


def log(name):
    "Notes each call of a method, by rank."
    kind = {"write": Cache, "denoise": Family}[name]
    real = getattr(kind, name)

    def logged(self, *args, **kwargs):
        with Path(f"{path.stem}.{name}.{rank}").open("a") as file:
            print(repr(args[0] if name == "write" else args[3].seed), file=file)
        if path.stem.startswith("slow") and name == "denoise":
            time.sleep(6)
        return real(self, *args, **kwargs)

    setattr(kind, name, logged)


def really_has(trainer):
    "From the objects themselves, not from what the trainer reports."
    model, stage = trainer._learner.step, trainer.config.deepspeed
    if stage:
        engine = model._backend.engine
        assert (type(engine).__name__, engine.world_size) == ("DeepSpeedEngine", 2)
        assert int(engine.zero_optimization_stage()) == int(stage[4])
        assert bool(engine.zero_offload_optimizer()) == stage.endswith("offload")
        assert all(hasattr(p, "ds_id") == (stage == "zero3") for p in trainer.parameters.values())
    else:
        assert model._backend.averages and model._backend.processes == 2


def spoil(times):
    "The second rank's denoiser answers NaN in the first `times` attempts at update 2."

    def start(trainer):
        left = [times]

        def hook(module, inputs, output):
            if rank == 1 and trainer.step == 1 and left[0]:
                left[0] -= 1
                output.sample = output.sample * torch.nan

        denoiser(trainer).register_forward_hook(hook)

    return OnStart(start)


def impatient(trainer):
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=4))


def fail_on_second_rank(trainer):
    if rank == 1 and trainer.step == 2:
        raise KeyError("only here")


log("write")
log("denoise")
for path in sorted(Path(sys.argv[1]).glob("*.toml")):
    gc.freeze()  # for speed, as in conftest.py
    config, kind = Config.load(path), path.stem.split("-")[0]
    if kind == "nan":
        with pytest.raises(UserError, match="Update 2 .* not finite"):
            train(config, [spoil(99)], progress=False)
    elif kind == "error":
        with pytest.raises(KeyError, match="only here"):
            train(config, [fail_on_second_rank], progress=False)
    elif kind == "replayed":
        with pytest.MonkeyPatch.context() as patch:
            imitate_graphs(patch.setattr)
            train(config, [OnStart(really_has)], progress=False)
    elif kind == "launch":
        assert launch(config).state == "finished"
    else:
        stop = [lambda trainer: rank == 1 and trainer.step == 2 and trainer.stop()]
        more = {"stop": stop, "slip": [spoil(1)], "overflow": [spoil(2)], "slow": [OnStart(impatient)]}
        train(config, [OnStart(really_has), *more.get(kind, [])], progress=False)
        dist.distributed_c10d._set_pg_timeout(timedelta(minutes=10))

"""Runs on a CPU that imitates a T4."""

from cuda_on_cpu import pretend_t4
from helpers import go, status

ON_T4 = {"device": None, "steps": 3, "batch_size": 1, "preview_every": 3, "preview_steps": 1}


def check_on_t4(config, **sampling):
    with pretend_t4() as gpu:
        run = go(config)
        assert run.sample(run.config.preview_prompts[0], **sampling)
    assert not gpu.faults, gpu.faults[0]
    assert (run.state, run.config.precision, list(run.previews)) == ("finished", "fp16", [0, 3])
    assert status(run)["replays"] > 0, status(run)["notes"]
    # Another kind of call would get another kernel, and other bits.
    assert gpu.attention[True] and gpu.attention[True].keys() == gpu.attention[False].keys()
    return run

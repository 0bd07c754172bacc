"""Run by test_processes.py: groups that end straight after a gather, while gloo's threads get almost no time."""

import gc
import os
import sys
from pathlib import Path

import torch.distributed as dist
from internals import find_group


def be_a_rank(rank, meeting_point):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    dist.init_process_group("gloo", f"file://{meeting_point}", rank=rank, world_size=2)
    group = find_group("cpu")
    cores = sorted(os.sched_getaffinity(0))
    for thread in map(int, os.listdir("/proc/self/task")):
        os.sched_setaffinity(thread, {cores[rank % len(cores)]})
        if thread != os.getpid():
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
    group.gather(None)
    sys.exit()


gc.freeze()
for attempt in range(10):
    children = [os.fork() or be_a_rank(rank, Path.cwd() / f"group-{attempt}") for rank in (0, 1)]
    assert [os.waitpid(child, 0)[1] for child in children] == [0, 0]

"""What is done beside a live run, or from two threads, harms nothing."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from helpers import dataset, go, quick, stop_at
from internals import cache_contents, main

from diffusion_kit import Run
from diffusion_kit.data.dataset import ImageDataset


def test_trimming_spares_what_a_live_run_uses_and_no_more(capsys):
    go(quick(cache_dir="cache", steps=1))
    earlier = {stored.path for stored in cache_contents(Path("cache"))}
    data, left = shutil.make_archive("photos", "zip", dataset(3)), []

    def trim(trainer):
        own = {stored.path for stored in cache_contents(Path("cache"))} - earlier
        main(["cache", "--cache-dir", "cache", "--trim", "0"])
        left.append({stored.path for stored in cache_contents(Path("cache"))} == own)

    assert go(quick(model="practice-sd", data=data, cache_dir="cache", steps=2), trim).state == "finished"
    assert left == [True, True] and "A run is using this cache" in capsys.readouterr().out
    main(["cache", "--cache-dir", "cache", "--trim", "0"])
    assert not cache_contents(Path("cache"))


def test_trimming_spares_a_datasets_entries_while_it_exists():
    pictures = ImageDataset(dataset(2), 32, cache_dir="cache")
    pictures.cache("small", lambda pixels: pixels[..., :2], "corner")
    main(["cache", "--cache-dir", "cache", "--trim", "0"])
    assert "small" in pictures[0]
    del pictures
    main(["cache", "--cache-dir", "cache", "--trim", "0"])
    assert not cache_contents(Path("cache"))


def test_drawing_from_a_whole_model_writes_no_export():
    run = go(quick("dreambooth", data=dataset(2), ema=True, lr=1e-3, checkpoint_every=1), stop_at(2))
    drawn = [run.sample("a heart", step=step)[0].tobytes() for step in (1, 2, None)]
    assert not list(run.path.glob("export*")) and drawn[0] != drawn[1] == drawn[2]
    run.export()
    assert run.sample("a heart")[0].tobytes() == drawn[2]


def test_threads_that_share_a_run_leave_torch_as_it_was():
    run = go(quick(steps=2, checkpoint_every=1))
    interval, on_meta = sys.getswitchinterval(), False
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(3) as pool:
            drawings = [pool.submit(Run(run.path).sample, "a heart", step=1) for _ in range(3)]
            while not all(drawing.done() for drawing in drawings):
                on_meta |= torch.nn.Linear(1, 1).weight.is_meta
    finally:
        sys.setswitchinterval(interval)
    assert not on_meta and len({drawing.result()[0].tobytes() for drawing in drawings}) == 1


def test_another_tools_run_json_does_not_end_the_list(capsys):
    run = go(quick(out=None, steps=1))
    for number, text in enumerate(['{"format": 1, "name": "mine"}', "[1]", '{"format": "x"}']):
        Path(f"runs/{number}").mkdir()
        Path(f"runs/{number}/run.json").write_text(text)
        Path(f"runs/{number}/config.toml").write_text('method = "lora"\n')
    assert main(["runs"]) == 0
    said = capsys.readouterr().out
    assert said.count("unreadable") == 3 and run.path.name in said

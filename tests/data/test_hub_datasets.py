"""Parquet files, `datasets` objects and datasets on the hub train as the same pictures in a folder do."""

import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
from helpers import dataset, distance, go, quick, saved
from mock_hub import serving
from pyarrow import parquet

from diffusion_kit import Run, UserError, check


@pytest.fixture
def rows():
    files = sorted(dataset(3, caption="sks heart, café {}").glob("*.png"))
    pictures = [{"bytes": file.read_bytes(), "path": None} for file in files]
    return {"image": pictures, "text": [file.with_suffix(".txt").read_text() for file in files], "label": [0, 1, 2]}


def write(path, columns, part=slice(None)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table({name: values[part] for name, values in columns.items()}), path)
    return Path(path).read_bytes()


def captions(data, **options):
    return [item.caption for item in check(data, progress=False, resolution=32, **options).items]


def test_every_kind_gives_the_folders_weights(rows):
    import datasets

    write("set/data/train-00000-of-00002.parquet", rows, slice(2))
    write("set/data/train-00001-of-00002.parquet", rows, slice(2, 3))
    write("set/data/test-00000-of-00001.parquet", rows, slice(1))
    paths = {"image": sorted(map(str, Path("photos").glob("*.png"))), "text": rows["text"]}
    table = datasets.Dataset.from_dict(paths).cast_column("image", datasets.Image())
    splits = datasets.DatasetDict(train=table.shuffle(seed=0), test=table.select([0]))
    expected = saved(go(quick(data="photos", steps=2)))
    for settings in ({"data": "set"}, {"data": splits}, {"subsets": [{"data": "set/data"}]}):
        assert distance(saved(go(quick(**settings, steps=2))), expected) == 0
    assert captions(table.select([2])) == rows["text"][2:]
    for data, message in [(table.to_iterable_dataset(), "streamed"), (datasets.DatasetDict(test=table), "no train")]:
        with pytest.raises(UserError, match=message):
            check(data)


def test_a_choice_of_columns_is_asked_about(rows):
    write("two.parquet", rows | {"mask": rows["image"], "caption": ["x", None, "z"], "artist": ["a"] * 3})
    for options, message in [
        ({}, "two.parquet leaves a choice. Set `image_column` to one of: image, mask"),
        ({"image_column": "image"}, "Set `caption_column` to one of: text, caption, artist, none"),
        ({"image_column": "image", "caption_column": "label"}, "no usable column label"),
    ]:
        with pytest.raises(UserError, match=message):
            check("two.parquet", **options)
    assert captions("two.parquet", image_column="image", caption_column="caption") == ["x", None, "z"]
    assert captions("two.parquet", image_column="mask", caption_column="none") == [None] * 3
    write("raw.parquet", {"jpg": [picture["bytes"] for picture in rows["image"]], "tags": [["a", "b"]] * 3})
    assert captions("raw.parquet") == ["a, b"] * 3


def test_what_cannot_be_read_is_named(rows):
    write("held/test.parquet", rows)
    write("many/cats/train.parquet", rows), write("many/dogs/train.parquet", rows)
    write("links.parquet", {"url": ["a"], "text": ["b"]})
    Path("cut.parquet").write_bytes(Path("held/test.parquet").read_bytes()[:-20])
    for data, message in {
        "held": "no train split",
        "many": "several configurations.*cats, dogs",
        "links.parquet": "no column that could be",
        "cut.parquet": "cut.parquet is not a whole parquet file",
    }.items():
        with pytest.raises(UserError, match=message):
            check(data)
    rows["image"][1] = {"bytes": None, "path": str(Path("photos/0.png").absolute())}  # a download must not read that
    write("gap.parquet", rows)
    assert [problem.path for problem in check("gap.parquet", progress=False).errors] == ["row-000001.png"]


def test_memory_does_not_grow_with_the_rows():
    script = """
import re, sys, pathlib
from diffusion_kit import check
errors = check(sys.argv[1], progress=False).errors
print(len(errors), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    peaks = {}
    for count in (200, 1500):  # of 100 KB each, in one row group
        table = pa.table({"image": [os.urandom(10**5) for _ in range(count)]})
        parquet.write_table(table, "rows.parquet", write_batch_size=8, use_dictionary=False)
        found, peaks[count] = map(int, subprocess.check_output([sys.executable, "-c", script, "rows.parquet"]).split())
        assert found == count
    assert peaks[1500] - peaks[200] < 20_000


TRAIN = """
from diffusion_kit import Config, UserError, train

config = Config(model="practice-sd", data="hf://datasets/owner/photos", steps=3, preview_every=0, device="cpu")
print(train(config, [lambda trainer: trainer.stop()], progress=False).path)
"""
OTHERS = """
from diffusion_kit import check

print(len(check("hf://datasets/owner/photos@main", progress=False).items))
try:
    check("hf://datasets/owner/missing")
except UserError as error:
    print(error)
"""


@pytest.mark.slow
def test_a_run_stays_with_the_commit_that_it_began_on(rows):
    with serving() as hub:
        first = {"data/train.parquet": write("a.parquet", rows), "data/test.parquet": b"", "example.png": b""}
        hub.commits["a" * 40] = first
        run = Run(hub.run(TRAIN).strip())
        assert run.config.data == f"hf://datasets/owner/photos@{'a' * 40}" and set(hub.fetched) == {
            "data/train.parquet"
        }

        hub.commits["b" * 40] = {"0.png": rows["image"][0]["bytes"], "0.txt": b"a plain folder"}
        path, count, refusal = hub.run(TRAIN + OTHERS).splitlines()
        assert (Path(path), run.step, count) == (run.path, 2, "1") and "hf auth login" in refusal
        assert hub.run(TRAIN, HF_HUB_OFFLINE="1").strip() == str(run.path) and run.state == "finished"

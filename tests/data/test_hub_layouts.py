"""Each layout that the hub documents gives the rows and captions that `datasets` reads from it."""

import io
import json
import tarfile
from hashlib import sha256
from pathlib import Path

import datasets
import pyarrow as pa
import pytest
from helpers import clip, picture
from internals import hub_dataset
from pyarrow import csv, parquet

from diffusion_kit import check

CARD = "---\nlicense: mit\n{}---\n![](assets/banner.png)\n"


def content(number, kind):
    if kind == "video":
        return clip(f"scratch/{number}.mp4", range(number, number + 9), rate=8).read_bytes()
    picture(number).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def put(name, data):
    (path := Path("set", name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def texts(numbers):
    return {"text": [f"a toy, number {n}" for n in numbers], "long": [f"a toy at sea, {n}" for n in numbers]}


def folder(kind, metadata):
    for split, numbers in {"train": [0, 1], "test": [2]}.items():
        names = [f"inner/{n}.{'png' if kind == 'image' else 'mp4'}" for n in numbers]
        for name, number in zip(names, numbers, strict=True):
            put(f"{split}/{name}", content(number, kind))
        table = pa.table({"file_name": names} | texts(numbers))
        path = put(f"{split}/metadata.{metadata}", "\n".join(map(json.dumps, table.to_pylist())))
        {"csv": csv.write_csv, "parquet": parquet.write_table}.get(metadata, lambda *_: None)(table, path)


def tables(kind, *names):
    for index, name in enumerate(names):
        numbers = [2 * index, 2 * index + 1]
        files = [{"bytes": content(number, kind), "path": None} for number in numbers]
        parquet.write_table(pa.table({kind: files} | texts(numbers)), put(name, b""))


def shards(kind):
    for index, name in enumerate(["train/00000.tar", "train/00001.tar", "test/00000.tar"]):
        with tarfile.open(put(name, b""), "w") as shard:
            record = {key: values[0] for key, values in texts([index]).items()}
            files = {
                "png": content(index, kind),
                "txt": record.pop("text").encode(),
                "json": json.dumps(record).encode(),
            }
            for suffix, data in files.items():
                (member := tarfile.TarInfo(f"{index}.{suffix}")).size = len(data)
                shard.addfile(member, io.BytesIO(data))


def with_configs(kind):
    tables(kind, "big/a.parquet", "small/a.parquet", "small/b.parquet")
    files = "[{split: train, path: small/a.*}, {split: test, path: small/b.*}]"
    configs = f"[{{config_name: big, data_dir: big}}, {{config_name: small, default: true, data_files: {files}}}]"
    put("README.md", CARD.format(f"configs: {configs}\n"))


def saved_to_disk(kind):
    tables(kind, "train.parquet", "test.parquet")
    datasets.load_dataset(str(Path("set").rename("loose")), cache_dir="cache").save_to_disk("set")


LAYOUTS = {
    **{f"image folder, {end}": ("image", folder, end) for end in ("csv", "jsonl", "parquet")},
    "video folder": ("video", folder, "jsonl"),
    "sharded": ("image", tables, *(f"data/{split}-00000-of-00001.parquet" for split in ("train", "test", "extra"))),
    "split by folder": ("image", tables, "train/0.parquet", "train/1.parquet", "validation/0.parquet"),
    "split by name": ("image", tables, "bus.parquet", "steam-train.parquet", "latest.parquet"),
    "no splits": ("image", tables, "trains.parquet", "contest.parquet"),
    "videos in parquet": ("video", tables, "train.parquet"),
    "webdataset": ("image", shards),
    "configs": ("image", with_configs),
    "save_to_disk": ("image", saved_to_disk),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_rows_and_captions_are_the_librarys(layout):
    kind, make, *arguments = LAYOUTS[layout]
    make(kind, *arguments)
    theirs = (
        datasets.load_from_disk("set") if make is saved_to_disk else datasets.load_dataset("set", cache_dir="cache")
    )
    if not Path("set/README.md").exists():
        put("README.md", CARD.format(""))
    put("assets/banner.png", content(99, "image"))

    expected = {None: [], "long": []}
    for row in theirs["train"].data.to_pylist():
        file = row.get(kind) or row["png"]
        digest = sha256(file["bytes"] or Path(file["path"]).read_bytes()).hexdigest()
        expected[None].append((digest, row.get("text") or row["txt"]))
        expected["long"].append((digest, row.get("json", row)["long"]))
    for column, rows in expected.items():
        report = check("set", caption_column=column, resolution=32, frames=9 if kind == "video" else None)
        ours = [(sha256(Path(item.picture).read_bytes()).hexdigest(), item.caption) for item in report.items]
        assert sorted(ours) == sorted(rows) and rows and not report.errors
        assert "assets/banner.png" in [problem.path for problem in report.problems]


def test_a_list_of_captions_is_a_choice():
    captions = ["a red kite over a field", "a kite in the sky"]
    parquet.write_table(pa.table({"image": [content(0, "image")], "text": [captions]}), "rows.parquet")
    put("a.png", content(0, "image")), put("metadata.jsonl", json.dumps({"file_name": "a.png", "text": captions}))
    for data in ("rows.parquet", "set"):
        assert [item.choices for item in check(data, resolution=32).items] == [tuple(captions)]


@pytest.mark.parametrize(("lies", "listed"), [("a.png", "images/a.png"), ("images/a.png", "a.png")])
def test_paths_may_be_one_folder_off(lies, listed):
    put(lies, content(0, "image")), put("metadata.csv", f"file_name,text\n{listed},a kite")
    assert [item.caption for item in check("set", resolution=32).items] == ["a kite"]


@pytest.mark.parametrize(("typed", "revision"), [("refs/convert/parquet",) * 2, ("my%2Fbranch", "my/branch")])
def test_a_revision_may_have_slashes(typed, revision):
    dataset = hub_dataset(f"hf://datasets/owner/name@{typed}/default")
    assert dataset == ("owner/name", revision, "default") == hub_dataset(str(dataset))

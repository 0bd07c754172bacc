"""Any one file is damaged, or any one write fails, and no weight and no file of the user's is lost."""

import errno
import os
import random
import shutil
import subprocess
import sys
import warnings
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from helpers import dataset, distance, go, quick, saved, stop_at, without_time
from internals import RunFolder, Status, cache, files
from PIL import Image
from safetensors.torch import load_file

from diffusion_kit import Run, UserError

MINE = {
    "export/notes.txt": b"my own notes",
    "export/README.md": b"my own card",
    "exports/step-000002/more.txt": b"more",
}
SMALL = {"model": "practice-sd", "rank": 1, "targets": ["to_q"], "batch_size": 1, "preview_steps": 1}
CONFIG = quick(**SMALL, steps=2, checkpoint_every=1, preview_every=1, preview_prompts=["a"], out="run")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    "A finished run with files of the user's in it, and the same run two updates further on."
    folder = tmp_path_factory.mktemp("made")
    config = CONFIG.replace(cache_dir=folder / "cache")
    run, further = go(config.replace(out=folder / "run")), go(config.replace(out=folder / "further", steps=4))
    run.archive(), run.export(1), run.export(2)
    for name, content in MINE.items():
        (run.path / name).write_bytes(content)
    return config, run, further


def carry_on(config):
    run = go(config.replace(steps=4))
    run.archive(), run.export(2), run.export(3)
    return run


def check_nothing_is_lost(run, made, damaged=None):
    _, original, further = made
    logged = slice(2 if damaged == "metrics.jsonl" else 0, None)
    assert distance(saved(run), saved(further)) == 0 and [line["step"] for line in run.metrics] == [1, 2, 3, 4]
    assert without_time(run.metrics[logged]) == without_time(further.metrics[logged])
    for step in (1, 2):
        assert distance(load_file(run.export(step)), load_file(original.export(step))) == 0
    kept = {path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    assert all(content in kept for name, content in MINE.items() if name != damaged)
    assert run.kept_steps == [1, 2, 3, 4] and not list(run.path.rglob(".partial*")) + list(run.path.rglob(".replaced*"))
    assert not [
        path.name
        for path in (run.path / "exports").glob("step-*")
        if path.name[5:] not in ("000001", "000002", "000003")
    ]


RECORDS = ("run.json", "config.toml")  # which have a test of their own
DAMAGE = {
    "emptied": lambda content, draw: b"",
    "torn": lambda content, draw: content[: draw.randrange(len(content) - 1)],
    "zeroed": lambda content, draw: content[: draw.randrange(len(content) - 1)].ljust(len(content), b"\0"),
}


@pytest.mark.slow
def test_any_one_file_may_be_damaged(made, subtests):
    config, original, _ = made
    draw = random.Random(0)
    names = sorted(
        path.relative_to(original.path) for path in original.path.rglob("*") if path.is_file() and path.stat().st_size
    )
    assert len(names) > 40
    for name in (name for name in names if name.name not in RECORDS):
        kind = draw.choice(list(DAMAGE))
        with subtests.test(f"{name} {kind}"):
            shutil.rmtree("run", ignore_errors=True)
            shutil.copytree(original.path, "run")
            Path("run", name).write_bytes(DAMAGE[kind](Path("run", name).read_bytes(), draw))
            assert Run("run").step == 2 and "from_pretrained" in Run("run").load_code()
            check_nothing_is_lost(carry_on(config), made, damaged=name.as_posix())


class Writes:
    "Counts what changes the run's folder, and fails from one such call on, until the disk is `mended`."

    EVENTS = ("os.rename", "os.mkdir", "shutil.copyfile", "open")

    def __init__(self):
        self.count, self.failing = 0, None
        sys.addaudithook(self.hook)  # for good, so it does nothing unless asked

    def hook(self, event, arguments):
        if self.failing is not None and event in self.EVENTS and f"{Path.cwd()}/run/" in str(arguments[0]):
            if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
                return
            self.count += 1
            if self.count in self.failing:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    @contextmanager
    def failing_at(self, calls):
        self.count, self.failing = 0, calls
        try:
            yield
        finally:
            self.failing = None


@pytest.mark.slow
def test_any_one_write_may_fail(made, subtests, monkeypatch):
    monkeypatch.setattr(files, "RETRY_WAITS", ())
    config, original, _ = made
    writes, draw = Writes(), random.Random(0)
    shutil.copytree(original.path, "run")
    with writes.failing_at(()):
        carry_on(config)
    for call in sorted(draw.sample(range(1, writes.count), 40)):
        calls = draw.choice([range(call, call + 1), range(call, 10**6)])  # a slip, or a disk that stays full
        with subtests.test(str(calls)):
            shutil.rmtree("run")
            shutil.copytree(original.path, "run")
            try:
                with writes.failing_at(calls):
                    carry_on(config)
            except UserError as error:
                assert "disk is full" in str(error)
            check_nothing_is_lost(carry_on(config), made)


def test_the_only_checkpoint_outlives_its_torn_log():
    run = go(CONFIG.replace(keep_checkpoints=1))
    (run.path / "metrics.jsonl").write_text("")
    steps = []
    go(CONFIG.replace(keep_checkpoints=1, steps=3), lambda trainer: steps.append(trainer.step))
    assert steps == [3]


def test_previewed_weights_outlive_the_only_checkpoint():
    config = CONFIG.replace(keep_checkpoints=1, steps=4)
    run = go(config, stop_at(3))
    second = load_file(run.export(2))
    shutil.rmtree(run.path / "exports")
    (run.path / "checkpoints/step-000003/checkpoint.json").write_text("")
    with pytest.warns(UserWarning, match="checkpoint.json"):
        go(config, stop_at(1))
    assert distance(load_file(run.path / "exports/preview-step-000002/pytorch_lora_weights.safetensors"), second) == 0


@pytest.mark.parametrize("name", ["export.json", "pytorch_lora_weights.safetensors"])
def test_a_torn_export_with_no_checkpoint_is_named_and_made_from_a_preview(name):
    run = go(CONFIG)
    weights = saved(run)
    shutil.rmtree(run.path / "checkpoints")
    (run.path / "export" / name).write_text("")
    with pytest.warns(UserWarning, match=f"{name} is missing or damaged"):
        assert distance(load_file(run.export()), weights) == 0
    shutil.rmtree(run.path / "previews"), shutil.rmtree(run.path / "exports")
    with pytest.raises(UserError, match=f"{name} is missing or damaged"):
        run.export()


def test_a_mended_export_is_the_one_that_is_kept():
    config = quick("dreambooth", data=dataset(1), steps=1, keep_checkpoints=1)
    run = go(config)
    for name in ("unet/diffusion_pytorch_model.safetensors", "model_index.json"):
        os.truncate(run.export() / name, 100)
        go(config)
    good = load_file(run.export() / "unet/diffusion_pytorch_model.safetensors")
    go(config.replace(steps=2))
    assert distance(load_file(run.export(1) / "unet/diffusion_pytorch_model.safetensors"), good) == 0


@pytest.mark.parametrize("name", RECORDS)
def test_a_torn_record_is_named_with_a_way_out_that_works(name):
    config = quick()
    straight, run = go(config.replace(out="straight")), go(config, stop_at(2))
    whole, draw = (run.path / name).read_bytes(), random.Random(0)
    for damage in [*DAMAGE.values()] * 10:
        (run.path / name).write_bytes(damage(whole, draw))
        with pytest.raises(UserError, match=f"(?s){name}.*`start_from`"):
            go(config)
    assert distance(saved(go(config.replace(start_from=run.path, out="next"))), saved(straight)) == 0


def test_a_folder_survives_when_its_last_rename_fails(monkeypatch):
    def fill(text):
        return lambda new: (new / "a").write_text(text)

    records = ["config.toml", "run.json"]
    for name in records:
        Path(name).touch()
    files.write_folder(Path("kept"), fill("old"))
    rename = Path.rename
    with monkeypatch.context() as patch, pytest.raises(OSError, match="gone"):
        patch.setattr(
            Path, "rename", lambda self, to: rename(self, to) if Path(to).name != "kept" else Path("gone").stat()
        )
        files.write_folder(Path("kept"), fill("new"))
    files.remove_unfinished(Path())
    assert Path("kept/a").read_text() == "old" and set(os.listdir()) == {"kept", *records}


def test_a_failed_archive_leaves_the_earlier_zip(monkeypatch):
    monkeypatch.setattr(files, "RETRY_WAITS", ())
    run = go(quick(steps=1))
    path = run.archive()
    with monkeypatch.context() as patch, pytest.raises(UserError):
        patch.setattr(zipfile.ZipFile, "write", lambda *_: Path("gone").stat())
        run.archive()
    assert "README.md" in zipfile.ZipFile(path).namelist()


def test_only_a_dead_writers_leftovers_are_swept():
    script = "from pathlib import Path; from diffusion_kit.utils import files; import os\n"
    subprocess.run(
        [sys.executable, "-c", script + "files.write_folder(Path('a'), lambda new: os._exit(0))"], check=True
    )
    [dead] = Path().glob(".partial*")
    files.write_folder(Path("b"), lambda new: files.remove_unfinished(Path()))
    assert not dead.exists() and os.listdir() == ["b"]


def test_a_mask_that_is_edited_in_mid_run_poisons_nothing(monkeypatch):
    def mask(box):
        picture = Image.new("L", (32, 32))
        picture.paste(255, box)
        picture.save("photos/0-masklabel.png")

    monkeypatch.setattr(cache, "MEMORY_BYTES", 0)
    config = quick(data=dataset(1), masked_loss=True, batch_size=1, cache_dir="cache")
    mask((0, 0, 16, 32))
    right = go(config)
    with pytest.raises(UserError, match="Its mask was changed"):
        go(config.replace(out="edited"), lambda trainer: (mask((16, 0, 32, 32)), shutil.rmtree("cache", True)))
    mask((0, 0, 16, 32))
    assert distance(saved(go(config.replace(out="later"))), saved(right)) == 0


def test_a_zip_whose_cache_has_gone_says_so(monkeypatch):
    monkeypatch.setattr(cache, "MEMORY_BYTES", 0)
    config = quick(data=shutil.make_archive("photos", "zip", dataset(3)), cache_dir="cache")
    with pytest.raises(UserError, match="gone from the cache"):
        go(config, lambda trainer: shutil.rmtree("cache", True))
    assert go(config).state == "finished"


def test_a_watcher_never_ends_a_run():
    def break_it(trainer):
        with suppress(OSError):
            Path("run/previews/step-000001/00.png").write_bytes(b"no picture")

    with pytest.warns(UserWarning, match="TensorBoard could not write"):
        assert go(CONFIG.replace(tensorboard=True), break_it).state == "finished"
    status = Status(RunFolder("run"))
    status.watcher = lambda progress: 1 / 0
    with warnings.catch_warnings(record=True, action="always") as said:
        status.report("a"), status.report("b")
    assert len(said) == 1


def test_previews_are_listed_in_the_prompts_order():
    run = go(CONFIG)
    for index in range(1, 102):
        shutil.copy(run.previews[2][0], run.path / f"previews/step-000002/{index:02d}.png")
    assert [int(path.stem) for path in run.previews[2]] == list(range(102))

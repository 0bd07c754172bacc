"""Saving and sharing lose no file of the user's, and give nothing private away."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, checksum, clips, dataset, go, quick
from internals import main, nearly_copied, train_and_watch
from mock_hub import serving
from PIL import Image, ImageOps
from safetensors import safe_open

from diffusion_kit import Run, UserError, check, practice_path

pytestmark = pytest.mark.filterwarnings("ignore")
SMALL = {"model": "practice-sd", "steps": 1, "batch_size": 1}


def zipped(run):
    path = run.archive()
    with zipfile.ZipFile(path) as archive:
        return {path.name: archive.comment} | {name: archive.read(name) for name in archive.namelist()}


def push(hub, run, options=""):
    attempt = f"Run({str(run.path)!r}).push_to_hub('me/toy'{options})"
    script = f"from diffusion_kit import *\ntry: {attempt}\nexcept UserError as error: print(error)"
    return hub.run(script, HF_TOKEN="hf_write")


@pytest.mark.parametrize(("method", "more"), [("lora", {"token_lr": 0.01}), ("dreambooth", {})])
def test_no_canary_gets_out(method, more):
    model = shutil.copytree(practice_path("practice-sd"), "canary-model")
    data = dataset(3, "canary-photos", caption="sks heart waits at canary street {}")
    (data / "2.png").rename(data / "canary.png")
    edits = {"captions": {"canary.png": "sks heart waits for canary"}, "exclude": ["1.png"]}
    config = quick(method, **SMALL | {"model": model}, data=data, resolution=32, preview_every=1, **edits, **more)
    config = config.replace(out="canary-run", name="canary-name")
    go(config)
    run = go(config.replace(name="mika"))
    for folder in filter(Path.is_dir, [run.path / "export", *run.path.glob("export/*")]):
        (folder / "canary.json").write_text('"canary"')
    Path("saved").mkdir()
    run.save("saved")
    files = zipped(run) | {file.name: file.read_bytes() for file in Path("saved").iterdir()}
    files |= {"export": (run.path / "export/README.md").read_bytes()}
    if method == "lora":
        files |= {(merged := run.merge()).name: merged.read_bytes()}
        with serving() as hub:
            assert not push(hub, run)
            files |= {f"hub/{name}": content for name, content in hub.models["me/toy"]["files"].items()}
    assert "previews/00.png" in files and b"mika" in files["README.md"]
    assert [
        name for name, content in files.items() if b"canary" in name.encode() + content or b"waits" in content
    ] == []


def test_a_run_is_not_named_after_its_folder():
    run = train_and_watch(quick(**SMALL, out=None, data=dataset(1, "canary", caption="a dog")))
    assert not [name for name, content in zipped(run).items() if b"canary" in name.encode() + content]


def test_what_an_older_export_gave_away_is_not_passed_on():
    run = Run(shutil.copytree(ROOT / "tests/formats/3-lora", "stored"))
    assert b"blue background" in run.export().read_bytes()
    assert not any(b"blue background" in content for content in [*zipped(run).values(), run.save("a").read_bytes()])


def test_a_header_has_the_settings_under_the_documented_key():
    with safe_open(go(quick(**SMALL, rank=2)).export(), "pt") as file:
        assert json.loads(file.metadata()["diffusion_kit.settings"])["rank"] == 2


def test_a_card_shows_neither_the_users_frames_nor_near_copies():
    model = Path(shutil.copytree(practice_path("untrained-wan"), "wan"))
    index = json.loads((model / "model_index.json").read_text())
    (model / "model_index.json").write_text(json.dumps(index | {"expand_timesteps": True}))
    video = clips() | {"frames": 9, "max_sequence_length": 16, "first_frame": True}
    run = go(quick(model=model, steps=1, batch_size=1, preview_every=1, **video))
    assert run.previews[1] and not list(run.path.glob("export/previews/*"))

    config = quick(**SMALL, lr=1e-9, preview_every=1, preview_prompts=["a red circle", "a blue square"])
    Path("own").mkdir()
    ImageOps.mirror(Image.open(go(config).previews[1][0])).save("own/a.jpg")
    run = go(config.replace(data="own", prompt="a toy", out="copying"))
    assert [path.name for path in run.path.glob("export/previews/*")] == ["01.png"]


@pytest.mark.parametrize(("index", "darker"), [(0, 8), (-1, 8), (-1, 40)])
def test_a_near_copy_is_told_from_the_same_subject_elsewhere(index, darker):
    others = check(practice_path("practice-subject"), progress=False).items
    first = others.pop(index)
    picture = Image.open(first.picture).resize((100, 100)).point(lambda value: value - darker)
    assert nearly_copied(picture, [*others, first]) is first and not nearly_copied(picture, others)


def test_save_replaces_only_what_the_same_run_wrote(capsys):
    first, second = go(quick(**SMALL)), go(quick(**SMALL, seed=1, token_lr=0.01))
    before = checksum(first.save("a.safetensors"))
    assert checksum(first.save("a.safetensors", dtype="fp16")) != before
    with pytest.raises(UserError, match="overwrite=True"):
        second.save("a.safetensors")
    Path("b_embedding.safetensors").write_text("mine")
    assert main(["export", str(second.path), "--out", "b"]) == 2 and "b_embedding" in capsys.readouterr().err
    assert not Path("b.safetensors").exists() and Path("b_embedding.safetensors").read_text() == "mine"
    assert main(["export", str(second.path), "--out", "b", "--overwrite"]) == 0


def test_a_name_that_we_make_up_replaces_nothing():
    run = go(quick(**SMALL))
    for write in (run.archive, run.merge):
        assert (path := write()) == write()
        path.write_text("mine")
        assert write() != path and path.read_text() == "mine"


def test_save_never_replaces_an_input():
    start = go(quick(**SMALL)).save("start.safetensors")
    model = Path(shutil.copytree(practice_path("practice-sd"), "model"))
    run = go(quick(**SMALL | {"model": model}, data="practice-subject", init_lora=start))
    Path("link.safetensors").symlink_to(start)
    for path in (start, "link.safetensors", next(model.glob("unet/*.safetensors"))):
        with pytest.raises(UserError, match="trained from"):
            run.save(path, overwrite=True)


def test_publishing_replaces_only_what_the_same_run_uploaded():
    config = quick(**SMALL, name="old")
    run, other = go(config), go(quick(**SMALL, seed=1))
    with serving() as hub:
        assert not push(hub, run) and not push(hub, go(config.replace(name="new")))
        files = hub.models["me/toy"]["files"]
        assert "new.safetensors" in files and "old.safetensors" not in files
        files["README.md"] = b"written on the hub"
        before = dict(files)
        assert "README.md" in push(hub, run) and "overwrite=True" in push(hub, other) and files == before
        assert not push(hub, other, ", overwrite=True") and files["README.md"] != before["README.md"]

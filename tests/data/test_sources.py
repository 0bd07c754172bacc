"""Folders, zips and lists; what `check` finds; and the limits."""

import os
import shutil
import zipfile
from pathlib import Path

import pytest
from helpers import assert_identical, dataset, go, picture, quick
from PIL import Image

from diffusion_kit import UserError, check


def make(*names, root="data"):
    for i, name in enumerate(names):
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".txt"):
            path.write_text(f"caption {i}")
        else:
            picture(i).save(path, "PNG")
    return root


def checked(data, **options):
    return check(data, **{"resolution": 32, "prompt": "given", "progress": False} | options)


def found(data):
    return {item.path: (item.caption, item.repeats) for item in checked(data, prompt=None).items}


@pytest.mark.parametrize("zipped", [False, True])
def test_litter_hidden_folders_and_masks_are_never_pictures(zipped):
    litter = [".DS_Store", "._a.png", "Thumbs.db", "__MACOSX/a.png", ".ipynb_checkpoints/a.png", "x/.trash/b.png"]
    litter += [
        "@eaDir/a.png",
        "$RECYCLE.BIN/a.png",
        "a.png:Zone.Identifier",
        "a.png~",
        "b.png.crdownload",
        "a-MaskLabel.PNG",
    ]
    data = make("a.png", "x/y/z/deep.png", *litter, root=".hidden parent/data")
    report = checked(shutil.make_archive("data", "zip", data) if zipped else data)
    assert [item.path for item in report.items] == ["a.png", "x/y/z/deep.png"] and not report.problems


def test_kohya_folders():
    make(
        "img/10_sks dog/a.png",
        "img/10_sks dog/b.png",
        "img/10_sks dog/b.txt",
        "2_cat/sub/c.png",
        "2024_trip/d.png",
        "01_02/e.png",
    )
    assert found("data") == {
        "img/10_sks dog/a.png": ("sks dog", 10),
        "img/10_sks dog/b.png": ("caption 2", 10),
        "2_cat/sub/c.png": ("cat", 2),
        "2024_trip/d.png": (None, 1),
        "01_02/e.png": (None, 1),
    }
    assert found("data/2_cat") == {"sub/c.png": ("cat", 2)}


def test_other_folders_names_are_no_captions():
    assert found(make("100_FUJI/a.png", root="DCIM")) == {"100_FUJI/a.png": (None, 1)}
    problems = checked(make("img/9_sks dog/a.png", "reg/1_dog/b.png", ".c.png.icloud")).problems
    assert [problem.path for problem in problems] == ["c.png", "reg"]


def test_a_list_made_by_a_glob_has_no_litter():
    make("a.png", ".ipynb_checkpoints/a-checkpoint.png", root=".hidden parent")
    assert list(found(list(Path(".hidden parent").rglob("*.png")))) == [".hidden parent/a.png"]


def test_a_run_on_paths_with_captions_resumes_from_its_own_config():
    run = go(quick(data=[(Path(make("a.png"), "a.png"), "its own")], steps=1))
    assert go(run.config.replace(steps=2)).step == 2


def test_names_that_differ_only_in_case_keep_their_own_captions():
    assert found(make("a.png", "a.txt", "A.png", "A.txt")) == {"a.png": ("caption 1", 1), "A.png": ("caption 3", 1)}


def test_metadata_in_a_subfolder_is_relative_to_it():
    make("a.png", "train/a.png", "b.png", "c.png")
    absolute = Path("data/c.png").absolute()
    Path("data/train/metadata.csv").write_text(f"file_name,text\na.png,inner\n../b.png,up\n{absolute},whole\n")
    assert found("data") == {"a.png": (None, 1), "train/a.png": ("inner", 1), "b.png": ("up", 1), "c.png": ("whole", 1)}


def test_links_pipes_and_loops():
    make("a.png")
    make("b.png", root="other")
    Path("data/linked").symlink_to("../other")
    Path("data/loop").symlink_to(".")
    Path("data/gone.png").symlink_to("nowhere.png")
    Path("data/self.png").symlink_to("self.png")
    os.mkfifo("data/pipe.png")
    report = checked("data")
    assert [item.path for item in report.items] == ["a.png", "linked/b.png"]
    assert [problem.path for problem in report.errors] == ["gone.png", "self.png"]


def test_a_list_of_paths_images_and_pairs():
    make("a.png", "a.txt", "b.png")
    data = [Path("data/a.png"), "data/b.png", picture(7), (picture(8), "its own"), ("data/a.png", "another")]
    assert [item.caption for item in checked(data).items] == ["caption 1", None, None, "its own", "another"]
    config = quick(data=data[:4], prompt="a heart", steps=2)
    go(config.replace(steps=1))
    assert_identical(go(config), go(config.replace(data=data[3::-1], out="reversed")))
    with pytest.raises(UserError, match=r"data\[0\] is a int"):
        checked([3])


def test_the_warnings():
    dataset(3, "data", [(256, 256)])
    shutil.copy("data/0.png", "data/copy.png")
    Image.open("data/1.png").resize((200, 200)).save("data/smaller.jpg", quality=92)
    picture(5, (100, 100)).save("data/tiny.png")
    picture(6).save("data/raw.dng", "TIFF")
    Path("data/lost.txt").write_text("no picture")
    Path("data/2.txt").write_text("word " * 80)
    report = checked("data", resolution=256)
    said = "\n".join(map(str, report.problems))
    for expected in [
        "copy.png: It looks like a duplicate of 0.png",
        "smaller.jpg: It looks like a duplicate of 1.png",
        "tiny.png: It is 100×100, far smaller",
        "tiny.png: It has no caption",
        "lost.txt: This caption has no picture",
        "raw.dng: It is left out",
        "2.png: Its caption is longer",
    ]:
        assert expected in said
    assert not report.errors and len(report.problems) == 9


def test_all_bad_files_are_named_before_any_model_loads(loads):
    dataset(2)
    good = go(quick(data="photos"))
    loads.clear()
    for i in range(20):
        Path(f"photos/bad{i}.jpg").write_bytes(b"not a picture" * i)
    with pytest.raises(UserError, match="skip_bad") as refusal:
        go(quick(data="photos", out="refused"))
    assert all(f"bad{i}.jpg" in str(refusal.value) for i in range(20)) and not loads and not Path("refused").exists()
    with pytest.warns(UserWarning) as said:
        skipped = go(quick(data="photos", skip_bad=True))
    assert (
        "Left out: bad0.jpg" in str(said[0].message)
        and len((skipped.path / "data-warnings.txt").read_text().splitlines()) == 20
    )
    assert_identical(skipped, good)


def test_training_writes_nothing_to_its_source():
    def state():
        return {path: path.stat().st_mtime_ns for path in [Path("source"), *Path("source").rglob("*")]}

    shutil.make_archive("source/zipped", "zip", dataset(2, "source/photos"))
    before = state()
    for data in ("source/photos", "source/zipped.zip"):
        go(quick("dreambooth", data=data, steps=1, preview_every=1, class_prompt="a heart", class_images=1))
    assert state() == before


def test_a_run_inside_the_data_is_not_data():
    config = quick(data=dataset(2), out="photos/run", steps=1, preview_every=1)
    go(config)
    assert go(config.replace(steps=2)).step == 2


def zip_of(entries, **changes):
    with zipfile.ZipFile("data.zip", "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
        for name, value in changes.items():  # only in the index
            setattr(archive.filelist[0], name, value)
    return "data.zip"


@pytest.mark.parametrize("name", ["../a.png", "x/../../a.png", "/a.png", "..\\a.png", "C:\\a.png"])
def test_a_zip_entry_that_leads_outside_is_refused(name, tmp_path):
    with pytest.raises(UserError, match="leads outside"):
        checked(zip_of({"good.txt": "x", name: "x"}))
    assert os.listdir(tmp_path) == ["data.zip"]


def test_other_zips_that_are_refused(tmp_path):
    with pytest.raises(UserError, match="unpacks to .* GB free"):
        checked(zip_of({"a.png": "x"}, file_size=2**55))
    with pytest.raises(UserError, match="password"):
        checked(zip_of({"a.png": "x"}, flag_bits=1))
    with pytest.raises(UserError, match="both a file and a folder"):
        checked(zip_of({"a": "x", "a/b.png": "x"}))
    os.truncate("data.zip", 40)
    with pytest.raises(UserError, match="not a whole zip"):
        checked("data.zip")
    assert not list(tmp_path.rglob("*.png"))


def test_a_damaged_entry_is_named_each_time_and_a_damaged_copy_is_unpacked_again():
    content = Path(make("a.png"), "a.png").read_bytes()
    zip_of({"bad.png": content, "good.png": content}, CRC=1)
    for _ in range(2):
        report = checked("data.zip")
        assert [problem.path for problem in report.errors] == ["bad.png"] and len(report.items) == 1
    Path(checked(zip_of({"good.png": content})).items[0].picture).write_bytes(bytes(len(content)))
    assert not checked("data.zip").errors


def test_a_link_in_a_zip_is_not_followed():
    target = str(Path(make("a.png"), "a.png").absolute())
    assert not checked(zip_of({"link.png": target}, external_attr=0o120777 << 16)).items


def test_a_zip_from_macos_keeps_its_accents():
    zip_of({"cafXX.png": Path(make("a.png"), "a.png").read_bytes()})
    Path("data.zip").write_bytes(Path("data.zip").read_bytes().replace(b"cafXX", "café".encode()))
    assert list(found("data.zip")) == ["café.png"]


def test_too_many_files_are_refused(monkeypatch):
    monkeypatch.setattr("diffusion_kit.data.files.MAX_FILES", 3)
    assert len(found(make("a.png", "b.png", "c.png"))) == 3
    for data in (make("d.png"), shutil.make_archive("data", "zip", "data")):
        with pytest.raises(UserError, match="more than 3 files"):
            checked(data)

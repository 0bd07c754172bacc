"""The captioner, with a real vision-language model. It is downloaded, so this runs in a process that may go online."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import cli
from internals import SMALL_CAPTION_MODEL
from PIL import Image, ImageDraw

from diffusion_kit import UserError, caption


@pytest.mark.slow
def test_it_writes_what_is_missing_and_replaces_nothing(online):
    Path("photos").mkdir()
    for name in ("red.png", "blue.png", "mine.png"):
        picture = Image.new("RGB", (256, 256), "white")
        ImageDraw.Draw(picture).ellipse((40, 40, 216, 216), "red" if name == "red.png" else "blue")
        picture.save(f"photos/{name}")
    Path("5_sks ball").mkdir()
    shutil.copy("photos/red.png", "5_sks ball")
    Path("photos/mine.caption").write_text("my own words")
    Path("photos/broken.jpg").write_bytes(b"no picture")
    done = cli("caption", "photos", "--model", SMALL_CAPTION_MODEL, "--trigger", "ohwx", env=online)
    assert done.returncode == 0 and "Wrote 2 captions" in done.stdout and "broken.jpg" in done.stderr, done.stderr
    texts = {path.stem: path.read_text() for path in Path("photos").glob("*.txt")}
    assert texts.keys() == {"red", "blue"} and all(
        text.startswith("ohwx, ") and name in text for name, text in texts.items()
    )
    Path("photos/broken.jpg").unlink()
    assert caption("photos", model="no/model-is-needed") == {}
    assert cli("caption", "5_sks ball", env=online).returncode == 0  # with the default model
    assert Path("5_sks ball/red.txt").read_text().startswith("sks ball, ")


def test_what_cannot_be_captioned_says_why():
    Path("photos").mkdir()
    with pytest.raises(UserError, match="no pictures"):
        caption("photos")
    Image.new("RGB", (8, 8)).save("photos/a.png")
    with pytest.raises(UserError, match="unpack it"):
        caption(shutil.make_archive("photos", "zip", "photos"))
    with pytest.raises(UserError, match="Could not load the captioning model"):
        caption("photos", model="photos")
    assert os.listdir("photos") == ["a.png"]

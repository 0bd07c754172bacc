"""Every file of a folder is used, or is named with the reason."""

import tempfile
from pathlib import Path

from helpers import clip, picture
from hypothesis import given
from hypothesis import strategies as st

from diffusion_kit import check

FOLDERS = ["", "sub/", "samples/", "mask/", "train/", "test/", "3_sks toy/"]
ENDINGS = [".png", ".jpg", "", "-masklabel.png", "_depth.png", ".mp4", ".avi", ".txt", ".json", ".npz", ".dng", ".tar"]
NAMES = st.tuples(st.sampled_from(FOLDERS), st.sampled_from("ab"), st.sampled_from(ENDINGS)).map("".join)


@given(st.sets(NAMES, min_size=1, max_size=12), st.sampled_from([None, 9]))
def test_each_file_is_trained_on_or_named(names, frames):
    root = Path(tempfile.mkdtemp(dir="."))
    for number, name in enumerate(sorted(names)):
        (path := root / name).parent.mkdir(exist_ok=True)
        if path.suffix in (".mp4", ".avi"):
            clip(path, range(number, number + 9), rate=8)
        elif path.suffix in (".png", ".jpg", ""):
            picture(number).save(path, "PNG")
        else:
            path.write_text('{"caption": "a toy"}' if path.suffix == ".json" else "a toy")
    report = check(root, frames=frames, prompt="a toy", resolution=32, progress=False)
    masks = [Path(item.mask).relative_to(root.absolute()).as_posix() for item in report.items if item.mask]
    accounted = {*(item.path for item in report.items), *masks, *(problem.path for problem in report.problems)}
    for name in names - accounted:
        is_in_named_folder = name.rpartition("/")[0] in accounted
        goes_with_a_file = any(
            other.split(".")[0] == name.split(".")[0].removesuffix("-masklabel") for other in accounted
        )
        assert is_in_named_folder or (name.endswith((".txt", ".json", "-masklabel.png")) and goes_with_a_file), name

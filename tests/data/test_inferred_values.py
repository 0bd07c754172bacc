"""Nothing about the data is guessed where the guess could be wrong."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, dataset, go, picture, quick
from internals import make_plan, tidy_caption

from diffusion_kit import check


def save_pictures(folder, names):
    for seed, name in enumerate(names.split()):
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        picture(seed).save(f"{folder}/{name}.png")


@pytest.mark.parametrize(
    ("after", "before", "pairs"),
    [
        ("1 set/1", "1", {"1": "1"}),
        ("2 set/1", "1 2", {"2": "2"}),
        ("set/1", "1 set/2", {}),
        ("a/1 b/1", "1", {}),
        ("a/1 b/1", "a/1 b/1", {"a/1": "a/1", "b/1": "b/1"}),
        ("10_edit/1 5_more/2", "1 2", {"10_edit/1": "1", "5_more/2": "2"}),
        ("top/a/1 top/b/1", "a/1", {"top/a/1": "a/1"}),
    ],
)
def test_a_picture_never_takes_anothers_partner(after, before, pairs):
    save_pictures("after", after)
    save_pictures("before", before)
    report = check("after", reference_data="before", resolution=32, progress=False)
    assert {item.path[:-4]: item.reference.path[:-4] for item in report.items} == pairs
    assert {problem.path[:-4] for problem in report.errors} == set(after.split()) - pairs.keys()


def test_problems_in_the_reference_folder_are_shown():
    save_pictures("after", "1")
    save_pictures("before", "1")
    Path("before/1.txt").write_bytes(b"{\\rtf1}")
    said = str(check("after", reference_data="before", progress=False))
    assert "error: before picture 1.txt: It is rich text" in said


METADATA = {
    "metadata.jsonl": json.dumps({"image_path": "c.png", "control_path": ["a.png", "/b.png"], "text": "join"}),
    "metadata.csv": "file_name,conditioning_image,text\nc.png,a.png,join",
}


@pytest.mark.parametrize("name", METADATA)
def test_a_control_picture_that_the_metadata_names_is_left_out(name):
    save_pictures("set", "a c")
    Path("set", name).write_text(METADATA[name])
    report = check("set", resolution=32, progress=False)
    assert [item.path for item in report.items] == ["c.png"] and "a.png: The metadata names it" in str(report)


def test_a_run_of_format_2_that_trained_on_them_goes_on_without_and_says_so():
    shutil.copytree(ROOT / "tests/released/with-controls", ".", dirs_exist_ok=True)
    config = quick(model="practice-sd", data="set", prompt="a heart", out=None, rank=1, targets=["to_q"])
    [stored] = Path("runs").absolute().iterdir()
    with pytest.warns(UserWarning, match="now read differently.*removed: a.png"):
        assert go(config).path == stored
    assert go(config.replace(steps=5)).path == stored


def test_two_subjects_get_a_preview_each_and_no_trigger():
    for colour in ("red", "blue"):
        dataset(1, f"img/2_{colour}", caption=f"1girl, mika_{colour}, standing")
    plan = make_plan(quick(data="img", caption_dropout=0.1))
    assert [each.phrase for each in plan.dataset.subjects] == [
        "1girl, mika_blue, standing",
        "1girl, mika_red, standing",
    ]
    assert plan.identity.trigger == "" and "No `trigger` is set" in plan.summary["Trigger"]
    assert any("keep only the first tag" in note for note in plan.notes)


def test_an_edits_instruction_is_no_trigger():
    after, before = (dataset(2, name, caption=None) for name in ("after", "before"))
    config = quick(model="untrained-flux2", data=after, reference_data=before, prompt="make it snow")
    assert make_plan(config).identity.trigger == ""


@pytest.mark.parametrize(
    ("answer", "is_cut_off", "caption"),
    [
        ("A St. Bernard dog on the grass", False, "a St. Bernard dog on the grass"),
        ("A St. Bernard dog by a U.S. Navy ship and", True, "a St. Bernard dog by a U.S. Navy ship and"),
        ("A dog on Mt. Fuji at dawn. It has a", True, "a dog on Mt. Fuji at dawn"),
        ("A dog on grass. It is brown", False, "a dog on grass. It is brown"),
    ],
)
def test_a_written_caption_loses_only_a_sentence_that_was_cut_off(answer, is_cut_off, caption):
    assert tidy_caption(answer, is_cut_off) == caption

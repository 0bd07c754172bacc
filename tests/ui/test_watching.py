"""What a notebook says about a run is true: its name, its clock, and the model list's promises."""

import shutil
from pathlib import Path

import ipywidgets as widgets
import pytest
from full_size_plans import DEVICES, GB, planned
from helpers import dataset, go, picture, quick, stop_at
from internals import (
    BY_FORM,
    KNOWN_MODELS,
    Form,
    Gallery,
    MemoryEstimate,
    RunFolder,
    Status,
    choose_step,
    explaining,
    make_plan,
    markup,
    model_options,
    placements,
    png_bytes,
    read_progress,
    train_and_watch,
)
from internals import status as status_module
from mock_hub import serving
from release import PINS, RELEASED, STOPPED, job, lay_out_inputs
from widget_helpers import START, click, first_of, html, type_in, upload


@pytest.mark.filterwarnings("ignore")
def test_a_run_is_named_after_its_subject_and_is_still_found():
    config = quick(out=None, data=dataset(2), trigger="mika cat", steps=1)
    assert train_and_watch(config).path.name == "mika-cat"
    resumed = go(config.replace(steps=2))
    assert (resumed.path.name, resumed.config.name) == ("mika-cat", "mika-cat")
    shutil.copytree(resumed.path, "runs/backup")
    assert train_and_watch(config.replace(steps=3)).path == resumed.path
    unnamed = go(config.replace(seed=1))
    assert train_and_watch(config.replace(seed=1, steps=2)).path == unnamed.path


@pytest.mark.filterwarnings("ignore")
def test_the_training_cell_resumes_the_run_of_a_release():
    lay_out_inputs()
    shutil.copytree(RELEASED / "runs", "runs")
    name = next(iter(STOPPED))
    assert train_and_watch(job(STOPPED[name])).path.name == PINS["names"][name]


@pytest.mark.filterwarnings("ignore")
def test_only_the_current_runs_panels_follow():
    other = go(quick(out="other", steps=1))
    current, fixed = choose_step(train_and_watch(quick(out="first", steps=1))), choose_step(other)
    train_and_watch(quick(out="second", steps=2, seed=1))
    assert "second</b> · finished at step 2" in html(current) and "other</b>" in html(fixed)
    assert first_of(current, widgets.ToggleButtons).value == 2


def test_previews_and_the_first_update_do_not_throw_off_the_time_left(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(status_module.time, "monotonic", lambda: clock[0])
    status = Status(RunFolder(Path.cwd()))
    status.report("training", 0, 100)
    for done, seconds in enumerate([30, 2, 2, 2], 1):
        clock[0] += seconds
        status.report("training", done, 100, previews_left=3)
        if done == 2:
            with status.previewing():
                clock[0] += 60
    assert status.progress["seconds_left"] == 96 * 2 + 3 * 60


def test_elapsed_goes_on_from_the_last_start():
    config = quick(preview_every=1)
    folder = RunFolder(go(config, stop_at(3)).path)
    before, seen = read_progress(folder)["elapsed"], []
    go(config, lambda trainer: seen.append(read_progress(folder)["elapsed"]))
    assert seen[0] >= before > sum(line["seconds"] for line in folder.metrics()[:3])


FULL_SIZE = {
    "Stable Diffusion 1.5": "sd15",
    "SDXL": "sdxl",
    "SD 3.5 medium": "sd35",
    "FLUX.2 klein 4B": "klein",
    "FLUX.1 dev": "flux",
    "Krea 2 Raw": "krea2",
    "Wan 2.1 1.3B, video": "wan",
    "Z-Image": "zimage",
    "Z-Image Turbo": "zimage",
    "CogVideoX 2B, video": "cogvideox",
}


@pytest.mark.parametrize("known", KNOWN_MODELS, ids=lambda known: known.title)
def test_the_model_list_agrees_with_the_plans(known):
    for method, (memory, minutes) in known.needs.items():
        fits = "fits this GPU" in model_options(method, None, DEVICES["T4"])[known.name]
        plan = planned("T4" if fits else "A100", FULL_SIZE[known.title], method)
        hardware, precision = plan.placement.hardware, plan.placement.precision
        least = min(map(MemoryEstimate(plan.method).peak, placements(plan.method, hardware, precision, 1)))
        assert memory == pytest.approx(least / GB, rel=0.05) and fits == (least < 0.9 * DEVICES["T4"].memory)
        assert minutes == pytest.approx(sum(plan.duration) / 60 * hardware.rate(precision) / 22, rel=0.1, abs=1)


def test_a_cells_own_edits_do_not_replace_the_gallerys():
    start = START.replace(data=dataset(2), captions={"0.png": "from the cell"})
    state = BY_FORM[Form(start)].state
    state.edits["captions"] |= {"0.png": "newer", "1.png": "mine"}
    state.changed()
    form = Form(start)
    assert form.config.captions == {"0.png": "newer", "1.png": "mine"}
    click(form, "Reset all")
    assert form.config.captions["1.png"] == "mine"
    click(form, "Discard the gallery's edits")
    assert form.config == start


def test_edits_follow_a_folder_into_the_subsets_and_out_again():
    dataset(2)
    gallery = Gallery(form := Form(START.replace(data="./photos")))
    gallery._tiles[0].text.value = "first"
    gallery._tiles[1].use.value = False
    click(form, "Add another folder")
    form._subsets.widget.children[1].children[-1].click()
    assert [item.caption for item in make_plan(form.config).dataset.pool.items] == ["first"]
    gallery._tiles[0].text.value = "second"
    gallery._tiles[1].use.value = True
    click(form, "Remove")
    type_in(form, "data", "photos")
    assert (form.config.captions, form.config.exclude) == ({"0.png": "second"}, None)


def test_uploads_fill_a_subsets_row_and_a_saved_set_keeps_its_name():
    form = Form(START)
    upload(form, {"a.png": png_bytes(picture(0))})
    click(form, "Save")
    type_in(form, "trigger", "mika")
    click(form, "Add another folder")
    form._subsets.widget.children[1].children[1].value = "rex"
    upload(form, {"b.png": png_bytes(picture(1))})
    upload(form, {"b.txt": b"a dog"})
    second = {"data": "runs/uploads/pictures-2", "trigger": "rex"}
    assert form.config.subsets == [{"data": "runs/uploads/pictures"}, second] and Path(second["data"], "b.txt").exists()


def test_a_librarys_error_is_folded_away():
    with explaining(result := markup()):
        raise KeyError("weight")
    assert (
        "KeyError" in result.value.partition("<details>")[2]
        and "KeyError" not in result.value.partition("<details>")[0]
    )


PUBLISH = """
from diffusion_kit import Run
from diffusion_kit.ui.choose import ExportPanel

view = ExportPanel(Run("run"))
view.hub_name.value = "me/mika"
push, pushes = Run.push_to_hub, []
Run.push_to_hub = lambda *arguments, **options: pushes.append(1) or push(*arguments, **options)
for _ in range(2):
    view.more.children[0].children[2].children[0].click()
assert len(pushes) == 1
print(view.result.value)
"""


@pytest.mark.slow
def test_the_export_panel_publishes_privately():
    go(quick(out="run", steps=1))
    with serving() as hub:
        assert "Step 1 is at <a" in hub.run(PUBLISH, HF_TOKEN="hf_write")
    assert hub.models["me/mika"]["private"] and "README.md" in hub.models["me/mika"]["files"]

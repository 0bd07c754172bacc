"""The widgets, driven from Python. test_browser.py drives them in Chromium."""

import io
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

import ipywidgets as widgets
import numpy as np
import pytest
from helpers import CLI, assert_identical, checksum, dataset, full, go, of_case, picture, quick, snapshot, stop_at
from internals import (
    Dashboard,
    Form,
    Gallery,
    as_python,
    choose_step,
    compare,
    controls,
    host,
    images,
    train_and_watch,
    try_prompt,
)
from widget_helpers import START, click, field, first_of, html, parts, type_in, upload

from diffusion_kit import Config, Run, UserError, check, launch, sweep

SECRET = "hf_" + "x" * 34


def filled_in(start=START, **values):
    form = Form(start, "owner/real")
    for name, value in values.items():
        type_in(form, name, value)
    return form


def test_choices_survive_a_new_kernel_and_newer_code_wins():
    form = filled_in(data="photos", rank=4, steps=7, flip=False, preview_prompts=["a", "b, c"], resolution=(64, 32))
    again = "from diffusion_kit import Config; from diffusion_kit.ui.form import Form; "
    again += "print(repr(Form(Config(model='practice-sd3', device='cpu')).config))"
    assert subprocess.check_output([sys.executable, "-c", again], text=True).strip() == repr(form.config)
    assert form.config.model == "owner/real"
    newer = Form(START.replace(steps=9))
    assert (newer.config.steps, newer.config.rank) == (9, 4)
    click(newer, "Reset all")
    assert newer.config == START.replace(steps=9)
    next(Path("runs").glob(".form-*")).write_text("{damaged")
    assert Form(START).config == START


def test_presets_toml_and_python():
    form = filled_in(rank=4, prompt='it\'s "sks"')
    click(form, "Quick trial")
    click(form, "Style")
    assert (form.config.steps, form.config.flip, form.config.rank) == (20, True, 4)
    click(form, "Quick trial")
    assert form.config.steps is None
    chosen, names = form.config, {}
    exec(as_python(chosen).removesuffix("run = train(config)"), names)
    click(form, "Save")
    assert names["config"] == chosen == Config.load("lora.toml")
    click(form, "Reset all")
    click(form, "Load")
    assert form.config == chosen

    Path("notes.txt").write_text("not a config")
    form._toml.value = "notes.txt"
    click(form, "Save")
    assert Path("notes.txt").read_text() == "not a config" and "Cannot use the config" in html(form)


def test_the_form_asks_before_it_replaces_another_config():
    Config(rank=3).save("lora.toml")
    form = filled_in(rank=5)
    click(form, "Save")
    assert Config.load("lora.toml").rank == 3 and "Press Save again" in html(form)
    click(form, "Save")
    assert Config.load("lora.toml").rank == 5


def test_a_preset_keeps_typed_values_and_says_what_it_did():
    form = filled_in(caption_dropout=0.2)
    click(form, "Style")
    assert (form.config.caption_dropout, form.config.shuffle_tags) == (0.2, True) and "stays 0.2" in html(form)
    click(form, "Subject")
    assert (form.config.caption_dropout, form.config.shuffle_tags, form.config.flip) == (0.2, False, False)
    assert "<code>shuffle_tags</code> is unset again" in html(form)


def test_a_quick_trial_works_after_a_longer_run():
    form = filled_in(quick(out=None, batch_size=1), steps=21)
    longer = go(form.config)
    click(form, "Quick trial")
    assert (go(form.config).step, longer.step) == (20, 21)


def test_a_swap_of_the_model_is_announced_and_a_chosen_one_stays():
    form = filled_in(data="photos")
    assert form.config.model == "owner/real" and "is now owner/real" in html(form)
    for name, value in [("model", "practice-sd3"), ("data", ""), ("data", "photos")]:
        type_in(form, name, value)
    assert form.config.model == "practice-sd3"


def test_settings_of_another_notebook_load_with_a_note():
    Config(method="textual_inversion", model="practice-sd", seed=5, lr=0.01).save("lora.toml")
    click(form := Form(START), "Load")
    assert form.config == Config(model="practice-sd", seed=5)
    assert "Dropped: <code>lr</code>" in html(form)


@pytest.mark.parametrize(
    ("typed", "beside", "said"),
    [
        ({"data": "nowhere"}, "data", "no folder or zip"),
        ({"data": "photos"}, "trigger", "rare word"),
        ({"resolution": 501}, "resolution", "multiples of"),
        ({"targets": ["nothing"]}, "targets", "nothing"),
        ({"device": "cuda:9"}, "device", "no device"),
        ({"steps": 5, "epochs": 2}, "steps", "one of the two"),
        ({"model": "no/where"}, "model", "no/where"),
    ],
)
def test_a_wrong_value_is_explained_beside_its_field(typed, beside, said):
    dataset(1, caption=None)
    form = Form(START)
    for name, value in typed.items():
        type_in(form, name, value)
    message = field(form, beside).message.value
    assert said in message and "dk-notice" in message and "`" not in message


def test_automatic_values_are_shown_and_useless_fields_hidden():
    form = Form(START)
    assert field(form, "steps").input.placeholder == "automatic: 400"
    assert field(form, "precision").input.label == "automatic: fp32"
    assert [field(form, name).widget.layout.display for name in ("frames", "clip_skip", "t5")] == ["none", "none", None]
    type_in(form, "model", "untrained-cogvideox")
    assert field(form, "frames").widget.layout.display is None and form.config.precision is None


def test_the_gallery_follows_the_form_and_edits_follow_the_pictures():
    dataset(2)
    form = Form(START)
    gallery = Gallery(form)
    type_in(form, "data", "photos")
    assert "2 pictures" in html(gallery) and "black.png" not in html(gallery)
    gallery._tiles[0].use.value = False
    for spelling in ("photos/", f'"{Path.cwd()}/photos"', "./photos "):
        type_in(form, "data", spelling)
        assert form.config.exclude == ["0.png"] and not gallery._tiles[0].use.value
    type_in(form, "trigger", "ohwx")
    assert "Trained as: ohwx, sks heart" in html(gallery)
    click(form, "Reset all")
    assert "black.png" in html(gallery)


def test_uploads_keep_their_captions_and_their_subjects_apart():
    form = Form(START)
    gallery, first, second = Gallery(form), *(images.png_bytes(picture(seed)) for seed in (0, 1))
    upload(form, {"00.png": first, "00.txt": b"first"})
    upload(form, {"00.png": second})
    upload(form, {"00.txt": b"second"})
    read = {item.path: item.caption for item in check(form.config.data, progress=False).items}
    assert read == {"00.png": "first", "upload 2/00.png": "second"}
    gallery._tiles[0].use.value = False
    type_in(form, "trigger", "mika")
    assert (form.config.data, form.config.exclude) == ("runs/uploads/mika", ["00.png"])
    form._uploader.sets.value = ""
    type_in(form, "steps", 5)
    upload(form := Form(START), {"cat.png": first})  # its cell is run again
    assert form.config.data == "runs/uploads/pictures" and "1 picture<" in html(gallery)
    go(form.config.replace(steps=1, preview_every=0))
    type_in(form, "trigger", "rex")
    click(form, "Delete set")
    assert Path("runs/uploads/pictures").exists(), "a set that a run names must keep its name"
    click(form, "Really delete 1 file?")
    assert os.listdir("runs/uploads") == ["mika"] and form.config.data is None


def test_an_access_token_is_never_shown_or_stored(monkeypatch, capsys):
    form = filled_in(Config(method="textual_inversion"), token=SECRET)
    assert "access token" in html(form) and SECRET not in html(form)
    assert not any(SECRET in path.read_text() for path in Path("runs").iterdir())
    shown = []
    monkeypatch.setattr(host, "display", shown.append)
    monkeypatch.setenv("HF_TOKEN", SECRET)
    host.set_up()
    assert "A token is set" in shown[0].data and SECRET not in shown[0].data


def test_each_host_is_recognised(monkeypatch, tmp_path):
    assert (host.host(), host.set_up()) == ("Jupyter", "runs")
    with pytest.raises(UserError, match="only in Colab"):
        host.set_up(drive=True)
    monkeypatch.setenv("COLAB_RELEASE_TAG", "imitation")
    monkeypatch.setattr(host, "DRIVE", tmp_path / "drive")
    Path("drive/MyDrive").mkdir(parents=True)
    runs = host.set_up(drive=True)
    run = go(quick(out=None, runs_dir=runs, steps=1))
    assert host.host() == "Colab" and run.path.parent == tmp_path / "drive/MyDrive/diffusion_kit/runs"
    assert list(Path("xdg").rglob("tensors")) and not list(Path("drive").rglob("tensors"))
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    assert host.host() == "Kaggle"


def test_captions_are_offered_for_a_subject_and_not_for_an_edit():
    for folder in ("before", "after"):
        dataset(2, folder, caption=None)
    form = Form(quick(model="untrained-flux2", data="after", prompt="make it grey"))
    gallery = Gallery(form)
    assert gallery._captioning.layout.display is None
    type_in(form, "reference_data", "before")
    assert gallery._captioning.layout.display == "none"


def open_widgets():
    return len(widgets.widgets.widget._instances)


def test_running_cells_again_leaves_no_widget_behind(monkeypatch):
    run, counts = go(quick(steps=1)), []
    for execution in "abc":
        monkeypatch.setattr(controls, "running_cell", lambda execution=execution: ("cell", execution))
        form = Form(START)
        views = [form, Gallery(form), Dashboard(run.path).show(), choose_step(run)]
        for name in ("seed", "flip", "device"):
            field(form, name)
        assert all(part.comm is not None for view in views for part in parts(view))
        counts.append(open_widgets())
    assert counts[1] == counts[2]


def test_gallery_edits_train_as_edited_files_would_and_touch_nothing():
    dataset(3)
    Path("photos/bad.jpg").write_bytes(b"no picture")
    before = snapshot("photos")
    start = quick(data="photos")
    gallery = Gallery(Form(start))
    assert "not a readable" in html(gallery)
    first, second, _, bad = gallery._tiles
    first.text.value = "sks heart, edited"
    form = Form(start)  # its cell is run again, and the gallery's is not
    second.use.value = bad.use.value = False
    edited = go(form.config)
    assert snapshot("photos") == before
    assert (
        edited.config.captions == {"0.png": "sks heart, edited"}
        and filled_in(start, data="other").config.captions is None
    )

    for name in ("1.png", "1.txt", "bad.jpg"):
        Path("photos", name).unlink()
    Path("photos/0.txt").write_text("sks heart, edited")
    assert_identical(edited, go(quick(data="photos")))


def test_a_gallery_of_5000_decodes_one_page(monkeypatch):
    dataset(1, caption=None)
    for i in range(1, 5000):
        os.link("photos/0.png", f"photos/{i}.png")
    opened, real = set(), images.opened
    monkeypatch.setattr(images, "opened", lambda path: opened.add(path) or real(path))
    gallery = Gallery(Form(quick(data="photos", prompt="a heart")))
    assert "5,000 pictures</b> · page 1 of 417" in html(gallery) and len(opened) == 12
    click(gallery, "Next")
    assert "page 2 of 417" in html(gallery) and len(opened) == 24


def test_the_gallery_finds_problems_on_other_pages_and_works_without_the_model():
    dataset(25, sizes=[(600, 400)])
    shutil.copy("photos/0.png", "photos/9.png")
    gallery = Gallery(Form(quick(data="photos", buckets=True)))
    assert "40×24" in html(gallery)
    click(gallery, "Find problems")
    assert "1 picture with problems" in html(gallery) and "duplicate of 0.png" in html(gallery)
    offline = html(Gallery(Form(quick(data="photos", model="owner/name"))))
    assert "cannot be reached" in offline and offline.count("<img") == 12
    assert "no folder or zip" in html(Gallery(Form(quick(data="nowhere"))))


def test_an_uploaded_zip_becomes_the_data():
    form, buffer = Form(START, "owner/real"), io.BytesIO()
    gallery = Gallery(form)
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("3_sks toy/a.png", images.png_bytes(picture(0)))
    upload(form, {"my.zip": buffer.getvalue()})
    assert (form.config.data, form.config.model) == ("runs/uploads/pictures", "owner/real")
    assert "my/3_sks toy/a.png" in html(gallery) and "about 10 MB" in html(form)


@pytest.mark.filterwarnings("ignore")
def test_users_text_stays_text():
    nasty = '<img src=x onerror="alert(1)"> $a$'
    Path("photos").mkdir()
    picture(0, (8, 8)).save(f"photos/{nasty}.png")
    Path(f"photos/{nasty}.txt").write_text(nasty * 9)
    config = quick(data="photos", out=nasty, prompt=nasty, steps=1, preview_every=1)
    run, form = go(config), Form(config)
    chooser = choose_step(run)
    click(chooser, "Download")
    for view in (form, Gallery(form), Dashboard(run.path).show(), try_prompt(run), compare(run, run), chooser):
        assert "&lt;img src=x" in html(view) and "<img src=x" not in html(view) and "<span>$</span>a" in html(view)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def live_run():
    "A run that another process is training."
    quick(steps=100_000, out="run", checkpoint_every=0, preview_every=100_000, preview_prompts=["a heart"]).save(
        "run.toml"
    )
    with subprocess.Popen([*CLI, "train", "run.toml"]) as child:
        try:
            until(lambda: Path("run/config.toml").exists() and Run("run").step)
            yield Run("run")
        finally:
            child.kill()


def test_the_dashboard_follows_another_process_and_its_buttons_work(live_run, monkeypatch):
    view, shown = Dashboard(live_run.path).show(), []
    until(lambda: "Training" in html(view) and "RAM" in html(view) and "steps/s" in html(view))
    assert view.buttons.layout.display is None
    assert train_and_watch(Config.load("run.toml")).path == live_run.path
    with pytest.raises(UserError, match="Another run is training"):
        train_and_watch(quick("dreambooth", out=None, runs_dir="."))
    monkeypatch.setattr("diffusion_kit.training.sweep.in_notebook", lambda: True)
    monkeypatch.setattr(Dashboard, "show", lambda self, live: shown.append(self.folder.path))
    with pytest.raises(UserError, match="Another run is training"):
        sweep(quick(out=None, runs_dir=".", device=None), lr=[1e-4, 1e-3])
    assert shown == [live_run.path]
    click(view, "Preview now")
    until(lambda: len(view.previews.rows) == 2)
    click(view, "Save now")
    until(lambda: "saved at step" in html(view))
    click(view, "Stop")
    until(lambda: "Stopped" in html(view) and view.buttons.layout.display == "none")
    assert live_run.wait().state == "stopped"


def test_in_colab_the_cell_follows_and_an_interrupt_stops_the_run(live_run, monkeypatch):
    monkeypatch.setenv("COLAB_RELEASE_TAG", "imitation")
    view, shown = Dashboard(live_run.path), []

    def interrupt():
        try:
            until(lambda: "Training" in html(view) and view.charts.value)
            shown.append(view.buttons.layout.display)
        finally:
            os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        threading.Thread(target=interrupt).start()
        view.show()
    finally:
        signal.signal(signal.SIGINT, before)
    assert live_run.state == "stopped" and shown == ["none"]  # no dead button


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: of_case("sd-pivotal", dora=True), lambda: full("dreambooth")])
def test_a_live_run_draws_for_its_watchers_and_ends_the_same(make, loads):
    config = make().replace(steps=100_000, batch_size=1, lr_schedule="constant", checkpoint_every=0)
    go(config, stop_at(2)).export(step=2)
    run = launch(config, detach=False)
    loads.clear()
    asked = {strength: {"prompt": "a heart", "step": 2, "strength": strength} for strength in (0, 0.5, 1)}
    try:
        live = [run.sample(**options)[0] for options in asked.values()]
        assert not loads and run.state == "running"
    finally:
        run.stop()
    reached = run.wait().step
    for drawn, options in zip(live, asked.values(), strict=True):
        assert np.abs(np.asarray(drawn, int) - np.asarray(run.sample(**options)[0], int)).max() <= 1
    assert live[0].tobytes() != live[2].tobytes()
    assert_identical(go(config.replace(steps=reached + 1)), go(config.replace(steps=reached + 1, out="undisturbed")))


def test_afterwards(tiny_scorer):
    config = quick(data=dataset(3), preview_every=2, resolution=32)
    run = go(config)
    assert "Turn on <code>score</code>" in html(choose_step(run))
    with pytest.warns(UserWarning, match="could not be loaded"):
        go(config.replace(score=True, score_model="owner/unreachable"))
    assert "owner/unreachable could not be loaded" in html(choose_step(run))
    with pytest.warns(UserWarning, match="already finished"):
        go(config.replace(score=True, score_model=tiny_scorer))
    chooser = choose_step(run)
    assert list(run.scores) == [0, 2, 4] and first_of(chooser, widgets.ToggleButtons).value == run.recommend()[0]

    other = go(config.replace(out="other", captions={"0.png": "sks, edited"}, exclude=["1.png"]))
    shown = html(compare(run, other, steps=(2, 4)))
    assert all(text in shown for text in ("sks, edited", "left out", f"{run.path.name}, step 2", "other, step 4"))
    lists = [part.description for part in parts(compare(run, other)) if isinstance(part, widgets.Dropdown)]
    assert lists == [run.path.name, "other"]

    playground = try_prompt(run)
    prompt = first_of(playground, widgets.Text)
    prompt.value = "a star"
    prompt._handle_custom_msg({"event": "submit"}, [])
    assert "a star · seed 0" in html(playground)
    run.path.rename("moved")
    click(chooser, "Download")
    click(playground, "Draw")
    assert "moved or deleted" in html(chooser) and "moved or deleted" in html(playground)


def test_scores_advise_and_change_nothing(tiny_scorer):
    config = quick(preview_every=2, keep_checkpoints=1)
    run = go(config.replace(score=True, score_model=tiny_scorer))
    assert list(run.scores) == [0, 2, 4] and run.recommend()[0] in (2, 4)
    assert run.recommend()[1][:20] in html(choose_step(run)) and Dashboard(run.path).show().verdict.value
    assert checksum(run.export(step=2)) == checksum(go(quick(steps=2)).export())
    with pytest.warns(UserWarning, match="goes on without scores") as said:
        unscored = go(config.replace(score=True, out="offline", score_model="owner/unreachable"))
    assert len(said) == 1 and unscored.recommend() is None and list(unscored.previews) == [0, 2, 4]
    assert_identical(run, unscored)


@pytest.mark.parametrize("method", ["textual_inversion", "dreambooth", "lora"])
def test_the_archive_loads_by_its_own_script(method, monkeypatch):
    shutil.unpack_archive(go(quick(method, steps=1)).archive(), "elsewhere")
    monkeypatch.chdir("elsewhere")
    exec(Path("load.py").read_text(), {})
    assert Path("sample.png").exists()

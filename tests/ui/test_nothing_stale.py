"""What the panels say follows from the present state."""

import threading
import time
from pathlib import Path

import ipywidgets as widgets
import pytest
from helpers import dataset, go, quick, snapshot
from internals import Form, Gallery, choose_step, make_plan, train_and_watch, try_prompt
from widget_helpers import START, click, first_of, html, type_in, upload

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("first_word", [None, "ohwx bear"])
def test_a_second_subject_does_not_keep_the_first_ones_prompt(first_word):
    words = {"trigger": first_word, "prompt": "a photo of ohwx bear", "class_prompt": "a photo of a bear"}
    form = Form(START.replace(data=dataset(1, caption=None), **words))
    type_in(form, "trigger", "zwx duck")
    assert (form.config.prompt, form.config.class_prompt) == ("a photo of zwx duck", "a photo of a duck")


def test_an_empty_row_of_folders_changes_nothing():
    gallery = Gallery(form := Form(START.replace(data=dataset(2))))
    click(form, "Add another folder")
    assert form.config.subsets == [{"data": "photos"}] and "2 pictures" in html(gallery)
    assert "Please fix" not in html(form) and "drawn heart" not in html(form)


def test_uploaded_captions_join_the_chosen_folder():
    form, before = Form(START.replace(data=dataset(2, caption=None), trigger="sks toy")), snapshot("photos")
    upload(form, {"0.txt": b"on grass"})
    upload(form, {"metadata.csv": b"file_name,text\n1.png,at sea"})
    assert (form.config.data, form.config.captions) == ("photos", {"0.png": "on grass", "1.png": "at sea"})
    assert snapshot("photos") == before


def test_load_keeps_edits_that_were_taken_back():
    gallery = Gallery(form := Form(START.replace(data=dataset(2))))
    first, second = gallery._tiles
    first.text.value, second.use.value = "edited", False
    click(form, "Save")
    assert (first.undo.layout.display, second.undo.layout.display) == (None, "none")
    first.undo.click()
    second.use.value = True
    click(form, "Load")
    assert (form.config.captions, form.config.exclude) == (None, None) and "are kept" in html(form)


def test_an_imports_list_outlives_an_edit_and_its_windows_folder_is_not_used():
    Path("lora.toml").write_text("network_dim = 4\nmultires_noise_iterations = 6\noutput_dir = 'D:\\loras'")
    click(form := Form(START), "Load")
    type_in(form, "steps", 7)
    assert "multires_noise_iterations" in html(form) and form.config.out is None
    click(form, "Reset all")
    assert "multires_noise_iterations" not in html(form)


def test_raising_the_steps_spreads_the_previews():
    config = quick(steps=5, preview_every=None, preview_prompts=["a"], preview_steps=1, batch_size=1)
    assert go(config).config.preview_every == 1
    assert make_plan(config.replace(steps=3000)).settings.preview_every == 160


def test_the_playground_keeps_its_prompt_and_loads_the_model_once(loads):
    view = try_prompt(train_and_watch(quick(steps=1, data=dataset(1), trigger="mika toy")))
    first_of(view, widgets.Text).value = "a star"
    train_and_watch(quick(steps=1, data="photos", trigger="mika toy", seed=1))
    loads.clear()
    click(view, "Draw")
    assert "a star · seed 0" in html(view) and loads.count("transformer") == 1


def test_the_code_loads_the_chosen_step():
    view = choose_step(go(quick(steps=2, preview_every=1, preview_prompts=["a"])))
    first_of(view, widgets.Accordion).selected_index = 1
    assert "step-000001" not in html(view) and "load_lora_weights" in html(view)
    first_of(view, widgets.ToggleButtons).value = 1
    assert "step-000001" in html(view)


def test_a_slow_edit_on_another_thread_does_not_wipe_out_what_save_says():
    form, began, seen = Form(START), threading.Event(), []

    def slowly():
        said = form._state.said
        began.set()
        time.sleep(0.2)
        seen.append(said == form._state.said)

    form._state.listeners.append(slowly)
    (edit := threading.Thread(target=type_in, args=(form, "steps", 7))).start()
    began.wait()
    click(form, "Save")
    edit.join()
    assert seen == [True, True] and "Saved as" in html(form)

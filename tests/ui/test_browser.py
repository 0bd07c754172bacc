"""The LoRA notebook as a user meets it, in JupyterLab and Chromium."""
# ruff: noqa: F811 (fixtures that are imported)

import os
import re
import shutil
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from browser import lab, notebook, proxy  # noqa: F401
from helpers import checksum, dataset
from model_hub import WEIGHTS_MAY_GO
from PIL import Image
from playwright.sync_api import expect

from diffusion_kit import Config, Run, check

pytestmark = pytest.mark.slow


def browse_to_an_earlier_preview(notebook, run):
    "The slider needs no answer from the kernel. The untrained pictures stay beside the chosen step's."
    previews = notebook.shown.locator(".dk-previews")
    handle = notebook.shown.locator(".widget-slider", has_text="Step").locator(".noUi-handle, .ui-slider-handle")
    titles = previews.locator("b").filter(visible=True)
    while titles.last.inner_text() != "step 60":
        handle.press("ArrowLeft")
    expect(titles).to_have_text(["untrained", "step 60"])
    before, after = (title.bounding_box() for title in titles.all())
    assert abs(before["y"] - after["y"]) < 4 and before["x"] < after["x"] and run.state == "running"
    image = previews.locator("img").first
    small = image.bounding_box()["width"]
    image.click()
    assert image.bounding_box()["width"] >= 512 > small
    image.click()
    expect(notebook.page.locator("img:popover-open")).to_have_count(0)


def download(notebook, button):
    if not notebook.button(button).is_visible():
        notebook.unfold("Another format")
    with notebook.page.expect_download() as started:
        notebook.button(button).click()
    return started.value


@contextmanager
def busy_cores():
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        yield
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


def elapsed(notebook):
    text = notebook.shown.get_by_text(re.compile(r"\d elapsed")).inner_text()
    minutes, seconds = re.search(r"(\d+):(\d+) elapsed", text).groups()
    return 60 * int(minutes) + int(seconds)


def test_ten_reloads_on_a_busy_machine_each_reach_a_live_view(notebook):
    page, run = notebook.page, notebook.begin_a_long_run()
    page.locator("[data-command='docmanager:save']").first.click()  # shortcuts do not work from inside a widget
    expect(page.get_by_text("Saving completed")).to_be_attached()
    lost, brought_back = page.get_by_text("model not found"), 0
    with busy_cores():
        for _ in range(10):
            page.reload()
            expect(notebook.button("Stop").or_(lost).first).to_be_visible()
            if not notebook.button("Stop").count():
                notebook.run("show_panels()")
                brought_back += 1
            counter = notebook.shown.get_by_text(re.compile("of 100,000")).first
            expect(counter).not_to_have_text(counter.inner_text())
    print(f"{brought_back} of 10 reloads needed the last cell")

    notebook.run("show_panels()")
    last_cell = page.locator(".jp-CodeCell").last
    for name in ("Quick trial", "Find problems", "Stop", "Draw", "Download"):
        expect(last_cell.get_by_role("button", name=name, exact=True)).to_be_visible()
    links = notebook.shown.get_by_role("link", name="runs/sks-heart/report.html")
    expect(links).to_have_count(3)
    with page.context.expect_page() as opened:
        links.first.click()
    state = opened.value.get_by_text(re.compile("at step .* of 100,000"))
    expect(state).not_to_have_text(state.inner_text(), timeout=60_000)
    assert run.state == "running"


def test_while_a_run_is_training(notebook, tiny_scorer):
    page, see = notebook.page, notebook.see
    run = notebook.begin_a_long_run(tiny_scorer)
    assert run.path.name == "sks-heart"
    browse_to_an_earlier_preview(notebook, run)
    notebook.keep("training")

    steps = notebook.shown.locator(".dk-steps button")
    steps.first.click()
    assert "url(" in steps.first.evaluate("button => getComputedStyle(button, '::before').backgroundImage")
    archive = download(notebook, "Download a zip")
    assert archive.suggested_filename == "sks-heart-step-000060.zip"
    assert {"load.py", "README.md", "pytorch_lora_weights.safetensors"} <= set(
        zipfile.ZipFile(archive.path()).namelist()
    )
    page.get_by_placeholder("a prompt", exact=True).fill("a <b>red</b> sks heart")
    page.keyboard.press("Enter")
    see("a <b>red</b> sks heart · seed 0")

    notebook.command("Restart Kernel…")
    page.locator(".jp-Dialog .jp-mod-accept").click()
    see("no news for a while")
    notebook.keep("restarted")
    notebook.command("Run All Cells")
    see("is still training")
    expect(notebook.button("Stop")).to_have_class(re.compile("mod-danger"))
    expect(notebook.button("Download")).to_be_visible()
    notebook.button("Stop").click()
    see("Stopped", exact=True)

    # Only the training cell is run again, and the panels below it follow.
    last, before = run.wait().step + 20, elapsed(notebook)
    notebook.fill("steps", str(last))
    notebook.run("train_and_watch(form")
    see("Checking the pictures and the model")
    see("Finished", exact=True)
    assert elapsed(notebook) >= before and [line["step"] for line in run.metrics] == list(range(1, last + 1))
    expect(steps.last).to_contain_text(f"{last:,}")
    expect(notebook.shown.get_by_text(f"runs/sks-heart · finished at step {last:,}")).to_have_count(2)
    expect(steps.filter(has_text="advised")).to_contain_text(f"{run.recommend()[0]:,}")

    loss = notebook.shown.locator(".dk-box", has=page.locator(".dk-plot"), has_text="Loss").first
    mean = np.mean([line["loss"] for line in run.metrics[-20:]])
    assert loss.locator("b").first.inner_text() == f"{mean:.3g}" and loss.locator(".dk-y, .dk-x").count() >= 5
    loss.locator(".dk-strips > div").last.hover()
    expect(loss.locator("p").filter(visible=True)).to_have_text(re.compile(f"at step {last:,}.*{mean:.3g}"))
    notebook.button("Draw").click()
    see("seed 0")
    assert not page.locator("[data-mime-type='application/vnd.jupyter.stderr']").count()
    notebook.look_in_every_way("run")

    notebook.fill("steps", "3")
    notebook.more_settings("Watching")
    notebook.field("score").select_option(label="off")
    notebook.more_settings("Updates")
    notebook.fill("seed", "1")
    notebook.run("train_and_watch(form")
    expect(notebook.shown.get_by_text(re.compile(r"runs/sks-heart-\w{8} · finished at step 3$"))).to_have_count(2)
    [second] = map(Run, Path("runs").glob("sks-heart-*"))
    packed = zipfile.ZipFile(download(notebook, "Download a zip").path()).read("pytorch_lora_weights.safetensors")
    assert packed == second.export().read_bytes() and second.config.seed == 1
    notebook.shown.get_by_label("Name", exact=True).fill("my heart")
    assert download(notebook, "Download").suggested_filename == "my heart.safetensors"

    cell = page.locator(".cm-content", has_text="RATES = []")
    comparing = "from diffusion_kit import compare\ncompare(run, 'runs/sks-heart')"
    cell.fill(f"{cell.inner_text().replace('[]', '[1e-5, 3e-3]')}\n{comparing}")
    notebook.run("train_and_watch(form")
    expect(notebook.shown.get_by_text(re.compile(r"runs/sweep-\w{8}/lr-0.003 · finished"))).to_have_count(2)
    expect(notebook.shown.get_by_label("sks-heart", exact=True)).to_be_visible()
    notebook.look_in_every_way("sweep")


@pytest.mark.colab
@pytest.mark.xdist_group("colab")
def test_previews_can_be_browsed_while_the_kernel_is_busy(notebook):
    "With Colab's ipywidgets and ipykernel, where the run trains in the cell."
    run = notebook.begin_a_long_run()
    expect(notebook.page.locator(".jp-Notebook-ExecutionIndicator[data-status=busy]")).to_be_attached()
    browse_to_an_earlier_preview(notebook, run)
    notebook.keep("busy")
    notebook.page.locator("[data-command='notebook:interrupt-kernel']").first.click()
    notebook.see("Stopped", exact=True)
    notebook.upload(sorted(dataset(2).iterdir()))
    notebook.see("4 files arrived")


def phone_photos():
    noise = np.random.default_rng(0).integers(0, 256, (11, 1100, 1400, 3), dtype=np.uint8)
    Path("phone/later").mkdir(parents=True)
    photos = [*(Path(f"phone/{number:02d}.jpg") for number in range(10)), Path("phone/later/00.jpg")]
    for path, pixels in zip(photos, noise, strict=True):
        Image.fromarray(pixels).save(path, quality=92)
    assert sum(path.stat().st_size for path in photos[:10]) > 12 * 2**20  # more than a stock server takes
    return photos


def test_uploads_over_a_slow_line_and_a_download(notebook, proxy, hub):
    see, photos = notebook.see, phone_photos()
    notebook.set_up()
    notebook.shown.locator("input[type=password]").fill("hf_wrong")
    notebook.button("Log in").click()
    see("did not accept that token")
    notebook.run("Gallery(form)")
    see("black.png")
    notebook.fill("model", "untrained-sdxl")

    proxy.bytes_a_second = 2**20
    notebook.upload(photos[:10])
    see("Uploading…")
    notebook.keep("uploading")
    proxy.cut()
    see("The upload did not arrive")
    notebook.keep("lost")
    notebook.upload(photos[:10])
    see("Uploading…")
    see("10 files arrived")
    expect(notebook.shown.get_by_text("Uploading…")).to_be_hidden()
    assert "ping timeout" not in Path("lab.log").read_text()
    proxy.bytes_a_second = None
    see("has no caption, and there is no prompt")

    notebook.fill("trigger", "mika cat")
    expect(notebook.field("data")).to_have_value("runs/uploads/mika-cat")
    Path("phone/later/00.txt").write_text("the later one")
    notebook.upload([photos[10], "phone/later/00.txt"])
    see("11 pictures")
    captioned = [item for item in check("runs/uploads/mika-cat", progress=False).items if item.caption]
    assert [checksum(item.picture) for item in captioned] == [checksum(photos[10])]

    notebook.shown.locator("select", has_text="to a new set").select_option(label="to a new set")
    notebook.fill("steps", "many")
    see("steps cannot be 'many': it should be a whole number")
    notebook.upload(photos[:1])
    see("change the trigger word too")
    notebook.fill("trigger", "rex dog")
    expect(notebook.field("data")).to_have_value("runs/uploads/rex-dog")
    assert os.listdir("runs/uploads/rex-dog") == ["00.jpg"]
    expect(notebook.button("Delete set")).to_have_class(re.compile("dk-quiet"))

    notebook.fill("steps", "1")
    notebook.fill("model", "owner/open")
    notebook.more_settings("Data")
    notebook.fill("max_sequence_length", "1")
    WEIGHTS_MAY_GO.clear()
    try:
        notebook.run("train_and_watch(form")
        see("Downloading the model")
        notebook.keep("downloading")
    finally:
        WEIGHTS_MAY_GO.set()
    see("Finished", exact=True)
    assert Run("runs/rex-dog").step == 1


def test_the_form_and_the_gallery(notebook, small_captioner):
    field, see, shown = notebook.field, notebook.see, notebook.shown
    notebook.set_up()
    notebook.run("Gallery(form)")
    see("black.png")
    models = shown.locator("select", has_text="SDXL (needs a GPU; about")
    tops = [each.bounding_box()["y"] for each in (field("data"), field("trigger"), models)]
    expect(field("model")).to_be_hidden()
    assert tops == sorted(tops)
    field("data").fill("my photos")
    see("There is no folder or zip my photos")
    expect(field("model")).to_have_value("stabilityai/stable-diffusion-3.5-medium")
    see("is now stabilityai")
    models.select_option(index=0)
    expect(field("model")).to_have_value("practice-sd3")
    notebook.more_settings("Data")
    field("resolution").fill("501")
    see("needs multiples of")
    see("⚠ Data", exact=True)
    notebook.look_in_every_way("form")
    field("resolution").fill("")
    field("data").fill(str(dataset(2, caption=None)))
    notebook.fill("prompt", "a photo of sks toy")
    notebook.unfold("Save, load")
    see("2 pictures")
    captions = shown.locator(".dk-tiles textarea")
    assert captions.first.bounding_box()["width"] > 170
    assert "mono" not in captions.first.evaluate("box => getComputedStyle(box).fontFamily")
    notebook.button("Quick trial").click()
    notebook.button("Save").click()
    see("without the quick trial's settings")
    assert Config.load("lora.toml").steps is None
    captions.first.fill("sks toy, in my own words")
    captions.first.blur()
    notebook.button("Load").click()
    see("from the gallery are kept")
    expect(captions.first).to_have_value("sks toy, in my own words")

    expect(shown.get_by_placeholder("a trigger word, such as")).to_have_value("sks toy")
    shown.get_by_label("by", exact=True).fill(small_captioner)
    notebook.button("Write missing captions").click()
    see("Trained as: sks toy, ")
    expect(notebook.button("Edited · undo")).to_have_count(2)
    notebook.look_in_every_way("captions")

    dataset(3, "after")
    shutil.copytree("photos", "before")
    notebook.fill("model", "untrained-flux2")
    field("data").fill("after")
    notebook.fill("reference_data", "before")
    unpaired = shown.locator(".dk-tiles > *", has_text="has no picture of this name")
    expect(unpaired.locator(".dk-notice").first).to_have_css("border-left-color", "rgb(239, 68, 68)")
    see("Please fix: Your pictures")
    before, after = (image.bounding_box() for image in shown.locator(".dk-tiles > *").last.locator("img").all())
    assert (before["y"], before["height"]) == (after["y"], after["height"])
    notebook.keep("pairs")
    unpaired.get_by_role("checkbox").click()
    expect(shown.get_by_text("Please fix")).to_have_count(0)

    notebook.button("Add another folder").click()
    shown.get_by_placeholder("a folder", exact=True).nth(1).fill("photos")
    shown.get_by_placeholder("its trigger word").nth(1).fill("mika_blue")
    notebook.button("Save").click()
    see("Saved as")
    notebook.look_in_every_way("subsets")
    saved = Config.load("lora.toml")
    assert saved.subsets == [{"data": "after"}, {"data": "photos", "trigger": "mika_blue"}]
    assert saved.exclude == ["after/2.png"]

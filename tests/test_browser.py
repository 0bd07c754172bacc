"""The LoRA notebook in a real JupyterLab and Chromium. Set SCREENSHOTS to a folder to keep pictures of it."""

import os
import re
import shutil
import subprocess
import sys
import time
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, checksum
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from diffusion_kit import Run, check

pytestmark = pytest.mark.slow
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def lab(tmp_path, request):
    "The server that `make lab` starts: its address with the token, and all that it printed."
    shutil.copy(ROOT / "nbs/train/sd3_lora.ipynb", ".")
    python, more = sys.executable, {"SSH_CONNECTION": "yes"}
    if request.node.get_closest_marker("colab"):
        python = ROOT / ".venv-colab/bin/python"
        subprocess.run([python, "-m", "pip", "install", "-q", "-e", ROOT], check=True)
        more["COLAB_RELEASE_TAG"] = "imitation"
    own = {
        f"JUPYTER{name}_DIR": str(tmp_path / "jupyter")
        for name in ("_CONFIG", "_RUNTIME", "LAB_SETTINGS", "LAB_WORKSPACES")
    }
    Path("jupyter/@jupyterlab/apputils-extension").mkdir(parents=True)
    Path("jupyter/@jupyterlab/apputils-extension/notification.jupyterlab-settings").write_text(
        '{"fetchNews": "false", "checkForUpdates": false}'
    )
    Path("jupyter/jupyter_lab_config.json").write_text('{"LabApp": {"extension_manager": "readonly"}}')
    command, log = [python, ROOT / "scripts/lab.py", str(18000 + os.getpid() % 1000)], Path("lab.log")
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=os.environ | own | more, stdout=file, stderr=file) as server,
    ):
        try:
            while not (found := re.search(r"(http://127\.0\.0\.1:\d+)/\S*(\?token=\w+)", log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.2)
            yield f"{found[1]}/doc/tree/sd3_lora.ipynb{found[2]}", log.read_text()
        finally:
            server.terminate()
            for path in Path("runs").glob("*/run.json"):  # a run outlives its server
                Run(path.parent).stop()
                Run(path.parent).wait()


class Notebook:
    "The page, by the names that a user sees."

    def __init__(self, page):
        self.page, self.shown = page, page.locator(".jp-OutputArea-output")

    def run(self, source):
        cell = self.page.locator(".jp-CodeCell", has=self.page.locator(".cm-content", has_text=source))
        prompt = cell.locator(".jp-InputArea-prompt")
        before = prompt.inner_text()
        for _ in range(30):  # the keys do nothing until the kernel is connected
            cell.locator(".cm-content").click()
            self.page.keyboard.press("Control+Enter")
            with suppress(AssertionError):
                return expect(prompt).not_to_have_text(before, timeout=5000)
        raise AssertionError(f"{source} did not run")

    def field(self, name):
        return (
            self.page.locator(".widget-hbox", has=self.page.get_by_text(name, exact=True))
            .locator("input, select")
            .first
        )

    def button(self, name):
        return self.shown.get_by_role("button", name=name, exact=True)

    def see(self, text, exact=False):
        expect(self.shown.get_by_text(text, exact=exact).first).to_be_visible()

    def command(self, name):
        self.page.keyboard.press("Control+Shift+c")
        self.page.keyboard.type(name)
        self.page.locator(".lm-CommandPalette-item", has_text=name).first.click()

    def reload_until(self, shown):
        "On a busy machine JupyterLab may give up on its widgets. The docs then say to reload again."
        for _ in range(6):
            self.page.reload()
            with suppress(AssertionError):
                return expect(shown).to_be_visible(timeout=30_000)
        raise AssertionError("the widgets did not come back")

    def keep(self, name):
        if folder := os.environ.get("SCREENSHOTS"):
            self.page.screenshot(path=Path(folder, f"{name}.png"))

    def fill(self, name, text):
        self.field(name).fill(text)
        self.field(name).blur()

    def more_settings(self, tab):
        if not self.shown.get_by_text(tab, exact=True).first.is_visible():
            self.shown.get_by_text("More settings").click()
        self.shown.get_by_text(tab, exact=True).first.click()

    def set_up(self):
        self.page.locator(".jp-CodeCell .jp-InputPlaceholder .jp-Placeholder-content").click()
        self.run("Set-up")
        self.see("Runs go to")
        self.run("form = Form")

    def begin_a_long_run(self):
        self.set_up()
        self.fill("steps", "100000")
        self.more_settings("Watching")
        self.fill("preview_every", "60")
        self.shown.get_by_text("More settings").click()
        self.command("Run All Cells")
        self.see("step 240", exact=True)
        [run] = map(Run, Path("runs").glob("[!.]*"))
        return run

    def upload(self, files):
        with self.page.expect_file_chooser() as python_rng:
            self.shown.get_by_role("button", name="Upload (0)").click()
        python_rng.value.set_files(files)


@pytest.fixture
def notebook(lab):
    address, printed = lab
    assert "ssh -N -L" in printed
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "This test needs Chromium on the PATH."
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 1100, "height": 5600})
        page.set_default_timeout(120_000)
        select = page.locator(".jp-Dialog", has_text="Select Kernel")  # if a cell is run before the kernel is there
        page.add_locator_handler(select, lambda dialog: dialog.locator(".jp-mod-accept").click())
        page.goto(address)
        expect(page.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]")).to_be_attached()
        yield (notebook := Notebook(page))
        notebook.keep("last")
        browser.close()


def browse_to_an_earlier_preview(notebook, run):
    "It stays where it is, and open, while new ones arrive."
    rows, box = notebook.shown.locator(".dk-scroll .widget-html"), notebook.shown.locator(".dk-scroll")
    expect(rows.nth(1)).to_contain_text("step 60")  # rows that arrive together are drawn in any order
    expect(rows.nth(5).locator("img").first).to_be_visible()
    image = rows.nth(1).locator("img").first
    image.scroll_into_view_if_needed()

    def offset():
        return rows.nth(1).bounding_box()["y"] - box.bounding_box()["y"]

    place, small = offset(), image.bounding_box()["width"]
    assert box.evaluate("box => box.scrollTop") < 0
    image.click()
    expect(rows.nth(rows.count() + 1)).to_be_attached()
    assert image.bounding_box()["width"] >= 512 > small and abs(offset() - place) < 2 and run.state == "running"
    image.click()
    expect(notebook.page.locator("img:popover-open")).to_have_count(0)


def test_while_a_run_is_training(notebook):
    page, see = notebook.page, notebook.see
    run = notebook.begin_a_long_run()
    browse_to_an_earlier_preview(notebook, run)
    notebook.keep("training")

    notebook.shown.locator("select", has_text="Step 60").last.select_option(label="Step 60")
    notebook.button("Export").click()
    with page.expect_download() as download:
        notebook.shown.get_by_text("Download lora-").click()
    assert download.value.suggested_filename.endswith("step-000060.zip")
    packed = {name.split("/")[0] for name in zipfile.ZipFile(download.value.path()).namelist()}
    assert packed == {"load.py", "README.md", "previews", "pytorch_lora_weights.safetensors"}
    page.get_by_placeholder("a prompt", exact=True).fill("a <b>red</b> sks heart")
    page.keyboard.press("Enter")
    see("a <b>red</b> sks heart · seed 0")

    page.locator("[data-command='docmanager:save']").first.click()  # shortcuts do not work from inside a widget
    expect(page.get_by_text("Saving completed")).to_be_attached()
    notebook.reload_until(notebook.button("Stop"))
    see(f"step {max(run.previews) + 120}", exact=True)

    notebook.command("Restart Kernel…")
    page.locator(".jp-Dialog .jp-mod-accept").click()
    see("no news for a while")
    notebook.keep("restarted")
    notebook.command("Run All Cells")
    see("is still training")
    see(f"step {max(run.previews) + 120}", exact=True)
    notebook.button("Stop").click()
    see("Stopped", exact=True)

    steps = run.wait().step + 20
    notebook.fill("steps", str(steps))
    notebook.command("Run All Cells")
    see("Finished", exact=True)
    see("seed 0")
    assert [line["step"] for line in run.metrics] == list(range(1, steps + 1))
    assert not page.locator("[data-mime-type='application/vnd.jupyter.stderr']").count()

    notebook.keep("light")
    notebook.command("Use Theme: JupyterLab Dark")
    expect(page.locator("body[data-jp-theme-light=false]")).to_be_attached()
    expect(page.locator("#jupyterlab-splash")).to_have_count(0)
    notebook.keep("dark")
    page.set_viewport_size({"width": 480, "height": 8000})
    page.wait_for_function("[...document.querySelectorAll('.dk')].every(box => box.scrollWidth <= box.clientWidth + 2)")
    notebook.keep("narrow")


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


def test_wrong_values_and_uploads(notebook):
    field, see = notebook.field, notebook.see
    notebook.set_up()
    notebook.run("Gallery(form)")
    see("black.png")
    field("data").fill("my photos")
    see("There is no folder or zip my photos")
    expect(field("model")).to_have_value("stabilityai/stable-diffusion-3.5-medium")
    see("is now stabilityai")
    notebook.fill("model", "practice-sd3")
    field("steps").fill("many")
    see("steps cannot be 'many'")
    notebook.more_settings("Data")
    field("resolution").fill("501")
    see("needs multiples of")
    notebook.keep("form")
    field("resolution").fill("")

    noise = np.random.default_rng(0).integers(0, 256, (31, 1100, 1400, 3), dtype=np.uint8)
    Path("phone/later").mkdir(parents=True)
    photos = [*(Path(f"phone/{number:02d}.jpg") for number in range(30)), Path("phone/later/00.jpg")]
    for path, pixels in zip(photos, noise, strict=True):
        Image.fromarray(pixels).save(path, quality=92)
    assert sum(path.stat().st_size for path in photos[:30]) > 40 * 2**20
    notebook.upload(photos[:30])
    see("30 pictures")
    expect(
        notebook.page.locator(".widget-hbox", has=notebook.page.get_by_text("prompt", exact=True)).first
    ).to_contain_text("no caption")
    Path("phone/later/00.txt").write_text("the later one")
    notebook.upload([photos[30], "phone/later/00.txt"])
    see("31 pictures")
    captioned = [item for item in check("runs/uploads/lora", progress=False).items if item.caption]
    assert [checksum(item.picture) for item in captioned] == [checksum(photos[30])]
    notebook.keep("uploads")

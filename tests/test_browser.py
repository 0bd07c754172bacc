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

import pytest
from helpers import ROOT, picture
from playwright.sync_api import expect, sync_playwright

from diffusion_kit import Run

pytestmark = pytest.mark.slow
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def lab(tmp_path):
    "The server that `make lab` starts: its address with the token, and all that it printed."
    shutil.copy(ROOT / "nbs/train/sd3_lora.ipynb", ".")
    own = {
        f"JUPYTER{name}_DIR": str(tmp_path / "jupyter")
        for name in ("_CONFIG", "_RUNTIME", "LAB_SETTINGS", "LAB_WORKSPACES")
    }
    Path("jupyter/@jupyterlab/apputils-extension").mkdir(parents=True)
    Path("jupyter/@jupyterlab/apputils-extension/notification.jupyterlab-settings").write_text(
        '{"fetchNews": "false", "checkForUpdates": false}'
    )
    Path("jupyter/jupyter_lab_config.json").write_text('{"LabApp": {"extension_manager": "readonly"}}')
    command, log = [sys.executable, ROOT / "scripts/lab.py", "18888"], Path("lab.log")
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=os.environ | own | {"SSH_CONNECTION": "yes"}, stdout=file, stderr=file) as server,
    ):
        try:
            while not (found := re.search(r"(http://127\.0\.0\.1:\d+)/\S*(\?token=\w+)", log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.2)
            yield f"{found[1]}/doc/tree/sd3_lora.ipynb{found[2]}", log.read_text()
        finally:
            server.terminate()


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

    def keep(self, name):
        if folder := os.environ.get("SCREENSHOTS"):
            self.page.screenshot(path=Path(folder, f"{name}.png"))


@pytest.fixture
def notebook(lab):
    address, printed = lab
    assert "ssh -N -L" in printed
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "This test needs Chromium on the PATH."
    expect.set_options(timeout=180_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 1100, "height": 5600})
        page.set_default_timeout(180_000)
        page.goto(address)
        expect(page.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]")).to_be_attached()
        yield (notebook := Notebook(page))
        notebook.keep("last")
        browser.close()


def test_fill_in_train_interrupt_resume_and_draw(notebook, tiny_scorer):
    page, field, see = notebook.page, notebook.field, notebook.see
    page.locator(".jp-CodeCell .jp-InputPlaceholder .jp-Placeholder-content").click()
    notebook.run("Set-up")
    see("Runs go to")
    notebook.run("form = Form")
    field("data").fill("my photos")
    expect(field("model")).to_have_value("stabilityai/stable-diffusion-3.5-medium")
    field("steps").fill("many")
    see("`steps` cannot be")
    field("data").fill("")
    field("steps").fill("1500")
    field("score").select_option(label="on")
    notebook.shown.get_by_text("More settings").click()
    notebook.shown.get_by_text("Watching", exact=True).click()
    field("preview_every").fill("150")
    field("score_model").fill(os.environ.get("SCORE_MODEL", tiny_scorer))
    notebook.keep("form")
    notebook.shown.get_by_text("More settings").click()
    expect(field("model")).to_have_value("practice-sd3")

    notebook.run("Gallery(form)")
    notebook.shown.locator("textarea:visible").first.fill("a <b>photo</b> of sks heart on a black background")
    notebook.run("run = train")
    see("step 150", exact=True)
    [run] = map(Run, Path("runs").glob("[!.]*"))
    assert run.state == "running" and "<b>photo</b>" in run.config.captions["black.png"]
    notebook.keep("training")
    page.locator("[data-command='notebook:interrupt-kernel']").first.click()
    see("Stopped", exact=True)
    assert 150 <= (interrupted := run.wait().step) < 1500

    notebook.run("form = Form")  # a new form, with the old choices
    expect(field("steps")).to_have_value("1500")
    notebook.run("run = train")
    notebook.button("Stop").click()
    see("Stopped", exact=True)
    assert interrupted <= run.wait().step < 1500

    steps = run.step + 20
    field("steps").fill(str(steps))
    notebook.run("run = train")
    see("Finished", exact=True)
    assert [line["step"] for line in run.metrics] == list(range(1, steps + 1))
    notebook.run("try_prompt(run)")
    see("seed 0")
    page.get_by_label("Seed").last.fill("7")
    notebook.button("Draw").click()
    see("seed 7")
    notebook.run("choose_step(run)")
    see("is recommended")
    notebook.button("Export").click()
    with page.expect_download() as download:
        notebook.shown.get_by_text("Download lora-").click()
    packed = {name.split("/")[0] for name in zipfile.ZipFile(download.value.path()).namelist()}
    assert packed == {"load.py", "README.md", "previews", "pytorch_lora_weights.safetensors", "lora_comfy.safetensors"}
    assert not notebook.shown.locator("b", has_text=re.compile("^photo$")).count()

    notebook.keep("light")
    notebook.command("Use Theme: JupyterLab Dark")
    expect(page.locator("body[data-jp-theme-light=false]")).to_be_attached()
    expect(page.locator("#jupyterlab-splash")).to_have_count(0)
    notebook.keep("dark")
    page.set_viewport_size({"width": 560, "height": 8000})
    page.wait_for_function(
        "[...document.querySelectorAll('.widget-vbox')].every(box => box.scrollWidth <= box.clientWidth + 2)",
    )
    notebook.keep("narrow")

    picture(0).save("<i>mine.png")
    with page.expect_file_chooser() as chooser:
        notebook.shown.get_by_role("button", name="Upload").click()
    chooser.value.set_files("<i>mine.png")
    see("<i>mine.png", exact=True)
    assert Path("runs/uploads/lora/<i>mine.png").exists()

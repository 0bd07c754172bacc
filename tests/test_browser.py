"""The LoRA notebook in a real JupyterLab and Chromium. Set SCREENSHOTS to a folder to keep pictures of it."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import ROOT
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


def test_fill_in_train_interrupt_resume_and_draw(lab):
    address, printed = lab
    assert "ssh -N -L" in printed
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "This test needs Chromium on the PATH."
    expect.set_options(timeout=240_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page(
            viewport={"width": 1100, "height": 3600}
        )
        page.goto(address)
        cells, shown = page.locator(".jp-CodeCell"), page.locator(".jp-OutputArea-output")

        def run_cell(index):
            cells.nth(index).locator(".cm-content").click()
            page.keyboard.press("Control+Enter")

        def field(name):
            return page.locator(".widget-hbox", has=page.get_by_text(name, exact=True)).locator("input").first

        def keep(name):
            if folder := os.environ.get("SCREENSHOTS"):
                page.screenshot(path=Path(folder, f"{name}.png"))

        expect(page.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]")).to_be_attached()
        run_cell(0)
        field("data").fill("my photos")
        expect(field("model")).to_have_value("stabilityai/stable-diffusion-3.5-medium")
        field("steps").fill("many")
        expect(shown.get_by_text("`steps` cannot be")).to_be_visible()
        keep("form")
        field("data").fill("")
        field("steps").fill("500")
        expect(field("model")).to_have_value("practice-sd3")
        expect(shown.get_by_text("Please mend")).to_have_count(0)

        run_cell(1)
        run_cell(2)
        expect(shown.get_by_text("Step 100", exact=True)).to_be_visible()
        [run] = map(Run, Path("runs").iterdir())
        assert run.state == "running"
        keep("training")
        page.locator("[data-command='notebook:interrupt-kernel']").first.click()
        expect(shown.get_by_text("Stopped", exact=True)).to_be_visible()
        assert 100 <= run.wait().step < 500

        run_cell(2)
        expect(shown.get_by_text("Finished", exact=True)).to_be_visible()
        assert [line["step"] for line in run.metrics] == list(range(1, 501))
        run_cell(3)
        run_cell(4)
        page.get_by_label("Seed").last.fill("7")
        page.get_by_role("button", name="Draw", exact=True).click()
        expect(shown.get_by_text("seed 8", exact=True)).to_be_visible()
        keep("finished")

"""A real JupyterLab in Chromium, for the browser tests. Set SCREENSHOTS to a folder to keep pictures of it."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlparse

import pytest
from helpers import ROOT
from playwright.sync_api import expect, sync_playwright

from diffusion_kit import Run

OTHER_MODEL = "Another model: type its name or path below"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def lab(tmp_path, request):
    "The server that `make lab` starts: its address with the token, and all that it printed."
    shutil.copy(ROOT / "nbs/train/sd3_lora.ipynb", ".")
    python, more = sys.executable, {"SSH_CONNECTION": "yes"}
    if "hub" in request.fixturenames:
        address, _ = request.getfixturevalue("hub")
        more |= {
            "HF_ENDPOINT": address,
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
        }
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
    impatient = {"websocket_ping_interval": 2, "websocket_ping_timeout": 2}  # so that a slow upload need not last 90 s
    settings = {
        "LabApp": {"extension_manager": "readonly"},
        "ServerApp": impatient if "proxy" in request.fixturenames else {},
    }
    Path("jupyter/jupyter_lab_config.json").write_text(json.dumps(settings))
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
        return self.page.locator(f".dk-input-{name}").locator("input, select, textarea")

    def button(self, name):
        return self.shown.get_by_role("button", name=name, exact=True)

    def see(self, text, exact=False):
        expect(self.shown.get_by_text(text, exact=exact).first).to_be_visible()

    def command(self, name):
        self.page.locator(".jp-MarkdownCell h1").click()  # shortcuts do not work from inside a widget
        self.page.keyboard.press("Control+Shift+c")
        self.page.keyboard.type(name)
        self.page.locator(".lm-CommandPalette-item", has_text=name).first.click()

    def keep(self, name):
        if folder := os.environ.get("SCREENSHOTS"):
            only_outputs = ".jp-Cell-inputWrapper {display: none !important}"
            self.page.screenshot(path=Path(folder, f"{name}.png"), style=only_outputs)

    def look_in_every_way(self, name):
        "Light, dark and narrow, where nothing may scroll sideways."
        page, size = self.page, self.page.viewport_size
        self.keep(f"{name}-light")
        for theme in ("Dark", "Light") if os.environ.get("SCREENSHOTS") else ():
            self.command(f"Use Theme: JupyterLab {theme}")
            expect(page.locator(f"body[data-jp-theme-name='JupyterLab {theme}']")).to_be_attached()
            expect(page.locator("#jupyterlab-splash")).to_have_count(0)
            if theme == "Dark":
                self.keep(f"{name}-dark")
        page.set_viewport_size({"width": 480, "height": 12000})
        page.wait_for_function(
            "[...document.querySelectorAll('.dk')].every(box => box.scrollWidth <= box.clientWidth + 2)"
        )
        self.keep(f"{name}-narrow")
        page.set_viewport_size(size)

    def fill(self, name, text):
        if name == "model":
            self.shown.locator("select", has_text="Another model").select_option(label=OTHER_MODEL)
        self.field(name).fill(text)
        self.field(name).blur()

    def more_settings(self, tab):
        title = self.shown.locator(".lm-TabBar-tab, .p-TabBar-tab", has_text=tab)
        if not title.is_visible():
            self.unfold("More settings")
        title.click()

    def unfold(self, title):
        self.shown.locator("[class*=Collapse-header]", has_text=title).click()

    def set_up(self):
        self.page.locator(".jp-CodeCell .jp-InputPlaceholder .jp-Placeholder-content").click()
        self.run("Set-up")
        self.see("Runs go to")
        self.run("form = Form")

    def begin_a_long_run(self, scorer=None):
        self.set_up()
        self.fill("steps", "100000")
        self.more_settings("Watching")
        self.fill("preview_every", "60")
        if scorer:
            self.field("score").select_option(label="on")
            self.fill("score_model", scorer)
        self.unfold("More settings")
        self.command("Run All Cells")
        expect(self.shown.locator(".dk-previews b", has_text="step 240")).to_be_attached()
        [run] = map(Run, Path("runs").glob("[!.]*"))
        return run

    def upload(self, files):
        with self.page.expect_file_chooser() as chooser:
            self.shown.get_by_role("button", name="Upload (0)").click()
        chooser.value.set_files(files)


class Proxy:
    "On loopback, in front of the server. What the browser sends can be slowed, and its connections cut."

    def __init__(self, port):
        self.target, self.bytes_a_second, self.connections = ("127.0.0.1", port), None, []
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while browser := self.listener.accept()[0]:
                server = socket.create_connection(self.target)
                self.connections += [browser, server]
                for ends in ((browser, server, True), (server, browser, False)):
                    threading.Thread(target=self.carry, args=ends, daemon=True).start()

    def carry(self, source, target, is_upward):
        with suppress(OSError):
            while chunk := source.recv(2**16):
                target.sendall(chunk)
                if is_upward and (rate := self.bytes_a_second):
                    time.sleep(len(chunk) / rate)
            target.shutdown(socket.SHUT_RDWR)

    def cut(self):
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def proxy(lab):
    made = Proxy(urlparse(lab[0]).port)
    with made.listener:
        yield made
        made.cut()


@pytest.fixture
def notebook(lab, request):
    address, printed = lab
    if "proxy" in request.fixturenames:
        address = re.sub(r":\d+/", f":{request.getfixturevalue('proxy').port}/", address)
    assert "ssh -N -L" in printed
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "This test needs Chromium on the PATH."
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 1100, "height": 7000})
        page.set_default_timeout(120_000)
        select = page.locator(".jp-Dialog", has_text="Select Kernel")  # if a cell is run before the kernel is there
        page.add_locator_handler(select, lambda dialog: dialog.locator(".jp-mod-accept").click())
        page.goto(address)
        expect(page.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]")).to_be_attached()
        yield (notebook := Notebook(page))
        notebook.keep("last")
        browser.close()

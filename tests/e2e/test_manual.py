"""The manual's code runs as it is printed, and its links lead somewhere.

Tiny models lie in folders that have the real models' names, and a run's default length is cut to two updates.
"""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, dataset
from internals import CAPTION_MODEL, length, main, registry

from diffusion_kit import Config, Run, practice_path

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "nbs/lib/README.md", *sorted(ROOT.glob("docs/*.md"))]
STAND_INS = {
    "google/ddpm-cifar10-32": "untrained-ddpm",
    "stable-diffusion-v1-5/stable-diffusion-v1-5": "practice-sd",
    "stabilityai/stable-diffusion-3.5-medium": "practice-sd3",
    "stabilityai/stable-diffusion-xl-base-1.0": "untrained-sdxl",
}
OTHER_TRAINERS = {
    "config.toml": "network_module = 'networks.lora'\nnetwork_dim = 8",
    "dataset.toml": "[[datasets]]\nresolution = 512\n[[datasets.subsets]]\nimage_dir = 'photos'",
    "preset.json": '{"LoRA_type": "Standard", "network_dim": 8, "learning_rate": 0.0001}',
    "job.yaml": "job: extension\nconfig:\n  process: [{type: sd_trainer, datasets: [{folder_path: photos}]}]",
}
LEAVES = {  # what each page's code must leave behind
    "README": ["beach.png", "dog.safetensors", "runs/*/export/learned_embeds.*", "mine.png"],
    "adding-a-family": ["runs/*/export/*.safetensors"],
    "coming-from": [],
    "data": [],
    "first-lora": ["my-first-lora.safetensors", "photos/0.txt", "runs/dog/samples/*.png", "dog.safetensors"],
    "good-results": ["grid.png", "runs/sweep-*/*/export"],
    "models": ["heart.safetensors", "heart-small.safetensors"],
    "own-loop": ["toy-lora/*.safetensors"],
    "performance": ["runs/*/export", "runs/*/launch.log"],
    "runs": ["runs/*/checkpoints/*"],
    "settings": [],
}
SLOW = {"first-lora", "performance"}  # a real captioner, and several processes


def blocks(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text("utf-8"))


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "diffusion-kit":
        assert main(arguments) == 0
    else:  # the browser tests start the lab, and CI runs `make test`
        assert program == "make"
        subprocess.run(["make", "--dry-run", "-C", ROOT, *arguments], check=True, capture_output=True)


@pytest.fixture
def a_readers_folder(monkeypatch, tiny_scorer):
    monkeypatch.setattr(registry, "FAMILIES", dict(registry.FAMILIES))
    monkeypatch.setattr(length, "default_steps", lambda method, items: 2)
    for name, toy in STAND_INS.items():
        shutil.copytree(practice_path(toy), name)
    shutil.copytree(tiny_scorer, "facebook/dinov2-small")
    for name in ("photos", "red", "blue"):
        dataset(3, name, caption=None)
    for name, text in OTHER_TRAINERS.items():
        Path(name).write_text(text)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * (page.stem in SLOW))
        for page in PAGES
        if blocks(page)
    ],
)
def test_every_code_block_runs(page, a_readers_folder, request):
    if page.stem == "first-lora":
        Path(CAPTION_MODEL).parent.mkdir()
        Path(CAPTION_MODEL).symlink_to(request.getfixturevalue("small_captioner"))
    names = {}
    for language, code in blocks(page):
        if language == "python":
            exec(code, names)
        elif language == "toml":
            Path("example.toml").write_text(code)
            assert Config.load("example.toml").model in STAND_INS
            run_command("diffusion-kit check example.toml")
        else:
            assert language == "sh"
            for line in code.splitlines():
                run_command(line)
    assert [pattern for pattern in LEAVES[page.stem] if not list(Path().glob(pattern))] == []
    assert all(Run(path.parent).state != "failed" for path in Path("runs").rglob("run.json"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], anchor


@pytest.mark.parametrize(
    ("link", "is_broken"),
    [("b.html#there", False), ("https://example.com", False), ("b.html#gone", True), ("c.html", True), ("b.md", True)],
)
def test_the_sites_link_check(link, is_broken):
    Path("a.html").write_text(f'<a href="{link}">')
    for name in ("b.html", "b.md"):
        Path(name).write_text('<h2 id="there">')
    done = subprocess.run([sys.executable, ROOT / "scripts/check_links.py", "."], capture_output=True, text=True)
    assert (done.returncode == 1) == (link in done.stderr) == is_broken

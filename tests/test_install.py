"""The package, installed outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=1200, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_works_from_an_install(source, tmp_path):
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            Path("copy", name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, Path("copy", name))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", "copy")
        [requirement] = Path("dist").glob("*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
            run("git", *command, cwd="copy")
        requirement = f"git+{(tmp_path / 'copy').as_uri()}"

    # The dependencies are borrowed from this environment. A plain .pth does not bring its editable install along.
    run(sys.executable, "-m", "venv", "venv")
    [packages] = Path("venv").glob("lib/*/site-packages")
    run("venv/bin/pip", "install", "--no-deps", requirement)
    (packages / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("-packages")))
    shutil.rmtree("copy")
    assert run("venv/bin/python", "-c", "import diffusion_kit; print(diffusion_kit.__file__)").startswith(str(tmp_path))

    said = run("venv/bin/diffusion-kit", "demo", *["--steps", "2"] * (source == "git"))
    assert said.count("of 12 new pictures") == len(list(Path("runs/demo").glob("*/previews.png"))) == 3
    run("venv/bin/diffusion-kit", "notebooks", "notebooks")
    assert sorted(os.listdir("notebooks")) == sorted(path.name for path in (ROOT / "nbs/train").glob("*.ipynb"))


def test_a_new_environment_sees_the_torch_that_is_already_there():
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(sys.executable, ROOT / "scripts/share_torch.py", "venv")
    probe = "from importlib.util import find_spec; print(find_spec('torch').origin)"
    assert run("venv/bin/python", "-c", probe) == run(sys.executable, "-c", probe)

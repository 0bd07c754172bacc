"""The package, installed outside the checkout."""

import json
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


def copy_checkout():
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            Path("copy", name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, Path("copy", name))


def commit_copy():
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        run("git", *command, cwd="copy")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_the_demo_works_from_an_install(source, tmp_path):
    copy_checkout()
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", "copy")
        [requirement] = Path("dist").glob("*.whl")
    else:
        commit_copy()
        requirement = f"git+{(tmp_path / 'copy').as_uri()}"

    # The dependencies are borrowed from this environment. A plain .pth does not bring its editable install along.
    run(sys.executable, "-m", "venv", "venv")
    [packages] = Path("venv").glob("lib/*/site-packages")
    run("venv/bin/pip", "install", "--no-deps", requirement)
    (packages / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("-packages")))
    shutil.rmtree("copy")
    assert run("venv/bin/python", "-c", "import diffusion_kit; print(diffusion_kit.__file__)").startswith(str(tmp_path))

    said = run("venv/bin/diffusion-kit", "demo", "--steps", "2")
    assert said.count("of 12 new pictures") == len(list(Path("runs/demo").glob("*/previews.png"))) == 3
    run("venv/bin/diffusion-kit", "notebooks", "notebooks")
    assert sorted(os.listdir("notebooks")) == sorted(path.name for path in (ROOT / "nbs/train").glob("*.ipynb"))


def test_a_new_environment_sees_the_torch_that_is_already_there():
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(sys.executable, ROOT / "scripts/share_torch.py", "venv")
    probe = "from importlib.util import find_spec; print(find_spec('torch').origin)"
    assert run("venv/bin/python", "-c", probe) == run(sys.executable, "-c", probe)


SET_UP = "".join(json.loads((ROOT / "nbs/train/sd3_lora.ipynb").read_text("utf-8"))["cells"][1]["source"])


def test_the_set_up_cell_says_how_to_get_the_package():
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    done = subprocess.run(["venv/bin/python", "-c", SET_UP], capture_output=True, text=True)
    assert "upload that beside this notebook" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("source", ["clone", "git URL"])
def test_the_set_up_cell_installs_from(source, tmp_path):
    copy_checkout()
    run(sys.executable, "-m", "venv", "venv")
    cell = (
        SET_UP[: SET_UP.index("from diffusion_kit")]
        + "print(next(distributions(name='diffusion-kit')).read_text('direct_url.json'))"
    )
    if source == "git URL":
        commit_copy()
        cell = cell.replace('SOURCE = ""', f"SOURCE = {(tmp_path / 'copy').as_uri()!r}")
    folder = "copy/nbs/train" if source == "clone" else "."
    said = run(tmp_path / "venv/bin/python", "-c", cell, cwd=folder, env=os.environ | {"PIP_NO_DEPS": "1"})
    assert ("dir_info" if source == "clone" else "vcs_info") in said


@pytest.mark.slow
@pytest.mark.colab
@pytest.mark.xdist_group("colab")
def test_on_colabs_versions():
    "The notebooks' own first cell installs the wheel, with no constraints to hold pip back."
    python = ROOT / ".venv-colab/bin/python"
    pins = {line for line in (ROOT / "tests/colab-constraints.txt").read_text().splitlines() if line[0] != "#"}

    def installed():
        listing = "from importlib.metadata import distributions as d; print(*(f'{x.name}=={x.version}' for x in d()))"
        return set(run(python, "-c", listing).lower().replace("_", "-").split())

    run(python, "-m", "pip", "uninstall", "-y", "diffusion-kit")
    before = installed()
    assert {pin.replace("_", "-") for pin in pins} <= before
    copy_checkout()
    run(sys.executable, "-m", "build", "--wheel", "--outdir", ".", "copy")
    shutil.rmtree("copy")
    path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
    run(
        python,
        ROOT / "tests/support/colab_notebooks.py",
        env=os.environ | {"PATH": path, "COLAB_RELEASE_TAG": "imitation"},
    )
    assert before < installed()
    names = "pretend_t4", "wan", "flux_and_krea", "denoiser_files"
    files = [next(ROOT.glob(f"tests/*/test_{name}.py")) for name in names]
    wanted = "pretend_t4 or pipeline_gives or pipelines_picture or same_weights_as_its_folder"
    run(python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files, "-k", wanted)

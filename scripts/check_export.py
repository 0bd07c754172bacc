"""Fails if the package is not what the notebooks export. It exports into a copy, so nothing here is changed."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path


def modules(root: Path) -> dict[Path, bytes]:
    return {path.relative_to(root): path.read_bytes() for path in (root / "diffusion_kit").rglob("*.py")}


with tempfile.TemporaryDirectory() as folder:
    shutil.copytree("nbs", Path(folder, "nbs"), ignore=shutil.ignore_patterns("runs", ".*"))
    shutil.copy("pyproject.toml", folder)
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=folder, check=True)
    ours, fresh = modules(Path()), modules(Path(folder))
if stale := sorted(str(path) for path in ours.keys() | fresh.keys() if ours.get(path) != fresh.get(path)):
    sys.exit(f"Out of step with the notebooks: {', '.join(stale)}. Edit the notebooks, then run `make export`.")

"""Lets a new virtual environment see this interpreter's packages, if torch is among them.

`venv --system-site-packages` would not do: cloud images often keep torch in a virtual environment of their own, and
that flag looks past it to the base interpreter.
"""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

torch = find_spec("torch")
if torch and torch.origin:
    packages = Path(torch.origin).parent.parent
    ask = [str(Path(sys.argv[1], "bin", "python")), "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
    own = Path(subprocess.check_output(ask, text=True).strip())
    if own.resolve() != packages.resolve():
        (own / "shared_torch.pth").write_text(f"import site; site.addsitedir({str(packages)!r})\n")
        print(f"Using the torch that is already in {packages}")

"""Run by test_install.py under Colab's versions, beside a wheel: the notebooks, and then their exports."""

import importlib
import json
from pathlib import Path

import nbformat
from nbclient import NotebookClient

for name in ("textual_inversion", "dreambooth", "sd3_lora", "lora", "video_lora", "ddpm"):
    notebook = nbformat.read(Path(__file__).parents[2] / f"nbs/train/{name}.ipynb", 4)
    [form] = [cell for cell in notebook.cells if "Form(" in cell.source]
    form.source = form.source.replace("Config(", "Config(steps=2, ")  # test_notebooks.py has the whole runs
    NotebookClient(notebook, timeout=900, kernel_name="python3").execute()
    shown = json.dumps(notebook)
    assert all(text in shown for text in ("<b>Colab</b>", "Finished", "seed 0", "black.", "image/png")), name
    assert "#ef4444" not in shown, f"{name} shows an error"

importlib.invalidate_caches()  # the first notebook has only just installed the package
checks, helpers, kit = map(importlib.import_module, ("checks", "helpers", "diffusion_kit"))
assert "site-packages" in kit.__file__
runs = [kit.Run(path) for path in Path("runs").glob("[!.]*")]
assert len(runs) == 6
for run in runs:
    assert run.step == 2 and helpers.stock(run)
for model in (
    "practice-sd",
    "practice-sd3",
    "untrained-sdxl",
    "untrained-cogvideox",
    "untrained-flux2",
    "untrained-zimage",
    "untrained-flux",
    "untrained-krea2",
    "untrained-wan",
    "untrained-ddpm",
):
    config = helpers.quick(
        model=model, train_text_encoder="sd" in model, lr=0.01, rank=4, alpha=8, gradient_checkpointing=True
    )
    checks.check_export_is_the_trained_model(config)
    assert helpers.go(config.replace(precision="fp16", preview_every=4, out=f"half-{model}")).previews[4]

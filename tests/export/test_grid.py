"""Steps against strengths, and samples of another size."""

import shutil

import numpy as np
import pytest
from helpers import go, quick
from internals import main
from PIL import Image

from diffusion_kit import UserError, practice_path


@pytest.mark.parametrize("method", ["lora", "dreambooth", "textual_inversion"])
def test_each_cell_is_that_steps_sample_and_the_model_is_loaded_once(method, loads):
    run = go(quick(method, lr=0.01, checkpoint_every=2))
    prompt = run.config.preview_prompts[0]
    loads.clear()
    grid = run.grid(prompt, strengths=[0, 1.5], seed=3)
    assert loads.count("transformer") + loads.count("unet") == 1
    cells = set()
    for column, step in enumerate([2, 4]):
        for row, strength in enumerate([0, 1.5]):
            left, top = grid.width - 132 * (2 - column), grid.height - 132 * (2 - row)
            cell = np.asarray(grid)[top : top + 128 : 4, left : left + 128 : 4]
            assert (cell == run.sample(prompt, step=step, strength=strength, seed=3)[0]).all()
            cells.add(cell.tobytes())
    assert len(cells) == 3


def test_sizes_strengths_and_mistakes(capsys):
    run = go(quick(lr=0.01))
    assert [run.sample("a", size=size)[0].size for size in (48, [48, 16])] == [(48, 48), (48, 16)]
    assert main(["sample", str(run.path), "--prompt", "a", "--size", "48x16", "--strength", "0.5"]) == 0
    saved = np.asarray(Image.open(capsys.readouterr().out.strip()))
    assert (saved == run.sample("a", size=(48, 16), strength=0.5)[0]).all()
    for call, message in [
        (lambda: run.sample("a", size=33), "`size` is 33x33"),
        (lambda: run.sample("a", size=-8), "`size` cannot be -8"),
        (lambda: run.grid("a", steps=[3]), "Step 3 was not kept"),
        (lambda: run.grid("a", strengths=[]), "`strengths` cannot be"),
    ]:
        with pytest.raises(UserError, match=message):
            call()


def test_samples_and_the_loading_lines_take_more_steps_than_previews():
    model = shutil.copytree(practice_path("practice-sd"), "model")  # without the toy's presets
    run = go(quick(model=model, data="practice-subject", steps=1, preview_steps=None))
    assert run.config.preview_steps <= 20 and "num_inference_steps=25" in run.load_code()
    assert run.sample("a heart")[0] == run.sample("a heart", steps=25)[0] != run.sample("a heart", steps=20)[0]

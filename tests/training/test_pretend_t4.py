"""The CUDA branches, from encoding to the export, on a pretend T4. It is run on Colab's versions too."""

import os
import subprocess
import sys

import pytest
import torch
from cuda_on_cpu import pretend_t4
from helpers import CASES, METHODS, full, go, of_case, picture, quick, scaled_copy, status
from internals import StableDiffusion3
from pretend_t4 import ON_T4, check_on_t4
from wan_variants import wan

from diffusion_kit import UserError


@pytest.mark.slow
@pytest.mark.parametrize("name", [*METHODS, *CASES])
def test_every_family_and_method(name):
    settings = ON_T4 | ({} if name.startswith("ddpm") else {"preview_prompts": ["a heart"]})
    check_on_t4(of_case(name, **settings) if name in CASES else full(name, **settings))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:With `expert`")
@pytest.mark.parametrize("variant", ["5B from a picture", "2.1 from a picture", "low from a picture"])
def test_wan_from_a_picture(variant):
    check_on_t4(quick(**ON_T4 | wan(variant)), reference=picture(0, (48, 32)))


@pytest.mark.parametrize("family", ["flux2", "zimage"])
def test_safe_fp16(family):
    run = check_on_t4(quick(**ON_T4 | scaled_copy(family), preview_prompts=["a heart"], recompute_share=0.5))
    assert status(run)["plan"]["Plan"].startswith("safe fp16 on Tesla T4")


def test_a_tensor_that_is_left_on_the_host_is_caught(monkeypatch):
    predict = StableDiffusion3.predict
    monkeypatch.setattr(StableDiffusion3, "predict", lambda *args: predict(*args) * torch.ones(1))
    with pytest.raises(RuntimeError, match="same device"):
        check_on_t4(quick(**ON_T4))


def test_advice_names_only_precisions_that_the_t4_has():
    model = scaled_copy("zimage", {"to_v.weight": 1e7})
    with pretend_t4(), pytest.raises(UserError, match="set `precision` to fp32.$"), pytest.warns(match="no bf16"):
        go(quick(**ON_T4 | model | {"preview_every": 0}, precision="bf16"))


def test_cublas_is_set_up_for_deterministic_kernels_before_anything_can_run():
    script = "import os, sys, diffusion_kit; print('torch' in sys.modules, os.environ['CUBLAS_WORKSPACE_CONFIG'])"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CUBLAS")}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "False :4096:8\n"

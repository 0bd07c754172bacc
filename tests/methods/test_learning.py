"""Real learning, judged on the exported file in stock diffusers."""

from itertools import product

import pytest
from checks import base_pipeline, check_learned, share_matched
from helpers import METHODS, go
from internals import objectives

from diffusion_kit import Config


def practice_run(method, **changes):
    model = "practice-sd3" if method == "lora" else "practice-sd"
    return go(Config(method=method, model=model, preview_every=0, **{"device": "cpu"} | changes))


def sixteen_bit_cases():
    for method, precision in product(METHODS, ["fp16", "bf16"]):
        # A CPU has no quick 16-bit convolutions, so CI learns only in what a T4 does most.
        is_long = (method, precision) != ("lora", "fp16")
        yield pytest.param(method, precision, "cpu", marks=pytest.mark.long if is_long else ())
        yield pytest.param(method, precision, "cuda", marks=pytest.mark.gpu)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "precision", "device"), list(sixteen_bit_cases()))
def test_the_subject_is_learned_in_16_bits(method, precision, device):
    "test_notebooks.py has the same in fp32."
    run = practice_run(method, precision=precision, device=device)
    assert share_matched(base_pipeline(run.config.model), run) <= 0.1
    check_learned(run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "option"),
    [
        pytest.param("dreambooth", {"optimizer": "adamw8bit", "gradient_checkpointing": True}, marks=pytest.mark.long),
        ("lora", {"quantize": True}),
    ],
)
def test_the_subject_is_learned_with_less_memory(method, option):
    check_learned(practice_run(method, **option))


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("method", "target"), [("textual_inversion", "noise"), ("dreambooth", "clean"), ("lora", "noise")]
)
def test_a_wrong_target_fails_the_same_check(method, target, monkeypatch):
    """A whole UNet retrained to give the noise in place of v still draws this subject, so the judge cannot see that
    mix-up for DreamBooth. test_split.py pins its target against plain PyTorch."""
    for kind in (objectives.Diffusion, objectives.FlowMatching):

        def wrong(self, clean, noise, quantiles, right=kind.__call__):
            return right(self, clean, noise, quantiles)._replace(target=noise if target == "noise" else clean)

        monkeypatch.setattr(kind, "__call__", wrong)
    run = practice_run(method)
    with pytest.raises(AssertionError, match="the subject was not learned"):
        check_learned(run)

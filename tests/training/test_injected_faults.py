"""Faults that fine-tuning scripts have had, put back on purpose. Each must fail a check that the product passes."""

import pytest
from checks import check_export_is_the_trained_model, check_max_norm, check_split
from helpers import full, quick
from internals import Learner, Lora, PlainBackend
from torch.nn.utils import clip_grad_norm_

from diffusion_kit.lora import apply_max_norm

pytestmark = [pytest.mark.slow, pytest.mark.long]


def on_each_micro_batch(monkeypatch, fault):
    "Runs `fault(learner)` after each micro-batch's backward pass."
    update, accumulate, learners = Learner.update, PlainBackend.accumulate, []

    def faulty(self, loss_fn, passes, *args, **options):
        sums = []
        for one in passes:
            sums += accumulate(self, loss_fn, [one], *args, **options)
            fault(learners[-1])
        return sums

    monkeypatch.setattr(Learner, "update", lambda self: learners.append(self) or update(self))
    monkeypatch.setattr(PlainBackend, "accumulate", faulty)


FAULTS = {  # each with what it spoils first
    "none": (lambda learner: None, None),
    "clipping": (
        lambda learner: clip_grad_norm_(learner.parameters.values(), learner.settings.max_grad_norm),
        "weights",
    ),
    "ema": (lambda learner: learner.ema.update(), "ema"),
    "schedule": (lambda learner: learner.step._schedulers[0].step(), "weights"),
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("method", ["textual_inversion", "dreambooth", "lora"])
@pytest.mark.parametrize("fault", ["clipping", "ema", "schedule"])
def test_a_fault_on_each_micro_batch_is_caught(method, fault, monkeypatch):
    on_each_micro_batch(monkeypatch, FAULTS[fault][0])
    with pytest.raises(AssertionError, match=f"the split changed the {FAULTS[fault][1]}"):
        check_split(full(method), micro_batch=1)


def test_the_means_of_injecting_them_is_harmless(monkeypatch):
    on_each_micro_batch(monkeypatch, FAULTS["none"][0])
    check_split(full("lora"), micro_batch=1)


def test_max_norm_on_each_micro_batch_is_caught(monkeypatch):
    on_each_micro_batch(
        monkeypatch, lambda learner: apply_max_norm(learner.components.models, learner.settings.max_norm)
    )
    monkeypatch.setattr(Lora, "adjust", lambda *_: {})
    with pytest.raises(AssertionError, match="the export is over the limit"):
        check_max_norm(full("lora", micro_batch=1))


def test_swapped_clip_encoders_are_caught(monkeypatch):
    write, other = Lora.write, {"text_encoder": "text_encoder_2", "text_encoder_2": "text_encoder"}

    def swapping(self, weights, path):
        parts = {key: key.split(".", 1) for key in weights}
        write(self, {f"{other.get(model, model)}.{rest}": weights[key] for key, (model, rest) in parts.items()}, path)

    monkeypatch.setattr(Lora, "write", swapping)
    with pytest.raises(AssertionError, match="text_encoder"):
        check_export_is_the_trained_model(quick("lora", train_text_encoder=True))

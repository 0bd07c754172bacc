"""Faults that fine-tuning scripts have had, put back on purpose. Each must fail a check that the product passes."""

import pytest
import torch
from checks import check_export_is_the_trained_model, check_max_norm, check_split
from helpers import full, quick

from diffusion_kit.methods.lora import Lora
from diffusion_kit.step import Step


def on_each_micro_batch(monkeypatch, fault):
    "Runs `fault(step)` between one micro-batch's backward and the next one's forward, and after the last."
    accumulate = Step._accumulate

    def faulty(self, samples, loss_fn, micro_batch):
        def losses(piece):
            if piece[0] is not samples[0]:
                fault(self)
            return loss_fn(piece)

        total = accumulate(self, samples, losses, micro_batch)
        fault(self)
        return total

    monkeypatch.setattr(Step, "_accumulate", faulty)


FAULTS = {
    "none": lambda step: None,
    "clipping": lambda step: torch.nn.utils.clip_grad_norm_(step._model.parameters(), step._max_grad_norm),
    "ema": lambda step: step._after_update[1](),
    "schedule": lambda step: step._scheduler.step(),
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("method", ["textual_inversion", "dreambooth", "lora"])
@pytest.mark.parametrize("fault", ["clipping", "ema", "schedule"])
def test_a_fault_on_each_micro_batch_is_caught(method, fault, monkeypatch):
    on_each_micro_batch(monkeypatch, FAULTS[fault])
    with pytest.raises(AssertionError):
        check_split(full(method), micro_batch=1)


def test_the_means_of_injecting_them_is_harmless(monkeypatch):
    on_each_micro_batch(monkeypatch, FAULTS["none"])
    check_split(full("lora"), micro_batch=1)


def test_max_norm_on_each_micro_batch_is_caught(monkeypatch):
    moved = {}

    def fault(step):
        if step not in moved:
            moved[step] = step._after_update.pop(0)
        with torch.no_grad():
            moved[step]()

    on_each_micro_batch(monkeypatch, fault)
    with pytest.raises(AssertionError):
        check_max_norm(full("lora", micro_batch=1))


def test_swapped_clip_encoders_are_caught(monkeypatch):
    write, other = Lora.write, {"text_encoder": "text_encoder_2", "text_encoder_2": "text_encoder"}

    def swapping(self, weights, path):
        parts = {key: key.split(".", 1) for key in weights}
        write(self, {f"{other.get(model, model)}.{rest}": weights[key] for key, (model, rest) in parts.items()}, path)

    monkeypatch.setattr(Lora, "write", swapping)
    with pytest.raises(AssertionError, match="text_encoder"):
        check_export_is_the_trained_model(quick("lora", train_text_encoder=True))

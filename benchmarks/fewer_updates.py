"""Which changes to a plain LoRA reach its likeness in half the updates, on google/ddpm-cifar10-32?

Give a folder of photos for each subject. Each contender's rate is tuned on the first subject, in factors
of two, until both of its neighbours are worse. Results are kept in the work folder, so several processes can each take
some contenders, and an interrupted benchmark goes on where it was.
"""

import argparse
import json
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from diffusers import DDPMScheduler

from diffusion_kit import Config, Run, sweep, train
from diffusion_kit.data.images import fit, load_image
from diffusion_kit.export.scoring import Scorer
from diffusion_kit.methods.lora import Lora

MODEL = "google/ddpm-cifar10-32"
FULL, HALF = 240, 120
SAMPLES, SAMPLING_STEPS = 16, 10
USUAL_RATE = 3e-3
SWEPT_RATES = [USUAL_RATE / 4, USUAL_RATE, USUAL_RATE * 4]
WEIGHTS = (1 / DDPMScheduler().alphas_cumprod).clamp(max=100)


class Contender(NamedTuple):
    settings: dict[str, Any] = {}
    updates: int = HALF
    first_rate: float = USUAL_RATE
    up_ratio: float = 1
    is_weighted: bool = False


CONTENDERS = {
    "plain": Contender(updates=FULL),
    "plain-half": Contender(),
    "lora-plus": Contender(up_ratio=4, first_rate=USUAL_RATE / 2),
    "weighted": Contender(is_weighted=True),
    "both": Contender(up_ratio=4, is_weighted=True, first_rate=USUAL_RATE / 2),
    "noise-range": Contender({"noise_range": (0.3, 1)}),
    "decay": Contender({"lr_schedule": "linear", "targets": ["all-linear", "conv1", "conv2", "conv_shortcut"]}),
}


def weighted_loss(prediction: torch.Tensor, target: torch.Tensor, timesteps: torch.Tensor) -> torch.Tensor:
    return (prediction - target).square().flatten(1).mean(1) * WEIGHTS[timesteps]


def base_config(subject: Path) -> Config:
    return Config(model=MODEL, data=subject, checkpoint_every=HALF // 3, keep_checkpoints=9, device="cpu")


def likeness(run: Run, step: int, subject: Path) -> float:
    "Of samples that stock diffusers draws from the export."
    names: dict[str, Any] = {}
    exec(run.load_code(step).rpartition("\n")[0], names)  # less the line that draws
    names["pipe"].set_progress_bar_config(disable=True)
    options = {"num_inference_steps": SAMPLING_STEPS, "use_clipped_model_output": True}
    samples = names["pipe"](SAMPLES, generator=torch.manual_seed(0), **options).images
    photos = [(path.name, fit(load_image(path), (32, 32))) for path in sorted(subject.iterdir())]
    return Scorer("facebook/dinov2-small", photos)(samples)["likeness"]


def measure(name: str, subject: Path, rate: float, work: Path) -> float:
    contender, kept = CONTENDERS[name], work / f"{name}-{subject.name}-{rate:g}.json"
    if not kept.exists():
        out = work / f"{name.removesuffix('-half')}-{subject.name}" / f"lr-{rate}"
        if not (out.exists() and Run(out).step >= contender.updates):
            config = base_config(subject).replace(out=out, lr=rate, steps=contender.updates, preview_every=0)

            def rate_of(method: Lora, parameter: str) -> float:
                return rate * (contender.up_ratio if ".lora_B." in parameter else 1)

            with patch.object(Lora, "rate_of", rate_of) if contender.up_ratio > 1 else nullcontext():
                loss = weighted_loss if contender.is_weighted else None
                train(config.replace(**contender.settings), progress=False, loss=loss)
        kept.write_text(json.dumps(likeness(Run(out), contender.updates, subject)))
    print(f"{kept.stem}: {json.loads(kept.read_text()):.3f}", flush=True)
    return json.loads(kept.read_text())


def tuned_rate(name: str, subject: Path, work: Path) -> float:
    best = CONTENDERS[name].first_rate
    while True:
        scores = {rate: measure(name, subject, rate, work) for rate in (best, best * 2, best / 2)}
        if scores[best] == max(scores.values()):
            return best
        best = max(scores, key=scores.__getitem__)


def check_sweep(subject: Path, work: Path) -> None:
    "The losers are then trained to the end, and serve as the plain contender's runs."
    config = base_config(subject).replace(out=work / f"plain-{subject.name}", steps=FULL, score=True)
    result = sweep(config, lr=SWEPT_RATES, progress=False)
    print(result, flush=True)
    for run in result.runs:
        whole = run if run.state == "finished" else train(run.config.replace(preview_every=FULL), progress=False)
        print(f"lr={run.config.lr:g} in full: {whole.scores[FULL]['likeness']:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="+", type=Path)
    parser.add_argument("--work", type=Path, default=Path("runs/fewer-updates"))
    parser.add_argument("--contenders", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    if "plain" in given.contenders:
        check_sweep(given.subjects[0], given.work)
    rows = []
    for name in given.contenders:
        rate = tuned_rate(name, given.subjects[0], given.work)
        scores = [measure(name, subject, rate, given.work) for subject in given.subjects]
        rows.append([name, CONTENDERS[name].updates, f"{rate:g}", *(f"{s:.2f}" for s in (*scores, fmean(scores)))])
    for row in rows:
        print("|", " | ".join(map(str, row)), "|")

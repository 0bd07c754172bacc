"""Does the judge advise a good step? Run: python benchmarks/judge.py [SEED ...]

Each method trains the practice subject twice: with its preset, and on one or two pictures for far too long. The
truth of a step is the share of 32 pictures, drawn by stock diffusers, that show the subject on a background that was
asked for and never trained on.
The judge was designed on seeds 0 to 5, so the default is 6 to 8.
"""

import sys
import tempfile
import warnings
from pathlib import Path
from statistics import fmean

import diffusers
import torch
import transformers

from diffusion_kit import Config, Run, train
from diffusion_kit.judge.verdict import LIKENESS, best_of, discounted
from diffusion_kit.practice.presets import COLOURS, SUBJECT, UNSEEN_BACKGROUNDS, matches

MODELS = {"textual_inversion": "practice-sd", "dreambooth": "practice-sd", "lora": "practice-sd3"}
HEALTHY_STEPS = {"textual_inversion": 320, "dreambooth": 320, "lora": 400}
OVERTRAINED = {  # the backgrounds of the training pictures, whether captions name them, and the settings
    "textual_inversion": (["white"], False, {"steps": 640, "lr": 0.3, "vectors": 6, "init_word": "heart"}),
    "dreambooth": (["white"], True, {"steps": 1280, "lr": 1e-4, "train_text_encoder": False}),
    "lora": (["white", "green"], True, {"steps": 1280, "lr": 3e-3}),
}
ABLATIONS = {"following": {"following": None}, "copies": {"copies": [None]}}


def overtrained(method: str, folder: Path) -> dict:
    backgrounds, is_captioned, settings = OVERTRAINED[method]
    folder.mkdir()
    for name, place in zip(backgrounds, [(12, 0, 0), (10, 2, -1)], strict=False):
        SUBJECT.draw(COLOURS[name], *place).save(folder / f"{name}.png")
        if is_captioned:
            (folder / f"{name}.txt").write_text(f"a photo of sks heart on a {name} background")
    return settings | {"data": folder, "prompt": "a photo of sks heart", "trigger": "sks heart"}


def truth(run: Run, step: int) -> float:
    scope: dict = {}
    exec(run.load_code(step).rpartition("\n")[0], scope)  # all but the line that draws
    scope["pipe"].set_progress_bar_config(disable=True)
    prompts = [prompt for prompt in run.config.preview_prompts or [] for _ in range(8)]
    options: dict = {"max_sequence_length": 1} if run.config.model == "practice-sd3" else {}
    seeds = [torch.Generator().manual_seed(1000 + index) for index in range(len(prompts))]
    options |= {"height": 32, "width": 32, "num_inference_steps": 20, "guidance_scale": 2, "generator": seeds}
    pictures = scope["pipe"](prompts, **options).images
    return fmean(matches(each, SUBJECT, COLOURS[UNSEEN_BACKGROUNDS[i // 8]]) for i, each in enumerate(pictures))


def advice_without(run: Run, change: dict) -> int:
    "The advised step, had the judge lacked one of its scores."
    best = best_of({step: discounted(scores | change) for step, scores in run.scores.items() if step}, LIKENESS)
    return best.step if LIKENESS.beats(best.score, best.newest, LIKENESS.clear_gain) else run.step


def measure(method: str, kind: str, seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        own = overtrained(method, Path(folder, "data")) if kind == "overtrained" else {"steps": HEALTHY_STEPS[method]}
        config = Config(method=method, model=MODELS[method], seed=seed, score=True, out=Path(folder, "run"), **own)
        every = own["steps"] // 10
        run = train(config.replace(preview_every=every, checkpoint_every=every, keep_checkpoints=0), progress=False)
        truths = {step: truth(run, step) for step in run.kept_steps}
        steps = {"advised": run.recommend()[0], "last": run.step, "best": max(truths, key=truths.__getitem__)}
        cells = [f"{truths[step]:.2f} at {step:,}" for step in steps.values()]
        print(f"| {method} | {kind} | {seed} | {' | '.join(cells)} |", flush=True)
        steps |= {name: advice_without(run, change) for name, change in ABLATIONS.items()}
        return {name: truths[step] for name, step in steps.items()}


warnings.simplefilter("ignore")
for library in (diffusers, transformers):
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
print("| Method | Run | Seed | Advised | Last | Best |\n|---|---|---|---|---|---|")
seeds = [int(seed) for seed in sys.argv[1:]] or [6, 7, 8]
rows = [measure(method, kind, seed) for method in MODELS for kind in ("healthy", "overtrained") for seed in seeds]
means = {name: fmean(row[name] for row in rows) for name in rows[0]}
print(f"| Mean | | | {means['advised']:.2f} | {means['last']:.2f} | {means['best']:.2f} |\n")
for name in ("advised", *ABLATIONS):
    closed = (means[name] - means["last"]) / (means["best"] - means["last"])
    print(f"{'The judge' if name == 'advised' else f'Without {name}, it'} closes {closed:.0%} of the gap.")

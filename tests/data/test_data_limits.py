"""Any caption under the limit, and an argument of any type, either works or gets a clear error."""

import numpy as np
import pytest
import torch
from helpers import dataset, go, quick
from hypothesis import given
from hypothesis import strategies as st
from internals import CHOICE, main, with_choices
from torch import nn

from diffusion_kit import Run, UserError, check, train
from diffusion_kit.data.dataset import ImageDataset
from diffusion_kit.ema import EMA
from diffusion_kit.lora import add_lora
from diffusion_kit.step import Step


@given(st.text("{}|ab ", max_size=16), st.randoms())
def test_choices_are_made_innermost_first_from_the_left(caption, random):
    picks = [random.random() for _ in caption]

    def picker():
        left = iter(picks)
        return lambda options: options[int(next(left) * len(options))]

    wanted, pick = caption, picker()
    while choice := CHOICE.search(wanted):
        wanted = wanted[: choice.start()] + pick(choice[1].split("|")) + wanted[choice.end() :]
    assert with_choices(caption, picker()) == " ".join(wanted.split())


CAPTIONS = {"many": "{a|b} " * 10_000, "deep": "{a|" * 10_000 + "}" * 10_000, "open": "{" + "|a" * 30_000}


@pytest.mark.parametrize("kind", CAPTIONS)
def test_a_caption_that_is_all_choices_trains(kind):
    data = dataset(1)
    (data / "0.txt").write_text(CAPTIONS[kind])
    assert go(quick(data=data, caption_lines="choose", steps=1, batch_size=1, preview_every=1)).state == "finished"


def test_too_many_captions_to_cache_are_refused():
    pictures = ImageDataset(dataset(1, caption="{{a|b|c|d}} " * 15), 32, caption_lines="choose")
    with pytest.raises(UserError, match="too many to cache"):
        pictures.cache("text", lambda texts: torch.zeros(1, 1), "encoder", of="caption")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    return Run(go(quick(steps=1, out=folder / "run", cache_dir=folder / "cache")).path)


def step_with(loss_fn, **options):
    model = nn.Linear(1, 1)
    return Step(model, torch.optim.SGD(model.parameters(), 0.1))(torch.ones(2, 1), loss_fn, **options)


WRONG = {
    "`strength`": lambda run: run.sample("a", strength=[0.5, 1]),
    "`step`": lambda run: run.sample("a", step=[1]),
    "`step` cannot be 0.5": lambda run: run.archive(0.5),
    "`guidance`": lambda run: run.sample("a", guidance=float("nan")),
    "`prompt`": lambda run: run.sample(None),
    "a PIL image": lambda run: run.sample("a", reference=np.zeros((8, 8, 3))),
    "`timeout`": lambda run: run.wait("soon"),
    "`resolution`": lambda _: check(dataset(1), resolution=0),
    "Set `data`": lambda _: check(None),
    "`batch_size`": lambda _: ImageDataset(dataset(1), 32).batches(2.5),
    "`rank`": lambda _: add_lora(nn.Sequential(nn.Linear(2, 2)), "0", rank=0),
    "`max_decay`": lambda _: EMA(nn.Linear(1, 1).parameters(), max_decay=2),
    "`micro_batch`": lambda _: step_with(lambda x: x[:, 0], micro_batch=0.5),
    "`loss_fn` gave a tuple": lambda _: step_with(lambda x: (x[:, 0], {})),
    "`loss` gave a tuple": lambda _: train(quick(), loss=lambda p, y, t: (p - y, {}), progress=False),
}


@pytest.mark.parametrize("named", WRONG)
def test_a_wrong_argument_is_named(named, run):
    with pytest.raises(UserError, match=named):
        WRONG[named](run)


def test_numpys_numbers_work(run):
    ours = run.sample(np.array(["a"]), seed=np.int64(3), strength=np.float32(0.5), step=np.int32(1))
    assert ours[0].tobytes() == run.sample("a", seed=3, strength=0.5)[0].tobytes() and run.sample([]) == []
    pictures = ImageDataset(dataset(3), np.int64(32))
    assert list(pictures.batches(np.int64(2), np.int64(1))) == list(pictures.batches(2, 1))
    assert quick(seed=np.int64(3), lr=np.float32(0.5)).seed == 3


@pytest.mark.parametrize("size", ["nan", "-1"])
def test_a_size_to_trim_to_that_is_none(size, capsys):
    assert main(["cache", f"--trim={size}"]) == 2 and "`--trim` cannot be" in capsys.readouterr().err

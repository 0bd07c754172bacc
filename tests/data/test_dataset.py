"""ImageDataset, with no Config and no model."""

import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from helpers import Loaded, clips, dataset, quick
from hypothesis import given
from hypothesis import strategies as st
from internals import prepared_tensors
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

from diffusion_kit import UserError
from diffusion_kit.data.dataset import ImageDataset

SIZES = [(32, 32), (64, 32), (24, 48)]


@pytest.fixture
def pictures():
    dataset(5, "photos/3_sks heart", SIZES)
    dataset(2, "photos/more", caption=None)
    return ImageDataset("photos", 32, prompt="a heart", trigger="sks", flip=True, shuffle_tags=True)


@given(st.integers(1, 8), st.integers(0, 9), st.integers(0, 30))
def test_the_sampler_drops_nothing_and_starts_anywhere(pictures, size, seed, start):
    sampler = pictures.batches(size, seed)
    length, epochs = len(sampler), [list(sampler) for _ in range(2)]
    for epoch in epochs:
        assert len(epoch) == length and sorted(sum(epoch, [])) == list(range(17)) == list(range(len(pictures)))
    assert epochs[0] != epochs[1]
    stream = list(pictures.batches(size, seed, steps=60))
    assert stream[: 2 * length] == epochs[0] + epochs[1]
    assert list(pictures.batches(size, seed, start=start, steps=60)) == stream[start:]
    assert list(pictures.batches(size, seed, start=start)) == stream[start : (start // length + 1) * length]


def test_workers_and_the_default_collate_give_the_same_batches(pictures):
    pictures.cache("small", lambda pixels: pixels[..., ::8, ::8], "every eighth")
    pictures.cache("length", lambda captions: torch.tensor([len(captions[0])]), "letters", of="caption")
    loaders = [DataLoader(pictures, batch_sampler=pictures.batches(4, 1), num_workers=count) for count in (0, 2)]
    alone, shared = ([batch for _ in range(2) for batch in loader] for loader in loaders)
    for ours, theirs in zip(alone, shared, strict=True):
        assert ours["caption"] == theirs["caption"] and torch.equal(ours["pixel_values"], theirs["pixel_values"])
        assert torch.equal(theirs["small"], ours["pixel_values"][..., ::8, ::8])
        assert theirs["length"].tolist() == list(map(len, ours["caption"]))
        assert ours["pixel_values"].abs().max() <= 1
    assert len({batch["pixel_values"].shape[2:] for batch in alone}) == 3
    captions = Counter(caption for batch in alone for caption in batch["caption"])
    assert captions["sks, a heart"] == 4 and len(captions) > 10
    assert len({seed for batch in alone for seed in batch["seed"].tolist()}) == 34


def test_the_cache_is_keyed_by_content():
    folder, calls, encoder = dataset(3), [], nn.Conv2d(3, 1, 1)

    def encoded_anew():
        calls.clear()
        pictures = ImageDataset(folder, 32)
        pictures.cache("out", lambda pixels: calls.append(1) or encoder(pixels), encoder, keep_pixels=False)
        assert set(pictures[0]) == {"out", "caption", "seed"}
        return len(calls) - 1, pictures  # one is the probe

    assert encoded_anew()[0] == 3
    (folder / "0.png").rename(folder / "0.PNG")
    Image.new("RGB", (32, 32)).save(folder / "1.png")
    assert encoded_anew()[0] == 1
    encoder.bias.data += 1
    count, pictures = encoded_anew()
    shutil.rmtree("xdg")
    with pytest.raises(UserError, match="Call `cache` again"):
        pictures[0]
    assert count == 3


def test_an_edited_encoding_function_encodes_anew():
    pictures, encoder = ImageDataset(dataset(1), 32), nn.Conv2d(3, 1, 1)
    pictures.cache("out", lambda pixels: encoder(pixels), encoder)
    unscaled = pictures[0]["out"]
    pictures.cache("out", lambda pixels: encoder(pixels) * 0.5, encoder)
    assert torch.equal(pictures[0]["out"], unscaled * 0.5)


@pytest.mark.parametrize("workers", [0, 1])
def test_another_sampler_gets_new_seeds_each_epoch_or_a_warning(workers):
    pictures, seeds = ImageDataset(dataset(3), 32), []
    with pytest.warns(UserWarning, match="set_epoch"):
        next(iter(DataLoader(pictures)))
    loader = DataLoader(pictures, 3, num_workers=workers, persistent_workers=bool(workers))
    for epoch in (0, 1, 0):
        pictures.set_epoch(epoch)
        seeds += [batch["seed"].tolist() for batch in loader]
    assert seeds[0] == seeds[2] and len({*seeds[0], *seeds[1]}) == 6


def test_it_gives_what_the_trainer_trains_on():
    folder = dataset(3, sizes=SIZES)
    mask = Image.new("L", (32, 32))
    mask.paste(255, (0, 0, 16, 32))
    mask.save(folder / "0-masklabel.png")
    pool = Loaded(
        quick(model="practice-sd", data=folder, buckets=True, masked_loss=True), attach=False
    ).plan.dataset.pool
    pictures = ImageDataset(folder, 32, masks=True)
    for sample, (item, shape) in zip(pictures, pool.entries, strict=True):
        assert torch.equal(sample["pixel_values"], prepared_tensors(item, shape, False)[0])
        assert sample["caption"] == item.caption and sample["mask"].mean() == (0.5 if item.mask else 1)


def test_clips_and_bad_input():
    assert ImageDataset(clips()["data"], (48, 32), frames=9, fps=16)[0]["pixel_values"].shape == (3, 9, 32, 48)
    with pytest.raises(UserError, match="no caption, and there is no `prompt`"):
        ImageDataset(dataset(1, caption=None), 32)
    Path("photos/bad.png").touch()
    with pytest.raises(UserError, match=r"bad\.png"):
        ImageDataset("photos", 32, prompt="a heart")


def test_inside_a_concat_dataset_a_repeated_epoch_is_warned_of():
    pictures = ImageDataset(dataset(3), 32)
    loader = DataLoader(torch.utils.data.ConcatDataset([pictures]), 3)
    list(loader)
    with pytest.warns(UserWarning, match="set_epoch"):
        list(loader)

"""Buckets, flips, captions, masks and the cache."""

import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from helpers import Loaded, assert_identical, checksum, dataset, go, picture, quick, samples_of
from hypothesis import given
from hypothesis import strategies as st
from internals import Order, Variants, bucket_sizes, cache, make_plan
from PIL import Image
from safetensors.torch import load, load_file, save_file

from diffusion_kit import UserError, practice_path


@given(
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3)), min_size=1, max_size=12),
    st.integers(1, 7),
    st.integers(0, 99),
)
def test_every_epoch_has_every_picture(items, batch_size, seed):
    repeats, buckets = zip(*items, strict=True)
    order, length = Order(repeats, buckets, batch_size, seed), sum(repeats)
    forwards = [order[position] for position in range(3 * length)]
    assert forwards == [order[position] for position in reversed(range(3 * length))][::-1]
    for epoch in range(3):
        assert Counter(forwards[epoch * length :][:length]) == dict(enumerate(repeats))


@given(st.integers(1, 20), st.sampled_from([8, 16, 64]))
def test_buckets_fit_the_model_and_the_area(multiple, step):
    side = multiple * step
    sizes = bucket_sizes((side, side), step)
    assert (side, side) in sizes and all(w % step == h % step == 0 and w * h <= side**2 for w, h in sizes)


def test_pictures_keep_their_shape_and_none_is_dropped():
    sizes = [(90, 60), (60, 90), (64, 64), (900, 30)]
    got = {
        sample.item.path: sample.shape
        for sample in samples_of(quick(data=dataset(4, sizes=sizes), buckets=True, batch_size=4))
    }
    assert got == {"0.png": (40, 24), "1.png": (24, 40), "2.png": (32, 32), "3.png": (40, 24)}


@given(
    st.lists(st.sampled_from(["red", "on grass", "asleep", "sksy", "night"]), unique=True),
    st.integers(0, 5),
    st.integers(0, 99),
)
def test_variants_keep_the_trigger_and_are_all_known_beforehand(tags, place, seed):
    tags = [*tags[:place], "a sks dog", *tags[place:]]
    caption, variants = ", ".join(tags), Variants("sks dog", 0.3, True, seed)
    picked = [variants.pick(caption, slot) for slot in range(200)]
    assert set(picked) <= variants.all(caption) and 30 < picked.count("sks dog") < 90
    for text in set(picked) - {"sks dog"}:
        assert sorted(text.split(", ")) == sorted(tags) and text.split(", ").index("a sks dog") == tags.index(
            "a sks dog"
        )
    assert len(tags) < 5 or len(set(picked)) > 2


def test_variants_need_no_encoder_once_training_has_begun(loads):
    config = quick(data=dataset(3), caption_dropout=0.3, shuffle_tags=True, steps=8)
    used = {sample.caption for sample in samples_of(config.replace(trigger="sks heart"), updates=8)}
    assert "sks heart" in used and len(used) > 6
    go(config)
    assert loads == ["text_encoder", "text_encoder_2", "vae", "transformer"]


def test_long_captions_are_warned_of_per_file():
    dataset(3, caption="sks heart")
    Path("photos/0.txt").write_text("sks heart " + "red " * 30)
    Path("photos/1.txt").write_text("red " * 30 + "sks heart")
    notes = sorted(make_plan(quick(data="photos")).notes)
    assert [note[:5] for note in notes] == ["0.png", "1.png"] and "reads 22 of its 32 tokens" in notes[0]


@pytest.mark.parametrize("kind", ["alpha", "file"])
def test_a_mask_is_cropped_and_flipped_with_its_picture(kind):
    image, mask = Image.new("RGB", (64, 32), "blue"), Image.new("L", (64, 32))
    image.paste("red", (0, 0, 24, 32))
    mask.paste(255, (0, 0, 24, 32))
    Path("photos").mkdir()
    if kind == "alpha":
        image.putalpha(mask)
    else:
        mask.save("photos/a-masklabel.png")
    image.save("photos/a.png")
    loaded = Loaded(quick(data="photos", prompt="a heart", masked_loss=True))
    for flip in (False, True):
        entry = loaded.latents((32, 32), flip)
        drawn = loaded.family.codec.pixels(loaded.components.load_codec(), entry["mean"])[0, :, 16, 2::4]
        expected = [True] * 2 + [False] * 6
        assert (
            (entry["mask"][0, 0, 4] > 0.5).tolist()
            == (drawn[0] - drawn[2] > 0.7).tolist()
            == expected[:: -1 if flip else 1]
        )


def test_a_mask_and_its_opposite_share_out_the_loss():
    dataset(1)
    losses = {"whole": go(quick(data="photos", steps=1)).metrics[0]["loss"]}
    for name, (inside, outside) in {"left": (255, 0), "right": (0, 255)}.items():
        mask = Image.new("L", (32, 32), outside)
        mask.paste(inside, (0, 0, 12, 32))
        mask.save("photos/0-masklabel.png")
        losses[name] = go(quick(data="photos", steps=1, masked_loss=True)).metrics[0]["loss"]
    assert losses["left"] + losses["right"] == pytest.approx(losses["whole"], rel=1e-5) and min(losses.values()) > 0
    Image.new("L", (32, 32), 1).save("photos/0-masklabel.png")
    with pytest.raises(UserError, match="0.png: Its mask is all black"):
        go(quick(data="photos", masked_loss=True))
    Image.new("L", (32, 64)).save("photos/0-masklabel.png")
    with pytest.raises(UserError, match="0-masklabel.png: The mask is 32×64"):
        go(quick(data="photos", masked_loss=True))


@pytest.fixture
def encoded(monkeypatch):
    "A function that trains, and counts the cache entries that were written."
    written, write = [], cache.Cache.write

    def recording(self, key, *rest):
        written.append(key[0])
        return write(self, key, *rest)

    def train(**changes):
        written.clear()
        go(quick(**{"data": "photos", "steps": 1} | changes))
        return dict(Counter(written))

    monkeypatch.setattr(cache.Cache, "write", recording)
    return train


def test_a_change_recomputes_just_what_it_affects(encoded, loads):
    dataset(3)
    assert encoded() == {"text": 6, "latent": 3}
    loads.clear()
    assert encoded(seed=1, data=shutil.copytree("photos", "copy")) == {} and loads == ["transformer"]
    picture(9).save("photos/1.png")
    assert encoded() == {"latent": 1}
    Path("photos/2.txt").write_text("a new caption")
    assert encoded() == {"text": 2}
    assert encoded(resolution=16) == {"latent": 3}

    model = Path(shutil.copytree(practice_path("practice-sd3"), "model"))
    assert encoded(model=model) == {}
    for file, expected in {"vae/diffusion_pytorch_model": {"latent": 3}, "text_encoder_2/model": {"text": 3}}.items():
        path = model / f"{file}.safetensors"
        save_file({key: value * 1.01 for key, value in load_file(path).items()}, path)
        assert encoded(model=model) == expected


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_full_a_damaged_and_a_vanishing_cache_give_the_same_weights(precision, monkeypatch):
    config = quick(data=dataset(3), cache_dir="cache", cache_precision=precision)
    cold, entries = go(config), sorted(Path("cache").glob("tensors/*/*"))
    good = [path.read_bytes() for path in entries]
    checksums = [checksum(path) for path in entries]
    assert {tensor.dtype for content in good for tensor in load(content[32:]).values()} == {cache.DTYPES[precision]}
    assert_identical(cold, go(config.replace(out="warm")))
    for path, content in zip(entries, [b"", good[1][:50], good[2][:-1] + bytes([good[2][-1] ^ 1])], strict=False):
        path.write_bytes(content)
    assert_identical(cold, go(config.replace(out="damaged")))
    assert [checksum(path) for path in entries] == checksums
    monkeypatch.setattr(cache, "MEMORY_BYTES", 0)
    assert_identical(
        cold, go(config.replace(out="vanishing"), lambda trainer: shutil.rmtree("cache", ignore_errors=True))
    )


@pytest.mark.parametrize(("value", "cause"), [(torch.nan, "not finite"), (1e6, "too large for fp16")])
def test_what_is_not_finite_is_never_stored(value, cause):
    with pytest.raises(UserError, match=f"a.jpg .*{cause}"):
        cache.Cache(Path("cache"), "fp16").get("key", lambda: {"mean": torch.tensor([value])}, "a.jpg")
    assert not Path("cache").exists()

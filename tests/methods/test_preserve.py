"""`preserve` keeps the class word from turning into the subject."""

import numpy as np
import pytest
import torch
from checks import check_split, share_matched
from cuda_on_cpu import pretend_t4
from helpers import Loaded, assert_identical, dataset, full, go, of_case, quick, status, stock, stop_at
from internals import (
    COLOURS,
    SUBJECT,
    UNSEEN_BACKGROUNDS,
    denoiser_arguments,
    losses,
    make_batch,
    make_plan,
    matches,
    preserving_preset,
    with_class_word,
)

from diffusion_kit import Config, UserError


@pytest.mark.parametrize(
    ("caption", "trigger", "expected"),
    [
        ("a photo of sks dog, asleep", "sks dog", "a photo of dog, asleep"),
        ("a photo of SKS dog", "sks", "a photo of dog"),
        ("sks, a dog among desks", "sks", "dog, a dog among desks"),
        ("sks doghouse", "sks", "dog doghouse"),
        ("", "sks", "dog"),
    ],
)
def test_the_class_word_takes_the_triggers_place(caption, trigger, expected):
    assert with_class_word(caption, [trigger], "dog") == expected


@pytest.mark.parametrize("dora", [False, True])
def test_the_term_is_the_distance_from_the_base_model_under_the_class_word(dora):
    config = quick(preserve="heart", prior_weight=0.5, train_text_encoder=True, dora=dora)
    tuned, base = Loaded(config), Loaded(config)
    for p in tuned.components.trainable().values():
        p.data += 0.05 * torch.randn_like(p)
    examples = tuned.examples.of_update(1)
    assert tuned.examples.of_update(0)[0].preserved is None
    captions = [e.sample.caption.replace("sks ", word) for e, word in zip(examples, ["", "a ", ""], strict=True)]
    batch = make_batch(tuned.encodings, tuned.family.objective(), examples)
    about_class = batch._replace(text=tuned.encodings.text_inputs(captions))
    ours, theirs = (m.family.predict(*denoiser_arguments(m.components, about_class)) for m in (tuned, base))
    added = losses(tuned.components, batch) - losses(tuned.components, batch._replace(preserved=None))
    torch.testing.assert_close(added, (ours - theirs).square().flatten(1).mean(1), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", ["lora", "sd-pivotal", "zimage-lora", "cogvideox"])
def test_it_keeps_the_promise(name):
    config = (full if name == "lora" else of_case)(name, preserve="heart", gradient_checkpointing=True)
    straight = check_split(config, micro_batch=1)
    stopped = config.replace(out="stopped")
    go(stopped, stop_at(1))
    assert_identical(straight, go(stopped))


def test_it_is_replayed_on_a_t4():
    with pretend_t4() as gpu:
        run = go(quick(preserve="heart", device=None, steps=8, batch_size=1))
    assert not gpu.faults and status(run)["replays"] >= 4


def test_previews_show_and_score_the_class_word(tiny_scorer):
    previews = {"preview_every": 2, "preview_prompts": ["sks heart"], "score": True, "score_model": tiny_scorer}
    run = go(quick(preserve="heart", steps=2, lr=0.05, **previews))
    before, after = run.scores.values()
    assert before["drift"] == 0 != after["drift"] == after["class_likeness"] - before["class_likeness"]
    assert len(run.previews[2]) == 1 and run.previews[2][0].with_name("class.png").exists()


def test_what_it_cannot_do_is_refused():
    for changes, message in [
        ({"class_prompt": "a heart"}, "Set one of the two"),
        ({"data": dataset(2, caption="a red toy, number {}")}, "Set `trigger`"),
        ({"trigger": "heart"}, "the trigger itself"),
    ]:
        with pytest.raises(UserError, match=message):
            make_plan(quick(preserve="heart", **changes))


@pytest.mark.slow
@pytest.mark.long
def test_the_class_drifts_less_and_the_subject_is_still_learned():
    backgrounds = UNSEEN_BACKGROUNDS * 12
    prompts = [f"a photo of a heart on a {name} background" for name in backgrounds]

    turned = {}
    for word in (None, "heart"):
        settings = {"preserve": word} if word else preserving_preset("practice-sd")
        run = go(Config(model="practice-sd", steps=300, preview_every=0, device="cpu", **settings))
        pipe = stock(run)
        pictures = pipe(prompts, num_inference_steps=20, guidance_scale=2, generator=torch.manual_seed(0)).images
        turned[word] = np.mean([matches(p, SUBJECT, COLOURS[n]) for p, n in zip(pictures, backgrounds, strict=True)])
        learned = share_matched(pipe, run)
        print(f"preserve={word}: {turned[word]:.2f} of the hearts are the subject, which is learned in {learned:.2f}")
        assert learned >= 0.8
    assert turned["heart"] < turned[None] / 2

"""What learns, what is exported, and the class images."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from checks import base_pipeline, check_export_is_the_trained_model
from helpers import (
    METHODS,
    assert_identical,
    checksum,
    dataset,
    distance,
    full,
    go,
    picture,
    quick,
    remember_start,
    saved,
    stock,
    stop_at,
)
from internals import Family, generator, make_plan
from PIL import Image
from safetensors.torch import load_file

from diffusion_kit import Callback, Config, Run, UserError, practice_path


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("lora", {"rank": 4, "alpha": 1}),
        ("lora", {"rank": 4, "alpha": 8, "dora": True}),
        ("lora", {"model": "practice-sd", "rank": 2, "alpha": 5, "targets": ["to_v", "conv1", "ff.net.2"]}),
        ("lora", {"model": "practice-sd", "dora": True}),
        ("dreambooth", {}),
        ("dreambooth", {"model": "practice-sd3"}),
    ],
)
def test_stock_diffusers_loads_the_trained_model(method, settings):
    check_export_is_the_trained_model(quick(method, train_text_encoder=True, **settings))


@pytest.mark.parametrize("method", METHODS)
def test_the_last_preview_the_sample_and_stock_diffusers_agree_on_the_average(method):
    prompt = "a <my-heart> on a red background"
    run = go(full(method, steps=6, lr_schedule="constant", max_norm=None, preview_every=6, preview_prompts=[prompt]))
    options = {"max_sequence_length": 1} if method == "lora" else {}
    theirs = stock(run)(prompt, num_inference_steps=2, guidance_scale=2, generator=generator(0, "sample"), **options)
    for other in (run.sample(prompt, steps=2, device="cpu")[0], theirs.images[0]):
        assert abs(np.asarray(other, int) - Image.open(run.previews[6][0])).max() <= 1
    assert abs(np.asarray(other, int) - Image.open(run.previews[0][0])).max() > 5


def test_the_average_is_exported_and_the_raw_weights_can_be():
    history = []
    run = go(
        quick(ema=True), lambda trainer: history.append({k: p.detach().clone() for k, p in trainer.parameters.items()})
    )
    average = history[0]
    for s, weights in enumerate(history[1:], 1):
        decay = 1 - (1 + s) ** (-2 / 3)
        average = {key: decay * average[key] + (1 - decay) * weights[key] for key in weights}
    raw, main = run.export(ema=False), run.export()
    assert main == run.path / "export/pytorch_lora_weights.safetensors"
    assert distance(load_file(raw), history[-1]) == 0
    assert distance(load_file(main), average) < 1e-4 * distance(average, history[-1])


def test_any_kept_step_can_be_exported():
    run = go(quick(steps=6, checkpoint_every=2))
    assert checksum(run.export(step=4)) == checksum(go(quick(steps=4)).export())
    assert checksum(Run(run.path).export()) != checksum(run.export(step=4))
    with pytest.raises(UserError, match="kept: 4, 6"):
        run.export(step=2)


@pytest.mark.parametrize("method", METHODS)
def test_an_export_holds_no_local_path(method):
    for path in (go(quick(method, steps=1)).path / "export").rglob("*.*"):
        assert os.fsencode(practice_path("practice-sd").parent) not in path.read_bytes(), path


def test_only_the_new_rows_are_parameters():
    pipe = base_pipeline("practice-sd")
    table = pipe.text_encoder.get_input_embeddings().weight

    class Look(Callback):
        def on_start(self, trainer):
            [rows] = trainer.parameters.values()
            assert torch.equal(rows, table[pipe.tokenizer.convert_tokens_to_ids(["heart</w>"] * 3)])

        def on_end(self, trainer):
            assert torch.equal(trainer.models["text_encoder"].get_input_embeddings()(torch.arange(len(table))), table)
            assert distance(trainer.models["unet"].state_dict(), pipe.unet.state_dict()) == 0

    run = go(quick("textual_inversion", vectors=3, weight_decay=0.1), Look())
    assert [moment.shape for moment in saved(run, "adam_exp_avg").values()] == [(3, 64)]
    rows = load_file(run.export())["<my-heart>"]
    assert len(rows.unique(dim=0)) == 3


def test_norm_decay_pulls_to_the_vocabularys_median():
    usual = base_pipeline("practice-sd").text_encoder.get_input_embeddings().weight.norm(dim=-1).median().item()
    free, half, whole = (
        load_file(go(quick("textual_inversion", steps=1, norm_decay=f)).export())["<my-heart>"] for f in (0, 0.5, 9)
    )
    assert abs(free.norm() - usual) > 0.05 * usual
    torch.testing.assert_close(whole, free / free.norm() * usual)
    torch.testing.assert_close(half, (free + whole) / 2)


@pytest.mark.parametrize(("template", "phrase"), [("object", "photo of"), ("style", "in the style of <new>")])
def test_templates_stand_in_for_captions(template, phrase):
    plan = make_plan(quick("textual_inversion", data=[picture(0)], token="<new>", template=template))
    captions = plan.method.captions(plan.dataset.pool.items[0])
    assert len(set(captions)) > 5 and all("<new>" in caption for caption in captions) and phrase in captions[0]


def test_a_caption_without_the_token_still_teaches_it():
    with pytest.warns(UserWarning, match="lacks <concept>"):
        run = go(quick("textual_inversion", data=dataset(1, caption="a toy")))
    assert all(line["grad_norm"] > 0 for line in run.metrics)


@pytest.fixture
def drawn(monkeypatch):
    "The seeds of the pictures drawn. A first entry of `interrupt the third` does just that."
    seeds, sample = [], Family.denoise

    def recording(self, denoiser, text, negative, request, on_step):
        if seeds[:1] == ["interrupt the third"] and len(seeds) == 3:
            raise KeyboardInterrupt
        seeds.append(request.seed)
        return sample(self, denoiser, text, negative, request, on_step)

    monkeypatch.setattr(Family, "denoise", recording)
    return seeds


def test_class_images_are_drawn_once_and_resumably(drawn):
    config = quick("dreambooth", class_data="class", class_images=4)
    drawn.append("interrupt the third")
    with pytest.raises(KeyboardInterrupt):
        go(config)
    assert len(list(Path("class").glob("*.png"))) == 2
    drawn.clear()
    resumed = go(config)
    assert len(drawn) == 2 and len(list(Path("class").glob("*.png"))) == 4
    go(config.replace(out="second", seed=1))
    assert len(drawn) == 2
    assert_identical(resumed, go(config.replace(out="fresh", class_data="other", preview_steps=7)))


def test_a_changed_class_image_is_refused_and_a_deleted_one_is_drawn_again():
    config = quick("dreambooth", steps=2)
    path = next(go(config, stop_at(1)).path.glob("class_images/*.png"))
    picture(0).save(path)
    with pytest.raises(UserError, match="has changed since this run began"):
        go(config)
    path.unlink()
    assert_identical(go(config), go(config.replace(out="straight")))


def test_training_further_keeps_the_earlier_result():
    config = quick(steps=2, checkpoint_every=1, keep_checkpoints=1)
    run = go(config)
    first = checksum(run.export())
    (run.path / "export/notes.txt").write_text("mine")
    go(config.replace(steps=4))
    assert checksum(run.export(step=2)) == first != checksum(run.export())
    assert run.export(step=2).with_name("notes.txt").read_text() == "mine" and run.kept_steps == [2, 4]
    assert run.export(step=4).parent == run.path / "exports/step-000004"


def test_retraining_under_another_schedule_serves_no_stale_export():
    config = quick(steps=3, lr_schedule="cosine", checkpoint_every=1, keep_checkpoints=9)
    run = go(config)
    old = checksum(run.export(step=2))
    shutil.rmtree(run.path / "checkpoints")
    with pytest.warns(UserWarning, match="no checkpoint left") as said:
        go(config.replace(steps=5))
    assert len(said) == 1 and checksum(run.export(step=2)) != old
    assert checksum(next(run.path.glob("exports/step-000002-of-3/*.safetensors"))) == old


def test_a_truncated_export_is_written_again():
    config = quick(steps=1)
    whole = checksum(go(config).export())
    for repair in (Run(config.out).export, lambda: go(config)):
        os.truncate(Path(config.out, "export/pytorch_lora_weights.safetensors"), 100)
        repair()
        assert checksum(Path(config.out, "export/pytorch_lora_weights.safetensors")) == whole


def test_a_finished_run_follows_its_model_and_notices_another():
    config = quick(model=shutil.copytree(practice_path("practice-sd"), "model"), data="practice-subject", steps=1)
    run = go(config)
    shutil.move("model", "moved")
    assert run.export().exists()
    with pytest.warns(UserWarning, match="already finished"):
        assert go(config.replace(model="moved")).sample("a heart")
    shutil.copy(practice_path("practice-sd3") / "vae/config.json", "moved/vae")
    with pytest.raises(UserError, match="have changed since this run"):
        run.sample("a heart")


@pytest.mark.parametrize("method", METHODS)
def test_strength_runs_from_the_untrained_model_to_the_trained(method):
    run = go(quick(method, lr=0.003, preview_every=2, preview_prompts=["a <my-heart>"], keep_checkpoints=1))

    def gap(step, /, **options):
        return abs(
            np.asarray(run.sample("a <my-heart>", steps=2, device="cpu", **options)[0], int)
            - Image.open(run.previews[step][0])
        ).mean()

    assert gap(0, strength=0) < 0.1 < gap(0, strength=0.3) < gap(0)
    assert run.kept_steps == ([4] if method == "dreambooth" else [2, 4])
    assert all(gap(step, step=step) < 0.1 for step in run.kept_steps)


def test_class_pictures_inside_the_data_are_not_the_subject():
    dataset(3, "photos/class")
    plan = make_plan(quick(data=dataset(2), class_prompt="a heart", class_data="photos/class", class_images=2))
    assert (len(plan.dataset.pool.items), len(plan.dataset.class_items)) == (2, 2)


@pytest.mark.parametrize("method", METHODS)
def test_practice_presets_do_not_reach_other_models(method, epsilon_sd):
    config = make_plan(Config(method=method, model=epsilon_sd, data=[picture(0)], prompt="a dog", device="cpu")).config
    expected = {"textual_inversion": (2e-3, 640, 4), "dreambooth": (2e-6, 360, 1), "lora": (1e-4, 260, 1)}
    assert (config.lr, config.steps, config.batch_size) == expected[method]
    assert config.preview_guidance == 7.5 and not config.train_text_encoder and config.class_prompt is None


def test_the_text_encoder_has_its_own_rate():
    start = {}
    end = saved(go(quick(steps=1, train_text_encoder=True, lr=1e-3, text_encoder_lr=1e-5), remember_start(start)))
    for prefix, rate in (("transformer", 1e-3), ("text_encoder", 1e-5)):
        moved = max((end[key] - start[key]).abs().max().item() for key in end if key.startswith(prefix))
        assert moved == pytest.approx(rate, rel=0.01)


def test_class_pictures_are_not_shared_between_a_quantized_and_a_full_model():
    config = quick(class_prompt="a heart", class_data="class", class_images=1, steps=1)
    for number, quantize in enumerate([False, True, False]):
        go(config.replace(quantize=quantize, out=f"run-{number}"))
    assert len(list(Path("class").iterdir())) == 2

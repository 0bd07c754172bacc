"""What the user typed is what is trained: triggers, lines, choices, encodings and long captions."""

import json
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from checks import base_pipeline
from helpers import METHODS, Loaded, dataset, distance, go, picture, quick, samples_of, saved
from internals import Item, find_trigger, generator, make_plan, with_trigger
from PIL import Image
from safetensors import safe_open

from diffusion_kit import UserError, check


def folder_of(name, files):
    "Each caption file gets a picture, unless it is a list."
    Path(name).mkdir()
    for number, (file, content) in enumerate(files.items()):
        Path(name, file).write_bytes(content if isinstance(content, bytes) else content.encode())
        if not file.startswith("metadata"):
            picture(number).save(Path(name, file.split(".")[0] + ".png"))
    return name


def trained_texts(data, updates=30, **settings):
    return {sample.caption for sample in samples_of(quick(data=data, **settings), updates)}


def read(files, **options):
    report = check(folder_of("data", files), resolution=32, progress=False, **options)
    return [item.caption for item in report.items], " ".join(map(str, report.problems))


@pytest.mark.parametrize("method", METHODS)
def test_a_trigger_equals_typing_it_into_each_caption(method):
    tags = "1girl, solo, red hair, smile, {}"
    config = quick(method, steps=2, shuffle_tags=True, caption_dropout=0.3, data=dataset(3, "bare", caption=tags))
    with pytest.warns(UserWarning, match="put in front.* 3 of the 3 pictures"):
        given = go(config.replace(trigger="ohwx"))
    typed = config.replace(data=dataset(3, "typed", caption=f"ohwx, {tags}"), out="typed-run")
    typed = go(typed.replace(trigger="ohwx" if method == "textual_inversion" else None))
    assert distance(saved(given), saved(typed)) == 0
    if method != "textual_inversion":  # whose token stands for the trigger
        assert distance(saved(given), saved(go(config.replace(out="none")))) > 0


@pytest.mark.parametrize(
    ("caption", "trigger", "expected"),
    [
        ("photo of [trigger] on a sofa", "zwx", "photo of zwx on a sofa"),
        ("[Trigger] outdoors", r"a\1", r"a\1 outdoors"),
        ("a dog on a sofa", "zwx", "zwx, a dog on a sofa"),
        ("ZWX, smile", "zwx", "ZWX, smile"),
        ("smile", "zwx, ", "zwx, smile"),
        ("zwxy, smile", "zwx", "zwx, zwxy, smile"),
        ("白いzwxの写真", "zwx", "白いzwxの写真"),
        ("白い猫の写真", "猫", "白い猫の写真"),
        ("{zwx|a dog}, smile", "zwx", "zwx, {zwx|a dog}, smile"),
    ],
)
def test_where_the_trigger_goes(caption, trigger, expected):
    assert with_trigger(caption, trigger) == expected


def test_a_placeholder_needs_a_trigger():
    data = folder_of("data", {"a.txt": "photo of [trigger] on a sofa"})
    with pytest.raises(UserError, match=r"\[trigger\]"):
        make_plan(quick(data=data))
    assert "[trigger]" in check(data, progress=False).errors[0].message
    assert trained_texts(data, method="textual_inversion", token="<zwx>") == {"photo of <zwx> on a sofa"}


@pytest.mark.parametrize(
    ("captions", "trigger"),
    [
        (["ohwx, 1girl, solo, red hair, smile", "ohwx, 1girl, solo, red hair, hat"], "ohwx"),
        (["a photo of sks dog on grass", "a red sks dog, asleep on grass"], "sks dog"),
        (["a cat", "the dog"], ""),
        (["1girl, mika_red, smile", "1girl, mika_blue, smile"], ""),
        (["1girl, ohwx, smile", "1girl, ohwx, hat"], "ohwx"),
        (["make it snow", "make it rain"], ""),
        (["masterpiece, a woman"], ""),
        ([None, None], "Mika"),
        (["there is a sks dog on grass", "there is a red sks dog"], "sks dog"),
        ([r"zwx \(a series\), smile", r"zwx \(a series\), hat"], r"zwx \(a series\)"),
        (["{photo|painting} of zwx", "{sketch|painting} of zwx"], "zwx"),
    ],
)
def test_a_trigger_is_inferred_only_where_it_cannot_be_wrong(captions, trigger):
    assert find_trigger([Item("a.jpg", "a.jpg", caption) for caption in captions], "a photo of Mika") == trigger


def test_the_placeholder_works_in_the_prompts_that_are_drawn():
    run = go(quick(data=dataset(1), trigger="sks", preview_prompts=["a [trigger] heart"], steps=1, preview_every=1))
    drawn = {run.sample(prompt, steps=2)[0].tobytes() for prompt in ("a [trigger] heart", "a sks heart")}
    assert drawn == {Image.open(run.previews[1][0]).tobytes()} and "a sks heart" in run.load_code()


def test_a_caption_in_a_list_is_read_like_one_in_a_file():
    data = [(picture(0), "zwx, {red|blue} hat"), (dataset(2, caption=None) / "1.png", "zwx, sofa\nzwx, grass")]
    assert trained_texts(data, caption_lines="choose") == {"zwx, red hat", "zwx, blue hat", "zwx, sofa", "zwx, grass"}


def test_an_unused_prompt_is_warned_of_and_never_shown():
    config = quick(data=dataset(2), prompt="a photo of zebra", steps=1, preview_every=1, preview_steps=1)
    with pytest.warns(UserWarning, match="`prompt` is not used"):
        run = go(config)
    with safe_open(run.export(), "pt") as file:
        shown = [
            (run.path / "export/README.md").read_text(),
            run.load_code(),
            file.metadata(),
            run.config.preview_prompts,
        ]
    assert "zebra" not in str(shown) and all("sks heart" in str(text) for text in shown)


def test_a_tag_a_line_and_wrapped_prose():
    captions, said = read({"a.png.txt": "zwx\r\nlong hair\r\nred eyes\r\nsmile\r\n", "b.txt": "zwx,\nhat"})
    assert (captions, said) == (["zwx, long hair, red eyes, smile", "zwx, hat"], "")
    Path("data/b.txt").write_text("a photo of\nzwx dog\non grass")
    report = check("data", resolution=32, progress=False)
    assert report.items[1].caption == "a photo of zwx dog on grass" and "caption_lines" in str(report)


def test_captions_and_choices_to_choose_from():
    files = {"a.txt": "zwx dog, sofa\na zwx dog lies on a sofa\n", "b.txt": "zwx dog, {red|blue} collar ||| grass, sky"}
    data, shared = folder_of("data", files), {"zwx dog, sofa", "a zwx dog lies on a sofa"}
    collars = [f"zwx dog, {colour} collar, " for colour in ("red", "blue")]
    assert trained_texts(data, caption_lines="choose") == shared | {start + "grass, sky" for start in collars}
    shuffled = trained_texts(data, caption_lines="choose", shuffle_tags=True)
    assert shuffled == shared | {start + end for start in collars for end in ("grass, sky", "sky, grass")}
    assert any("caption_lines" in note for note in make_plan(quick(data=data)).notes)
    assert "|||" not in str(trained_texts(data)) + str(
        make_plan(quick(data=data, caption_lines="choose")).config.preview_prompts
    )


def test_json_beside_a_picture_and_kohyas_caption_with_tags():
    listed = json.dumps({"c": {"caption": "a dog, view c", "tags": "zwx, outdoors"}})
    takeout = json.dumps({"title": "d.png", "description": "Sent from my phone"})
    files = {
        "a.json": '{"caption": "a dog", "tags": ["zwx"]}',
        "b.json": '{"text": "no"}',
        "c.txt": "",
        "d.png.json": takeout,
    }
    captions, said = read(files | {"metadata.json": listed})
    assert captions == ["a dog, zwx", "no", "a dog, view c, zwx, outdoors", None] and "d.png.json" in said


@pytest.mark.parametrize("header", ["file_name,text", "file_name,text,", "file_name,text,notes", "file_name,text,a,b"])
@pytest.mark.parametrize("row", ["a.png,a dog, asleep", "a.png,a dog,asleep", "a.png,a dog, asleep,"])
def test_an_unquoted_comma_never_shortens_a_caption_in_silence(header, row):
    captions, said = read({"a.txt": "", "metadata.csv": f"{header}\n{row}\n"})
    assert captions == ["a dog, asleep"] or ("asleep" in said and "double quotes" in said)


@pytest.mark.parametrize(("row", "is_said"), [("a.png,a car, 1990", True), ("a.png,a car,512", False)])
def test_a_number_after_a_comma_and_a_space_may_be_the_captions(row, is_said):
    assert ("double quotes" in read({"a.txt": "", "metadata.csv": f"file_name,text,width\n{row}\n"})[1]) == is_said


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("über", "mac_roman"), ("zdjęcie psa", "cp1250"), ("sks 猫", "cp932"), ("café", "cp1252")],
)
def test_what_is_not_unicode_is_quoted_and_can_be_named(text, encoding):
    [caption], said = read({"a.txt": text.encode(encoding)})
    assert "`encoding`" in said and caption[:2] in said and (caption == text or encoding != "cp1252")
    Path("data/b.txt").write_text("naïve", "utf-8-sig" if "16" in encoding else "utf-8")
    picture(9).save("data/b.png")
    assert trained_texts("data", encoding=encoding) == {text, "naïve"}


def test_a_stray_zero_byte_is_not_chinese():
    captions, said = read({"a.txt": b"a photo of sks dog\0\n"})
    assert captions == ["a photo of sks dog"] and "zero bytes" in said
    with pytest.raises(UserError, match="no text encoding"):
        quick(encoding="latin-99")


LONG = "sks heart, " + "red small " * 14


def reference_states(encoder, tokenizer, text, chunks, skip):
    "Each chunk by itself, through the model's own layers."
    ids, size, states, pooled = (
        tokenizer(text, add_special_tokens=False).input_ids,
        tokenizer.model_max_length - 2,
        [],
        [],
    )
    for start in range(0, chunks * size, size):
        chunk = [tokenizer.bos_token_id, *ids[start : start + size], tokenizer.eos_token_id]
        chunk += [tokenizer.pad_token_id] * (size + 2 - len(chunk))
        layer = getattr(encoder, "text_model", encoder).encoder.layers[-skip]
        with layer.register_forward_hook(lambda _, inputs, output: states.append(output)):
            pooled.append(encoder(torch.tensor([chunk]))[0])
    return torch.cat(states, 1), pooled[0]


@torch.no_grad()
@pytest.mark.parametrize("skip", [None, 1, 2])
@pytest.mark.parametrize("model", ["practice-sd", "untrained-sdxl"])
def test_long_captions_and_clip_skip_equal_a_plain_reference(model, skip):
    pipe = base_pipeline(model)
    tokens = 3 * (pipe.tokenizer.model_max_length - 2)
    ours = Loaded(quick(model=model, max_token_length=tokens, clip_skip=skip)).encodings.conditioning(["a", LONG])
    if model == "practice-sd":
        states, _ = reference_states(pipe.text_encoder, pipe.tokenizer, LONG, 3, skip or 1)
        states = getattr(pipe.text_encoder, "text_model", pipe.text_encoder).final_layer_norm(states)
    else:
        first, _ = reference_states(pipe.text_encoder, pipe.tokenizer, LONG, 3, skip or 2)
        second, pooled = reference_states(pipe.text_encoder_2, pipe.tokenizer_2, LONG, 3, skip or 2)
        states = torch.cat([first, second], -1)
        torch.testing.assert_close(ours["pooled_prompt_embeds"][1:], pooled, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(ours["prompt_embeds"][1:], states, atol=1e-5, rtol=1e-4)


def test_a_word_past_the_window_changes_the_weights():
    def weights(word, **settings):
        data = dataset(1, word, caption=f"{LONG}{word}")
        with warnings.catch_warnings(record=True, action="always") as said:
            run = go(quick(model="practice-sd", data=data, steps=2, **settings))
        return saved(run), "max_token_length" in str([warning.message for warning in said])

    (blue, warned), (green, _) = weights("blue"), weights("green")
    assert distance(blue, green) == 0 and warned
    (blue, warned), (green, _) = weights("blue", max_token_length=44), weights("green", max_token_length=44)
    assert distance(blue, green) > 0 and not warned


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "practice-sd", "clip_skip": 2, "max_token_length": 44, "train_text_encoder": True},
        {"model": "epsilon", "prediction_type": "v_prediction"},
        {"model": "untrained-sdxl", "max_token_length": 150, "token_lr": 0.01, "vectors": 2, "clip_skip": 1},
        {"model": "untrained-sdxl", "token_lr": 0.01, "preview_negative_prompt": None},
        {"model": "practice-sd3"},
    ],
)
def test_the_loading_lines_draw_the_preview(settings, epsilon_sd):
    if settings["model"] == "epsilon":
        settings = settings | {"model": epsilon_sd, "data": "practice-subject"}
    prompt = f"<concept> {LONG} blue"
    usual = {
        "steps": 2,
        "lr": 0.01,
        "preview_every": 2,
        "preview_prompts": [prompt],
        "preview_negative_prompt": "a square",
    }
    run = go(quick(**usual | settings))
    code = re.sub(r"num_inference_steps=\d+", "num_inference_steps=2", run.load_code())
    preview = np.asarray(Image.open(run.previews[2][0]), int)
    noise = generator(0, "sample")
    shape = Loaded(run.config, attach=False).family.noise_shape(preview.shape[1::-1])
    names = {"seeded": {"latents": torch.randn(shape, generator=noise), "generator": noise}}
    exec(code.replace(").images[0]", ", **seeded).images[0]"), names)
    assert abs(preview - names["image"]).max() <= 1
    assert (
        abs(preview - run.sample(prompt, steps=2)[0]).max()
        <= 1
        < abs(preview - run.sample(prompt, steps=2, negative_prompt="red")[0]).max()
    )


def test_the_placeholder_is_filled_in_every_prompt_or_refused():
    def run_with(word):
        prompts = {"class_prompt": f"not {word}", "preview_negative_prompt": f"bad {word}", "class_images": 1}
        return go(quick(data=dataset(1), trigger="heart", steps=1, preview_every=1, **prompts))

    marked, typed = run_with("[trigger]"), run_with("heart")
    assert distance(saved(marked), saved(typed)) == 0 and "bad heart" in marked.load_code()
    assert marked.previews[1][0].read_bytes() == typed.previews[1][0].read_bytes()
    assert marked.sample("a", negative_prompt="[trigger]") == marked.sample("a", negative_prompt="heart")
    with pytest.raises(UserError, match="no `trigger` is set"):
        make_plan(quick(data=dataset(1, "plain", caption="a dog"), preview_negative_prompt="[trigger]"))

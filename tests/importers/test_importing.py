"""Other trainers' configs: every key is carried over with the same meaning, is irrelevant, or is reported."""

import json
import re
import warnings
from collections import Counter
from pathlib import Path

import pytest
import tomli_w
import yaml
from helpers import dataset, go, quick, samples_of, saved
from hypothesis import given
from hypothesis import strategies as st
from internals import Form, KohyaRun, ai_toolkit, load_any_config, main, make_plan

from diffusion_kit import Config, UserError

WRITERS = {"toml": tomli_w.dumps, "json": json.dumps, "yaml": yaml.safe_dump}
LORA = {"network_module": "networks.lora"}


def imported(values, kind="toml"):
    "The config, and all that was said."
    Path(f"theirs.{kind}").write_text(WRITERS[kind](values))
    with warnings.catch_warnings(record=True, action="always") as said:
        config = load_any_config(f"theirs.{kind}")
    return config, "\n".join(str(each.message) for each in said)


def reported(said):
    return sorted(re.findall(r"(?m)^  (\w+)", said))


def folders(*subsets, **dataset):
    return {"datasets": [dataset | {"subsets": list(subsets)}]}


def job(**sections):
    process = {"network": {"linear": 8}, "datasets": [{"folder_path": "a", "resolution": 32}]} | sections
    return {"job": "extension", "config": {"name": "mika", "process": [process]}}


def test_a_whole_project_is_seen_as_often_and_at_the_same_rates():
    dataset(2, "10_a", caption=None), dataset(1, "b", [(40, 48)]), dataset(3, "reg", [(36, 36)], caption=None)
    subsets = [
        {"image_dir": "10_a", "class_tokens": "sks dog", "num_repeats": 3},
        {"image_dir": "b", "num_repeats": 2, "flip_aug": True},
        {"image_dir": "reg", "class_tokens": "dog", "is_reg": True},
    ]
    Path("data.toml").write_text(tomli_w.dumps(folders(*subsets, resolution=32, batch_size=2)))
    Path("prompts.txt").write_text("# mine\nsks dog --n blurry --w 48 --h 32 --s 2\n\nsks dog at sea --d 1\n")
    network = LORA | {"network_dim": 2, "unet_lr": 2e-4, "learning_rate": 1e-4}
    training = {"pretrained_model_name_or_path": "practice-sd", "dataset_config": "C:\\elsewhere\\data.toml"}
    training |= {"gradient_accumulation_steps": "2", "max_train_epochs": 3, "max_train_steps": 1600, "xformers": True}
    training |= {"lr_scheduler": "cosine_with_restarts", "lr_warmup_steps": 0.25, "save_every_n_epochs": 1}
    training |= {"sample_prompts": "/gone/prompts.txt", "sample_every_n_epochs": 3, "multires_noise_iterations": 6}
    config, said = imported({"network": network, "training": training | {"output_dir": "out", "output_name": "dog"}})
    assert reported(said) == ["is_reg", "multires_noise_iterations", "sample_prompts"]
    assert said.index("multires") < said.index("matter less") < said.index("--d")

    # kohya: (2 * 3 + 2) pictures and as many class pictures, in updates of 2 * 2, for 3 epochs.
    run = go(config)
    assert (run.step, run.kept_steps, list(run.previews)) == (12, [4, 8, 12], [0, 12])
    seen = Counter(sample.item.path[0] if sample.item.subset else "class" for sample in samples_of(config, 12))
    assert seen == {"1": 18, "b": 6, "class": 24}
    rates = [line["lr"] for line in run.metrics]
    assert rates[:4] == pytest.approx([0, 2e-4 / 3, 4e-4 / 3, 2e-4]) and rates[-1] < 1e-5
    settings = run.config
    assert (settings.text_encoder_lr, settings.alpha, settings.weight_decay, settings.buckets) == (1e-4, 1, 0.01, False)
    assert (settings.preview_negative_prompt, settings.preview_resolution) == ("blurry", (48, 32))
    layers = {key.split(".lora_")[0].rpartition(".")[2] for key in saved(run)}
    assert {"proj_in", "to_q", "proj", "fc1"} < layers and "conv1" not in layers
    assert (run.path / "export/dog.safetensors").exists()


A, B = {"image_dir": "a"}, {"image_dir": "b"}
AT_TWO_SIZES = {"datasets": [{"resolution": side, "subsets": [A]} for side in (64, [32, 32])]}


@pytest.mark.parametrize(
    ("values", "expected", "lost"),
    [
        (LORA, {"rank": 4, "alpha": 1, "steps": 1600, "lr": 2e-6, "train_text_encoder": True}, []),
        (LORA | {"train_batch_size": 3, "gradient_accumulation_steps": "1"}, {"batch_size": 3}, []),
        (LORA | {"network_alpha": 0, "clip_skip": 1, "max_train_epochs": 0}, {"alpha": None, "clip_skip": None}, []),
        (LORA | {"text_encoder_lr": 0, "loss_type": "l2", "v2": False}, {"train_text_encoder": False}, []),
        (LORA | {"optimizer_type": "DAdaptAdam", "learning_rate": 1}, {"optimizer": "prodigy"}, ["optimizer_type"]),
        (LORA | {"optimizer_type": "Lion", "unet_lr": 1}, {"lr": None}, ["optimizer_type", "unet_lr"]),
        (
            LORA | {"optimizer_type": "prodigy", "learning_rate": 1, "optimizer_args": ["d_coef=2", "decouple=True"]},
            {"d_coef": 2, "weight_decay": 0},
            [],
        ),
        (
            LORA | {"lr_scheduler": "cosine_with_restarts", "lr_scheduler_num_cycles": 3},
            {},
            ["lr_scheduler_num_cycles"],
        ),
        (LORA | {"shuffle_caption": True, "min_timestep": 100}, {"keep_tokens": 0, "noise_range": (0.1, 1)}, []),
        (LORA | {"reg_data_dir": "r", "max_train_steps": 200}, {"steps": 100, "batch_size": 1}, ["reg_data_dir"]),
        ({"network_module": "lycoris.kohya", "network_dim": 10**5}, {"rank": None}, ["network_module"]),
        ({"learning_rate_te": 1e-6}, {"method": "dreambooth", "text_encoder_lr": 1e-6}, ["network_module"]),
        ({"token_string": "zxq", "weights": "a.safetensors"}, {"token": "zxq", "init_embedding": "a.safetensors"}, []),
        (
            folders(A, resolution="512,768"),
            {"method": "lora", "steps": None, "data": "a", "resolution": (512, 768)},
            [],
        ),
        (LORA | {"max_train_epochs": 2} | folders({"image_dir": "10_a", "num_repeats": 20}), {"epochs": 4}, []),
        (folders({"image_dir": "10_a"}, B), {"subsets": [{"data": "10_a", "repeats": 1}, {"data": "b"}]}, []),
        (AT_TWO_SIZES, {"data": "a", "resolutions": [32, 64]}, []),
        (folders(A | {"keep_tokens": 2}, B, shuffle_caption=True), {"keep_tokens": 2}, ["keep_tokens"]),
        (folders(A | {"caption_extension": ".tags", "color_aug": True}), {}, ["caption_extension", "color_aug"]),
        (
            {"datasets": [{"image_directory": "a", "control_directory": "b", "batch_size": 4}]},
            {"data": "a", "reference_data": "b", "batch_size": 4},
            [],
        ),
        (LORA | {"dataset_repeats": 10, "max_train_epochs": 2, "train_data_dir": "img"}, {"epochs": 2}, []),
        (LORA | {"dataset_repeats": 10, "max_train_epochs": 2} | folders(A), {"epochs": 20}, []),
        (folders({"image_dir": "1_a", "class_tokens": "b"}), {"data": "1_a", "prompt": "b"}, []),
        ({"token_string": "zxq"}, {"flip": False}, []),
        (LORA | {"dataset_config": "theirs.toml"}, {"data": None}, []),
    ],
)
def test_what_kohya_meant_is_kept_or_listed(values, expected, lost):
    config, said = imported(values)
    assert ({name: getattr(config, name) for name in expected}, reported(said)) == (expected, lost)


def test_only_the_folders_that_kohya_takes_and_each_subjects_own_class():
    for name in ("img/10_a cat", "img/100_OHWX", "img/rejects"):
        dataset(1, name, caption=None)
    found = [(each["data"], each.get("repeats")) for each in imported(LORA | {"train_data_dir": "img"})[0].subsets]
    assert found == [("img/100_OHWX", 100), ("img/10_a cat", None)]
    subjects = [A | {"class_tokens": "ohwx man"}, B | {"class_tokens": "zwx woman"}]
    classes = [{"image_dir": word, "class_tokens": word, "is_reg": True} for word in ("man", "woman")]
    assert [each["class_data"] for each in imported(folders(*subjects, *classes))[0].subsets] == ["man", "woman"]


def test_the_guis_preset():
    preset = {"LoRA_type": "Standard", "network_dim": 8, "epoch": "5", "max_train_steps": "", "lr_warmup": 10}
    preset |= {"unet_lr": "0.0001", "text_encoder_lr": 0, "max_resolution": "768,768", "optimizer": "Lion"}
    preset |= {"noise_offset_type": "Multires", "noise_offset": 0.1, "conv_dim": 4, "factor": -1, "seed": ""}
    preset |= {"sample_prompts": "a dog\na cat", "additional_parameters": "--min_snr_gamma=5 --wandb_api_key hidden"}
    config, said = imported(preset | {"optimizer_args": '"weight_decay=0.1"', "scale_weight_norms": 0}, "json")
    expected = {"epochs": 5, "warmup_share": 0.1, "lr": 1e-4, "train_text_encoder": False, "resolution": 768}
    expected |= {"noise_offset": 0, "min_snr_gamma": 5, "preview_prompts": ["a dog", "a cat"], "weight_decay": 0.1}
    assert {name: getattr(config, name) for name in expected} == expected and reported(said) == ["optimizer"]
    config = imported(
        preset | {"dataset_config": "gone.toml", "sd3_checkbox": True, "weighting_scheme": "mode"}, "json"
    )[0]
    assert (config.steps, config.timestep_sampling) == (1600, "mode")


def test_an_ai_toolkit_job_from_the_command_and_the_form(capsys):
    dataset(2, "a"), dataset(1, "b", [(48, 48)])
    sets = [{"folder_path": "a", "resolution": [32, 48], "num_repeats": 2}, {"folder_path": "b", "trigger_word": "zwx"}]
    train = {"steps": 600, "lr": "1e-4", "gradient_accumulation_steps": 3, "gradient_accumulation": 2, "free_u": True}
    train |= {"diff_output_preservation": True, "diff_output_preservation_class": "heart"}
    sample = {"prompts": ["[trigger] at sea"], "sample_every": 300, "width": 32, "height": 32}
    model = {"name_or_path": "practice-sd3", "is_v3": True}
    values = job(datasets=sets, train=train, sample=sample, model=model, trigger_word="sks")
    values["config"]["process"][0]["datasets"][1]["resolution"] = 32
    config, said = imported(values, "yaml")
    assert config == Config.from_ai_toolkit("theirs.yaml") and reported(said) == ["free_u"]
    plan = make_plan(config)
    assert (plan.settings.steps, plan.settings.batch_size, plan.settings.alpha, plan.settings.preview_every) == (
        200,
        6,
        8,
        100,
    )
    assert (plan.dataset.pool.epoch_size, plan.dataset.preview_prompts) == (9, ["sks at sea", "zwx at sea"])
    assert main(["plan", "theirs.yaml", "--steps", "7"]) == 0 and "7 updates of 6" in capsys.readouterr().out

    form = Form(Config(model="practice-sd"))
    form._toml.value = "theirs.yaml"
    form._load()
    assert form.config.subsets == config.subsets and form.config.preserve == "heart" and "free_u" in form._said.value


# Beside a key, what gives it an effect in its own trainer. Without that, it is ignored there too.
NEEDS = {
    "keep_tokens": {"shuffle_caption": True},
    "lr_scheduler_num_cycles": {"lr_scheduler": "cosine_with_restarts"},
    "prior_loss_weight": {"reg_data_dir": "r"},
    "save_last_n_epochs": {"save_every_n_epochs": 1},
    "dataset_repeats": {"max_train_epochs": 1} | folders(A),
    "dim_from_weights": {"network_weights": "start.safetensors"},
    "num_repeats": {"max_train_epochs": 1},
    **dict.fromkeys(
        ["logit_mean", "logit_std"], {"network_module": "networks.lora_sd3", "weighting_scheme": "logit_normal"}
    ),
    "sigmoid_scale": {"network_module": "networks.lora_flux", "timestep_sampling": "shift"},
    **dict.fromkeys(
        ["t5xxl_max_token_length", "timestep_sampling", "discrete_flow_shift", "weighting_scheme"],
        {"network_module": "networks.lora_flux"},
    ),
    **dict.fromkeys(["token_string", "train_text_encoder", "learning_rate_te"], {"network_module": None, "seed": 1}),
    **dict.fromkeys(
        ["init_word", "num_vectors_per_token", "use_style_template", "use_object_template"],
        {"network_module": None, "token_string": "z"},
    ),
    **dict.fromkeys(["target_frames", "frame_extraction", "source_fps"], {"video_directory": "v"}),
    "frame_sample": {"video_directory": "v", "frame_extraction": "uniform"},
    "max_frames": {"video_directory": "v", "frame_extraction": "full"},
    "dit_high_noise": {"task": "t2v-A14B", "max_timestep": 875},
}
WORDS = {"mixed_precision": "bf16", "dtype": "bf16", "timestep_sampling": "sigmoid", "weighting_scheme": "cosmap"}
WORDS |= {"noise_scheduler": "flowmatch", "ema_config": {"use_ema": True}, "samples": [{"prompt": "a"}], "neg": "a"}
WORDS |= {"target_frames": [9], "prompts": ["a"], "optimizer_params": {"eps": 1}, "timestep_type": "linear"}
WORDS |= {"frame_extraction": "chunk", "task": "i2v-14B", "model_kwargs": {"a": 1}, "arch": "wan21_i2v", "fps": 12}
WORDS |= {"source_fps": 30}


def is_accounted_for(key, before, values, kind="toml"):
    "It changes the config or what is said, or is reported, or is refused by name."
    try:
        config, said = imported(values, kind)
    except UserError as error:
        return f"`{key}` asks for" in str(error)
    return config != before[0] or key in reported(said) or (key in reported(before[1]) and said != before[1])


def another_value(table, key, number):
    if key in WORDS or key not in table.model_fields:
        return WORDS.get(key, number)
    field = table.model_fields[key]
    kind = str(field.annotation)
    if key.endswith("_args") or field.annotation is bool:
        return ["x=1"] if key.endswith("_args") else not field.default
    return number if re.search(r"\bint\b", kind) else number / 1000 if "float" in kind else f"w{number}"


@given(st.integers(81, 99), st.booleans())
@pytest.mark.parametrize("part", range(4))
def test_every_key_of_kohyas_changes_the_config_or_is_reported(part, number, is_quoted):
    keys = [*KohyaRun.model_fields, *KohyaRun.USUAL, *KohyaRun.MINOR, f"unheard_of_{number}"]
    for key in keys[part::4][number % 5 :: 5]:
        base = {name: value for name, value in (LORA | NEEDS.get(key, {})).items() if value}
        value = another_value(KohyaRun, key, number)
        typed = str(value) if is_quoted and type(value) in (int, float) else value
        assert is_accounted_for(key, imported(base), base | {key: typed}), key


TABLES = {
    "network": "Network",
    "train": "Train",
    "model": "Model",
    "save": "Saves",
    "sample": "Sampling",
    "datasets": "Folder",
}


@pytest.mark.parametrize("section", TABLES)
def test_every_key_of_ai_toolkits_changes_the_config_or_is_reported(section):
    table = getattr(ai_toolkit, TABLES[section])
    train = {"train_text_encoder": True, "diff_output_preservation": True, "diff_output_preservation_class": "dog"}
    for key in [*table.model_fields, *table.USUAL, *table.MINOR, *table.OTHER_JOBS, "unheard_of"]:
        folder = {"dataset_path": "a"}
        sections = {"network": {"linear": 8}, "sample": {"width": 64}, "datasets": [folder, {"folder_path": "b"}]}
        if key.startswith(("diff_output_preservation_", "text_encoder_lr")):
            sections["train"] = train
        elif key in ("reg_weight", "timestep_type"):
            sections |= {
                "train": {"noise_scheduler": "flowmatch"},
                "datasets": [folder, {"folder_path": "r", "is_reg": True}],
            }
        elif key == "embedding_lr":
            sections["embedding"] = {"trigger": "z"}
        elif key in ("keep_tokens", "shrink_video_to_frames", "fps", "do_i2v"):
            folder = folder | {"num_frames": 9, "shrink_video_to_frames": key != "fps", "shuffle_tokens": True}
            sections |= {"datasets": [folder, {"folder_path": "b"}], "model": {"arch": "wan22_5b"}}
        before, change = imported(job(**sections), "yaml"), {key: another_value(table, key, 88)}
        own = sections.get(section, {})
        changed = job(**sections | {section: [folder | change, own[1]] if section == "datasets" else own | change})
        assert is_accounted_for(key, before, changed, "yaml"), key


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        (
            "toml",
            {"network_dim": "many"},
            "In theirs.toml, `network_dim` cannot be 'many': it should be a whole number",
        ),
        ("toml", LORA | {"mixed_precision": "fp8"}, "theirs.toml, `mixed_precision` becomes `precision`.*'fp16'"),
        ("toml", {"datasets": ["a"]}, "In theirs.toml, a table of settings is a str"),
        ("json", {"epoch": -1}, "In theirs.json, `epoch` cannot be -1"),
        ("json", [1], "theirs.json holds no settings"),
        ("yaml", job(train={"lr": "fast"}), "In theirs.yaml, `lr` cannot be 'fast'"),
        ("yaml", job(type="slider"), "`type` is slider"),
        ("yaml", {"a": 1}, "Give a job of ai-toolkit's"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(kind, values, message):
    with pytest.raises(UserError, match=message):
        imported(values, kind)


def test_no_secret_is_shown():
    secrets = dict.fromkeys(["huggingface_token", "wandb_api_key", "civitai_key", "something_new"], "made-up")
    said = imported(LORA | secrets | {"pin_password": 1234})[1]
    assert "made-up" not in said and "1234" not in said and "civitai_key" in said
    for name, text in {
        "a.toml": 'wandb_api_key = "made-up',
        "a.yaml": 'key: "made-up',
        "a.json": '{"key": made-up',
    }.items():
        Path(name).write_text(text)
        with pytest.raises(UserError, match=name) as refusal:
            load_any_config(name)
        assert "made-up" not in str(refusal.value)


def test_the_settings_that_were_added_for_them():
    def step_sizes(**changes):
        return [line["step_size"] for line in go(quick(optimizer="prodigy", steps=8, **changes)).metrics]

    assert step_sizes(d_coef=5)[-1] > 2 * step_sizes()[-1]
    data = dataset(1, caption="a, b, c, d, e")
    for kept in (0, 2):
        captions = {s.caption for s in samples_of(quick(data=data, shuffle_tags=True, keep_tokens=kept), 20)}
        assert all(caption.startswith("a, b") for caption in captions) == (kept == 2) and len(captions) > 2
    with pytest.raises(UserError, match="Set one of the two"):
        make_plan(quick(warmup_steps=1, warmup_share=0.5))
    config = quick(warmup_share=0.5)
    go(config)
    with pytest.warns(match="reshapes"):
        go(config.replace(steps=6))

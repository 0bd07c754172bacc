"""Stopping, resuming and refusing: the run is a function of its config and its data."""

import json
import shutil
import threading
from pathlib import Path

import pytest
import torch
from checks import check_split
from helpers import (
    METHODS,
    OnStart,
    assert_identical,
    dataset,
    denoiser,
    distance,
    full,
    go,
    picture,
    quick,
    saved,
    snapshot,
    stop_at,
)
from internals import Hardware, plan

from diffusion_kit import Callback, Config, Run, UserError, practice_path


@pytest.mark.parametrize("method", METHODS)
def test_stopping_twice_mid_epoch_with_previews_on_and_off_changes_no_bit(method):
    config = full(method, steps=7, micro_batch=2, validation_split=0.2, validate_every=2)  # 4 pictures, 3 an update
    straight = go(config.replace(out="straight"))
    assert go(config.replace(preview_every=1, preview_prompts=["a heart"]), stop_at(2)).state == "stopped"
    assert go(config, stop_at(5)).step == 5
    resumed = go(config.replace(preview_every=2, preview_prompts=["a circle"]))
    assert_identical(straight, resumed)
    assert [line["step"] for line in resumed.metrics if "val_loss" in line] == [2, 4, 6, 7]
    assert_identical(straight, go(config.replace(out="again", preview_every=3, preview_prompts=["a square"])))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("method", METHODS)
def test_sixteen_bits_through_an_overflow_a_preview_and_a_resume(method, precision, device):
    if device == "cuda" and precision == "bf16" and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("this GPU has no bf16")
    seen = set()

    def amplify(trainer):
        "From the second update on, the gradient is too large for fp16 at the scale of the first."

        def hook(model, args, output):
            seen.add(output[0].dtype)
            if output[0].requires_grad and trainer.step >= 1:
                output[0].register_hook(lambda gradient: gradient * 2.0**10)

        denoiser(trainer).register_forward_hook(hook)

    def all_fp32(trainer):
        assert {p.dtype for p in trainer.parameters.values()} == {torch.float32}

    config = full(method, precision=precision, device=device, micro_batch=2, preview_prompts=["a heart"])
    straight = go(config.replace(out="straight"), OnStart(amplify), all_fp32)
    go(config.replace(preview_every=1), OnStart(amplify), all_fp32, stop_at(2))
    resumed = go(config, OnStart(amplify), all_fp32)
    assert seen == {torch.float16 if precision == "fp16" else torch.bfloat16} and list(resumed.previews) == [0, 1]
    assert [line["step"] for line in resumed.metrics] == [1, 2, 3, 4]
    assert all(line["clipped_grad_norm"] <= 0.00201 < line["grad_norm"] for line in resumed.metrics[1:])
    if precision == "fp16":
        assert resumed.metrics[1]["overflows"] > 0 and resumed.metrics[2]["loss_scale"] < 65536
    if device == "cpu":
        assert_identical(straight, resumed)
    else:
        assert [x["loss"] for x in resumed.metrics] == pytest.approx([x["loss"] for x in straight.metrics], rel=0.02)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_split_in_sixteen_bits_differs_only_by_rounding(precision):
    check_split(quick("textual_inversion", precision=precision, steps=8, batch_size=4), micro_batch=1, tolerance=0.01)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_previews_and_validation_leave_the_models_as_they_were(precision):
    states = []

    class Look(Callback):
        def on_update(self, trainer):
            models = torch.nn.ModuleDict(trainer.models)
            tensors = [
                (p.dtype, p.device, p.requires_grad, p.detach().float().numpy().tobytes()) for p in models.parameters()
            ]
            states.append((tensors, [layer.training for layer in models.modules()]))

        on_end = on_update

    go(full("lora", steps=2, precision=precision, preview_every=2, validation_split=0.2), Look())
    assert states[1] == states[2] and states[0][1] == states[2][1] and states[0][0] != states[1][0]


def test_validation_has_fixed_noise_and_its_pictures_are_never_trained_on():
    config = quick(lr=1e-30, validation_split=0.4, validate_every=1)
    run, made = go(config), plan.make_plan(config).dataset
    assert len({line["val_loss"] for line in run.metrics}) == 1 < len({line["loss"] for line in run.metrics})
    assert (len(made.pool.items), len(made.validation.items)) == (3, 2)
    assert not {item.digest for item in made.pool.items} & {item.digest for item in made.validation.items}


def test_a_finished_run_says_so_and_raising_steps_continues_it():
    config = quick(steps=3)
    before = snapshot(go(config).path)
    with pytest.warns(UserWarning, match="already finished"):
        assert go(config).state == "finished"
    assert snapshot(Path(config.out).absolute()) == before
    steps = []
    assert_identical(go(config.replace(steps=5), lambda trainer: steps.append(trainer.step)), go(quick(steps=5)))
    assert steps == [4, 5]
    with pytest.raises(UserError, match="already done 5 updates"):
        go(config)


def test_reshaping_the_schedule_is_warned_of_and_recorded():
    config = quick(steps=2, lr_schedule="linear", lr=1e-3)
    go(config)
    with pytest.warns(UserWarning, match="reshapes the linear schedule"):
        run = go(config.replace(steps=4))
    assert [line["lr"] for line in run.metrics] == pytest.approx([1e-3, 5e-4, 5e-4, 2.5e-4])
    assert json.loads((run.path / "run.json").read_text())["schedule_changes"] == [
        {"at_step": 2, "old_steps": 2, "new_steps": 4}
    ]


def test_everything_may_move_and_be_renamed():
    model = shutil.copytree(practice_path("practice-sd"), "model")
    config = quick(model=model, data=dataset(4), out="first", gradient_checkpointing=False)
    straight = go(config.replace(out="straight"))
    go(config, stop_at(2))
    for path in list(Path("photos").iterdir()):
        path.rename(path.with_stem(f"renamed-{9 - int(path.stem)}"))
    shutil.move("model", "elsewhere")
    shutil.move("first", "second")
    moved = {"model": "elsewhere", "data": shutil.make_archive("zipped", "zip", "photos"), "cache_dir": "new-cache"}
    free = {"checkpoint_every": 1, "keep_checkpoints": 1, "gradient_checkpointing": True}
    resumed = go(Config.load("second/config.toml").replace(**moved, **free))
    assert_identical(straight, resumed, headers=False)  # a header has the model's name


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"lr": 0.5, "seed": 3}, r"lr: was 0.001, now 0.5\n  seed: was 0, now 3"),
        ({"max_norm": None}, "max_norm: was 1.0, now unset"),
        ({"precision": "bf16"}, "precision"),
        ({"model": "practice-sd"}, "model: was practice-sd3, now practice-sd"),
        ({"method": "dreambooth", "max_norm": None}, "method"),
        (lambda: picture(9).save("photos/1.png"), "edited: 1.png"),
        (lambda: Path("photos/1.txt").write_text("new"), "another caption.*: 1.png"),
        (lambda: picture(9).save("photos/9.png"), "added: 9.png"),
        (lambda: Path("photos/0.png").unlink(), "removed: 0.png"),
    ],
)
def test_any_other_change_is_refused_by_name_and_loses_nothing(change, named):
    config = quick(data=dataset(2), prompt="a heart", max_norm=1)
    before = snapshot(go(config, stop_at(1)).path)
    if callable(change):
        change()
    with pytest.raises(UserError, match=f"(?s){named}.*another `out`"):
        go(config if callable(change) else config.replace(**change))
    assert snapshot(Path(config.out).absolute()) == before


def test_a_resume_inherits_what_was_resolved():
    config = quick(lr=0.003, precision="bf16", steps=3)
    go(config, stop_at(1))
    resumed = go(config.replace(lr=None, precision=None, steps=None))
    assert (resumed.config.lr, resumed.config.precision, resumed.step) == (0.003, "bf16", 3)


def test_a_precision_that_the_device_lacks_falls_back(monkeypatch):
    config = quick(precision="bf16")
    go(config, stop_at(2))
    monkeypatch.setattr(
        plan, "find_hardware", lambda name: Hardware(torch.device("cpu"), ("fp16", "fp32"), "T4", 2**34, True)
    )
    with pytest.warns(UserWarning, match="no bf16, so the run goes on in fp16"):
        run = go(config)
    assert ["loss_scale" in line for line in run.metrics] == [
        False,
        False,
        True,
        True,
    ] and run.config.precision == "bf16"


def test_an_unset_out_follows_the_settings_and_the_data():
    config = quick(out=None, data=dataset(2), steps=1)
    first = go(config).path
    assert first.parent == Path("runs").absolute() and first.name.startswith("lora-")
    assert go(config.replace(steps=2, micro_batch=1, data=shutil.copytree("photos", "copy"))).path == first
    assert go(config.replace(lr=0.01)).path != first
    assert go(config.replace(data=dataset(3))).path != first


def test_a_folder_that_is_not_a_run_is_left_alone():
    before = snapshot(dataset(1, "mine"))
    with pytest.raises(UserError, match="is not a run"):
        go(quick(out="mine"))
    assert snapshot("mine") == before


def test_two_trainers_cannot_share_a_folder():
    config = quick(steps=2)

    def intrude(trainer):
        assert Run(config.out).state == "running"
        with pytest.raises(UserError, match="Another trainer is using"):
            go(config)

    assert_identical(go(config, intrude), go(quick(steps=2)))


def test_a_watcher_can_stop_a_run_and_wait_for_it():
    config, started = quick(steps=10_000), threading.Event()
    thread = threading.Thread(target=go, args=(config, lambda trainer: started.set()))
    thread.start()
    assert started.wait(120)
    run = Run(config.out)
    with pytest.raises(TimeoutError):
        run.wait(timeout=0)
    run.stop()
    assert run.wait(timeout=120).state == "stopped"
    thread.join()
    assert (run.path / f"checkpoints/step-{run.step:06d}").is_dir()
    assert distance(saved(run), saved(go(quick(steps=run.step)))) == 0


def test_callbacks_see_whole_updates_and_can_log():
    events = []

    class Logger(Callback):
        def on_start(self, trainer):
            events.append(("start", trainer.step))

        def on_update(self, trainer):
            trainer.record["twice"] = torch.tensor(2 * trainer.step)

        def on_end(self, trainer):
            events.append(("end", trainer.step))

    run = go(quick(steps=2, micro_batch=1), Logger(), lambda trainer: events.append(trainer.step))
    assert events == [("start", 0), 1, 2, ("end", 2)] and [line["twice"] for line in run.metrics] == [2, 4]

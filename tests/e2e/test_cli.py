"""The command line."""

import json
import signal
import subprocess
import time
from pathlib import Path

import pytest
from helpers import CLI, assert_identical, cli, dataset, go, quick
from internals import config_from, main, make_parser
from PIL import Image

from diffusion_kit import Config, Run


def test_data_takes_several_folders_in_one_flag_or_many():
    def read(line):
        return config_from(make_parser().parse_args(["train", *line.split()]))

    Config(rank=2).save("run.toml")
    assert read("--data a b") == Config(data=["a", "b"])
    assert read("--data a run.toml") == Config(data="a", rank=2)
    assert read("--data a b run.toml") == read("run.toml --data a b") == Config(data=["a", "b"], rank=2)
    assert read("--data a --data b") == Config(data=["a", "b"])


def test_a_file_and_flags_give_the_run_that_python_gives(capsys):
    config = quick(
        flip=True, ema=True, rank=2, resolution=(32, 16), targets=["to_q", "to_v"], preview_prompts=["a, b", "c"]
    )
    config.replace(rank=9, flip=None, ema=False, resolution=None, targets=None, preview_prompts=None, dora=True).save(
        "run.toml"
    )
    flags = ["--rank=2", "--flip", "--ema", "true", "--no-dora", "--resolution", "32", "16", "--targets", "to_q,to_v"]
    assert main(["train", "run.toml", *flags, "--preview_prompts", "a, b", "c", "--out", "cli"]) == 0
    shown = capsys.readouterr()
    assert "4/4" in shown.err and "loss=" in shown.err and "load_lora_weights('cli/export'" in shown.out
    assert Run("cli").config == go(config).config.replace(out=Path("cli").absolute())
    assert_identical(Run("cli"), Run(config.out))

    for _ in range(2):
        assert main(["sample", "cli", "--prompt", "a heart", "--count", "2"]) == 0
    assert [Image.open(path).size for path in capsys.readouterr().out.split()] == [(32, 16)] * 4
    assert len(list(Path("cli/samples").iterdir())) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train"], "Give a config file"),
        (["train", "nowhere.toml"], "Cannot use the config nowhere.toml"),
        (["train", "--batchsize", "2"], "Did you mean `batch_size`"),
        (["train", "--steps", "many"], "`steps` cannot be 'many'"),
        (["check", "nowhere"], "no folder or zip"),
        (["sample", "nowhere", "--prompt", "a dog"], "not a run's folder"),
    ],
)
def test_a_mistake_has_status_2_and_no_traceback(arguments, message):
    done = cli(*arguments)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr


def test_check_prints_only_json():
    dataset(1, "data/2_toy", [(512, 600)], caption="a café")
    item = {"path": "2_toy/0.png", "caption": "a café", "repeats": 2, "width": 512, "height": 600}
    done = cli("check", "data", "--json")
    assert (done.returncode, json.loads(done.stdout), done.stderr) == (0, {"items": [item], "problems": []}, "")
    Path("data/empty.png").touch()
    for data, path in {"data": "empty.png", "nowhere": "."}.items():
        done = cli("check", data, "--json")
        [problem] = json.loads(done.stdout)["problems"]
        assert (done.returncode, list(problem), problem["path"], problem["level"]) == (
            2,
            ["path", "level", "message"],
            path,
            "error",
        )


def test_help_and_check_import_no_torch(monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    for arguments in (["train", "--help"], ["check", dataset(1)]):
        done = cli(*arguments)
        assert done.returncode == 0 and " pydantic\n" in done.stderr and " torch\n" not in done.stderr


def test_ctrl_c_saves_and_stops():
    quick(steps=10_000, out="run", checkpoint_every=0).save("run.toml")
    with subprocess.Popen(
        [*CLI, "train", "run.toml"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as child:
        try:
            while child.poll() is None and not (Path("run/config.toml").exists() and Run("run").step):
                time.sleep(0.1)
            child.send_signal(signal.SIGINT)
            said = child.communicate(timeout=120)[0]
        finally:
            child.kill()
    assert child.returncode == 130 and f"Saved and stopped at step {Run('run').step}." in said
    assert Run("run").export().exists()


def test_notebooks_are_copied_and_never_overwritten():
    Path("mine").mkdir()
    Path("mine/dreambooth.ipynb").write_text("my edits")
    assert main(["notebooks", "mine"]) == 0
    assert Path("mine/dreambooth.ipynb").read_text() == "my edits" and len(list(Path("mine").iterdir())) == 7

import os

# Before torch or the hub client is imported. Two workers share two cores, and no test may reach the network.
os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

import gc
import json
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub.constants import HF_HOME
from hypothesis import HealthCheck, settings
from model_hub import hub  # noqa: F401

from diffusion_kit import practice_path

os.environ["TORCH_EXTENSIONS_DIR"] = f"{sys.prefix}/torch_extensions"  # so that DeepSpeed compiles once
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("helpers", "checks", "pretend_t4")


def pytest_ignore_collect(collection_path, config):
    "`pytest -m gpu` imports only the files that have such tests, so that it needs no notebook packages."
    is_sifted = config.option.markexpr == "gpu" and collection_path.match("test_*.py")
    return True if is_sifted and "mark.gpu" not in collection_path.read_text("utf-8") else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(autouse=True)
def quick_garbage_collection():
    "Each run collects garbage. Walking all that was imported before it would take a third of a test's time."
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def online():
    "The environment for a process that may download a model, into the usual cache."
    return os.environ | {"HF_HUB_OFFLINE": "0", "HF_HOME": HF_HOME}


@pytest.fixture
def small_captioner(online):
    "The folder of the small captioning model, which is downloaded if need be."
    from internals import SMALL_CAPTION_MODEL

    wanted = f"{SMALL_CAPTION_MODEL!r}, ignore_patterns='onnx/*'"
    fetch = f"import huggingface_hub; print(huggingface_hub.snapshot_download({wanted}))"
    return subprocess.check_output([sys.executable, "-c", fetch], env=online, text=True).strip()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="session")
def epsilon_sd(tmp_path_factory):
    "practice-sd with SD 1.5's scheduler."
    folder = shutil.copytree(practice_path("practice-sd"), tmp_path_factory.mktemp("models") / "epsilon")
    edit_json(folder / "model_index.json", scheduler=["diffusers", "PNDMScheduler"])
    schedule = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
    (folder / "scheduler/scheduler_config.json").write_text(json.dumps(schedule | {"skip_prk_steps": True}))
    return str(folder)


@pytest.fixture(scope="session")
def sd3_with_t5(tmp_path_factory):
    "practice-sd3 with a tiny T5, whose dropout is on as in the real one."
    from transformers import T5Config, T5EncoderModel, T5Tokenizer

    folder = shutil.copytree(practice_path("practice-sd3"), tmp_path_factory.mktemp("models") / "t5")
    pieces = ["<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz"]
    T5Tokenizer(vocab=[(piece, 0.0) for piece in pieces], extra_ids=0).save_pretrained(folder / "tokenizer_3")
    torch.manual_seed(0)
    shape = {"d_model": 160, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.1}
    T5EncoderModel(T5Config(vocab_size=len(pieces), **shape)).save_pretrained(folder / "text_encoder_3")
    names = {"text_encoder_3": ["transformers", "T5EncoderModel"], "tokenizer_3": ["transformers", "T5TokenizerFast"]}
    edit_json(folder / "model_index.json", **names)
    return str(folder)


@pytest.fixture
def loads(monkeypatch):
    "The components whose weights have been loaded, in order."
    from internals import ModelSource, StreamedT5

    names, load = [], ModelSource.load_model

    def recording(self, component, *args):
        names.append(component)
        return load(self, component, *args)

    def streaming(self, ids, forward=StreamedT5.forward):
        names.append("T5")
        return forward(self, ids)

    monkeypatch.setattr(ModelSource, "load_model", recording)
    monkeypatch.setattr(StreamedT5, "forward", streaming)
    return names


@pytest.fixture(scope="session")
def tiny_scorer(tmp_path_factory):
    from transformers import Dinov2Config, Dinov2Model

    folder = tmp_path_factory.mktemp("scorer")
    torch.manual_seed(0)
    Dinov2Model(Dinov2Config(hidden_size=24, num_hidden_layers=1, num_attention_heads=2)).save_pretrained(folder)
    return str(folder)

"""Models by hub name, through the real client and a small hub on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub.errors import HfHubHTTPError
from internals import asking_hub
from model_hub import COMMIT, WEIGHTS_MAY_GO

from diffusion_kit import UserError

WEIGHTS_MAY_GO.set()
SCRIPT = """
from diffusion_kit import Config, UserError, train

for name in ["gated", "missing", "open"]:
    try:
        settings = dict(data="practice-subject", steps=1, preview_every=0, t5=False, max_sequence_length=1)
        run = train(Config(model=f"owner/{name}", out=name, **settings), progress=False)
        print(run.state, run.sample("a heart", steps=1)[0].size, run.load_code())
    except UserError as error:
        print(error)
"""


def run_against(address, script, **more):
    settings = {"HF_ENDPOINT": address, "HF_HOME": f"{Path.cwd()}/hf", "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=os.environ | settings | more, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def test_gated_missing_and_open_models(hub):
    address, fetched = hub
    done = run_against(address, SCRIPT, HF_TOKEN="hf_a_made_up_secret")
    assert not any("fp16" in name for name in fetched)
    gated, missing, opened = done.stdout.split("\n", 2)
    assert "is gated. Accept its licence" in gated and "hf auth login" in gated
    assert "owner/missing. It is no folder here, and is not on the hub" in missing
    assert opened.startswith("finished (32, 32)") and "from_pretrained(\n    'owner/open'," in opened
    assert "vae/diffusion_pytorch_model.safetensors" in fetched and not any("_3/" in name for name in fetched)
    assert json.loads(Path("open/run.json").read_text())["revision"] == COMMIT
    assert not any(b"made_up_secret" in path.read_bytes() for path in Path("open").rglob("*") if path.is_file())


ON_COLAB = """
import sys, types
from diffusion_kit import Config, UserError, train

secrets = {}
sys.modules["google.colab.userdata"] = types.SimpleNamespace(get=secrets.__getitem__)
settings = dict(data="practice-subject", steps=1, preview_every=0, t5=False, max_sequence_length=1, precision="bf16")
for name in ["fine", "secret", "secret"]:
    try:
        run = train(Config(model=f"owner/{name}", **settings), progress=False)
        print(run.state, run.sample("a heart", steps=1)[0].size, run.load_code())
    except UserError as error:
        print(error)
    if name == "secret":
        secrets["HF_TOKEN"] = "hf_added_later"
"""


def test_a_secret_that_is_added_later_counts_and_sixteen_bits_download_half(hub):
    address, fetched = hub
    fine, refused, opened = run_against(address, ON_COLAB, COLAB_RELEASE_TAG="test").stdout.split("\n", 2)
    assert "fine-grained token" in fine and "is gated" in refused
    assert opened.startswith("finished") and 'variant="fp16"' in opened
    halved = {name.split("/")[0]: "fp16" in name for name in fetched if name.endswith(".safetensors")}
    assert halved == {"text_encoder": True, "text_encoder_2": True, "transformer": True, "vae": False}


@pytest.mark.parametrize(
    ("status", "said", "named"), [(429, "slow down", "rate limit"), (401, 'Token "colab" is expired', "has expired")]
)
@pytest.mark.parametrize("action", ["download", "upload"])
def test_a_refusal_is_named_for_what_it_is(status, said, named, action):
    response = SimpleNamespace(status_code=status, headers={}, request=None)
    with pytest.raises(UserError, match=named), asking_hub("owner/model", action):
        raise OSError("wrapped by a library") from HfHubHTTPError(said, response=response)

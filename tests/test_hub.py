"""Models by hub name, through the real client and a small hub on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub.errors import HfHubHTTPError
from safetensors.torch import load_file, save_file

from diffusion_kit import UserError
from diffusion_kit.utils.hub import asking_hub

COMMIT = "a" * 40
WEIGHTS_MAY_GO = threading.Event()  # a test clears it to hold a download up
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


@pytest.fixture
def hub(sd3_with_t5):
    "Its address, and the paths that were downloaded. Every model has an fp16 variant."
    fetched, root = [], Path(shutil.copytree(sd3_with_t5, "served"))
    for file in list(root.glob("*/*.safetensors")):
        save_file({key: value.half() for key, value in load_file(file).items()}, file.with_suffix(".fp16.safetensors"))

    class Hub(BaseHTTPRequestHandler):
        def answer(self):
            address = self.path.split("?")[0]
            if "owner/fine" in address:
                advice = "Please enable access to public gated repositories in your fine-grained token settings."
                return 403, {"X-Error-Message": advice}, b""
            has_secret = "owner/secret" in address and "hf_added_later" in self.headers.get("Authorization", "")
            if "owner/open" not in address and not has_secret:
                return (
                    401,
                    {"X-Error-Code": "GatedRepo" if "gated" in address or "secret" in address else "RepoNotFound"},
                    b"",
                )
            files = [path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()]
            if "/tree/" in address:
                listed = [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in files]
                return 200, {}, json.dumps(listed if address.endswith((COMMIT, "main")) else []).encode()
            if address.startswith("/api/"):
                return (
                    200,
                    {},
                    json.dumps(
                        {"id": "owner/open", "sha": COMMIT, "siblings": [{"rfilename": f} for f in files]}
                    ).encode(),
                )
            if (name := address.split("/", 5)[5]) not in files:
                return 404, {"X-Error-Code": "EntryNotFound"}, b""
            if name.endswith(".safetensors"):
                WEIGHTS_MAY_GO.wait()
            content = (root / name).read_bytes()
            fetched.append(name)
            return 200, {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'}, content

        def do_GET(self):
            status, headers, content = self.answer()
            self.send_response(status)
            for header in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": str(len(content))}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content * (self.command == "GET"))

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", fetched
        server.shutdown()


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

"""A hub on loopback that serves models."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

COMMIT = "a" * 40


WEIGHTS_MAY_GO = threading.Event()  # a test clears it to hold a download up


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

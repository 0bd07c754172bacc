"""A small hub on loopback that serves datasets and takes uploads, for the real client in another process."""

import base64
import hashlib
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # of the dataset owner/photos, the newest last: its files by name
        self.fetched = []
        self.models = {}  # by name: whether it is private, and its files
        self.blobs = {}
        self.drops_uploads = False

    def run(self, script, **environment):
        settings = {"HF_ENDPOINT": self.address, "HF_HOME": f"{Path.cwd()}/hf", "HF_HUB_OFFLINE": "0"}
        settings |= {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_XET": "1"}
        command = [sys.executable, "-c", script]
        done = subprocess.run(
            command, env=os.environ | settings | environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout


class Handler(BaseHTTPRequestHandler):
    def dataset(self, parts):
        hub = self.server
        if "photos" not in parts:
            return 401, {}
        commit = next((part for part in parts if part in hub.commits), list(hub.commits)[-1])
        files = hub.commits[commit]
        self.more_headers["X-Repo-Commit"] = commit
        if "tree" in parts:
            return 200, [{"type": "file", "path": name, "size": len(files[name]), "oid": commit} for name in files]
        if "resolve" not in parts:
            return 200, {"id": "owner/photos", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        name = "/".join(parts[5:])
        hub.fetched.append(name)
        self.more_headers["ETag"] = f'"{hashlib.sha1(files[name]).hexdigest()}"'
        return 200, files[name]

    def model(self, parts, body):
        hub = self.server
        if parts[0] == "blobs":
            if hub.drops_uploads:
                return 400, {"error": "The connection was lost."}
            hub.blobs[parts[1]] = body
            return 200, {}
        if parts[-1] == "validate-yaml":
            return 200, {}
        if "hf_write" not in self.headers.get("Authorization", ""):
            return 403, {"error": "You may only read."}
        if parts[-1] == "create":
            wish = json.loads(body)
            name = f"{wish['organization'] or 'me'}/{wish['name']}"
            is_private = wish.get("private") or wish.get("visibility") == "private"
            status = 409 if name in hub.models else 200
            hub.models.setdefault(name, {"private": bool(is_private), "files": {}})
            return status, {"url": f"{hub.address}/{name}"}
        if parts[-1] == "batch":
            objects = json.loads(body)["objects"]
            upload = {each["oid"]: {"upload": {"href": f"{hub.address}/blobs/{each['oid']}"}} for each in objects}
            return 200, {"transfer": "basic", "objects": [each | {"actions": upload[each["oid"]]} for each in objects]}
        name = "/".join(parts[2:4])
        if "tree" in parts:
            files = hub.models[name]["files"].items()
            return 200, [
                {"type": "file", "path": p, "size": len(c), "oid": hashlib.sha1(c).hexdigest()} for p, c in files
            ]
        if "preupload" in parts:
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = ["lfs" if path.endswith(".safetensors") else "regular" for path in paths]
            return 200, {
                "files": [
                    {"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in zip(paths, modes, strict=True)
                ]
            }
        if "commit" in parts:
            for file in (line["value"] for line in map(json.loads, body.splitlines()) if line["key"] != "header"):
                if "oid" not in file and "content" not in file:
                    del hub.models[name]["files"][file["path"]]
                    continue
                content = hub.blobs[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
                hub.models[name]["files"][file["path"]] = content
            return 200, {"commitUrl": f"{hub.address}/{name}/commit/{'c' * 40}", "commitOid": "c" * 40}
        return 200, {"id": name, "sha": "c" * 40, "private": hub.models[name]["private"]}

    def do_GET(self):
        parts = unquote(self.path.split("?")[0]).strip("/").split("/")
        body, self.more_headers = self.rfile.read(int(self.headers.get("Content-Length", 0))), {}
        status, content = self.dataset(parts) if "datasets" in parts else self.model(parts, body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for header in (self.more_headers | {"Content-Length": str(len(content))}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    do_HEAD = do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()

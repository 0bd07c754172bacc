"""Starts JupyterLab on the notebooks: on loopback, with its token, and saying how to reach it from elsewhere."""

import getpass
import json
import os
import socket
import sys
from pathlib import Path

UPLOAD_MB = 500


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def let_clicks_reach_running_cells() -> None:
    """The dashboard's Stop and Save now need this, and JupyterLab leaves it off. Only this environment is changed."""
    path = Path(sys.prefix, "share/jupyter/lab/settings/overrides.json")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        setting = {"@jupyterlab/apputils-extension:kernels-settings": {"commsOverSubshells": "perCommTarget"}}
        path.write_text(json.dumps(setting))


let_clicks_reach_running_cells()
port = next(port for port in range(int(sys.argv[1]), 65536) if is_free(port))
command = [sys.executable, "-m", "jupyterlab", "--ip=127.0.0.1", f"--port={port}", "--ServerApp.port_retries=0"]
command += ["--LabApp.default_url=/lab/tree/nbs/index.ipynb"]
# The upload button sends all of its files as one message, and the server drops any over 10 MB.
os.environ["DIFFUSION_KIT_UPLOAD_MB"] = str(UPLOAD_MB)
# The browser's answer to a ping waits behind that message, and after 90 seconds the server would hang up.
websockets = {"websocket_max_message_size": UPLOAD_MB * 2**20, "ws_ping_timeout": 24 * 3600 * 1000}
command.append(f"--ServerApp.tornado_settings={websockets}")
if os.geteuid() == 0:
    command.append("--allow-root")
has_screen = sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
if not has_screen or os.environ.get("SSH_CONNECTION"):
    command.append("--no-browser")
    print(
        f"\nThere is no browser here. On your own computer, run\n\n"
        f"    ssh -N -L {port}:127.0.0.1:{port} {getpass.getuser()}@<this machine's address>\n\n"
        f"and open the http://127.0.0.1:{port}/ link below, with its token.\n",
        flush=True,
    )
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for the terminal and !commands
os.execv(sys.executable, command)

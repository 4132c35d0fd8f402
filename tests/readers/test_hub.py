"""The real hub client, against a hub that the test serves on the loopback interface."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from moe_autotune.core.errors import InputError
from moe_autotune.readers.models.hub import fetch_configs

pytest.importorskip("huggingface_hub")

CONFIG = {"num_experts": 8, "num_experts_per_tok": 2, "hidden_size": 256, "intermediate_size": 128, "auto_map": "x.py"}
FILES = {
    "/org/tiny/resolve/main/config.json": CONFIG,
    "/org/fp4/resolve/main/config.json": CONFIG,
    "/org/fp4/resolve/main/hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}},
}
ERRORS = {"tiny": (404, "EntryNotFound"), "gated": (403, "GatedRepo")}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        body = json.dumps(FILES.get(self.path, {})).encode()
        status, code = (200, "") if self.path in FILES else ERRORS.get(self.path.split("/")[2], (404, "RepoNotFound"))
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": "a" * 40}
        for name, value in (headers | {"X-Error-Code": code}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.paths = []
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def plan(hub_id, **variables):
        # The client reads its variables at import, so each run needs a process.
        kept = {name: value for name, value in os.environ.items() if not name.upper().startswith("HF_")}
        ours = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        quiet = {"NO_PROXY": "*", "no_proxy": "*", "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-m", "moe_autotune", "plan", hub_id, "--gpu", "B200", "--json"]
        return subprocess.run(command, env=kept | ours | quiet | variables, capture_output=True, text=True, timeout=120)

    server.plan = plan
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_config_files_are_fetched_and_they_serve_offline_too(hub):
    assert json.loads(hub.plan("org/fp4").stdout)["model"]["precision"] == "nvfp4"
    assert {path.rpartition("/")[2] for path in hub.paths if "/org/" in path} == {"config.json", "hf_quant_config.json"}
    assert json.loads(hub.plan("org/fp4", HF_HUB_OFFLINE="1").stdout)["model"]["precision"] == "nvfp4"


def test_a_model_without_a_quantization_file(hub):
    assert json.loads(hub.plan("org/tiny").stdout)["model"]["precision"] == "bf16"


@pytest.mark.parametrize(
    ("hub_id", "variables", "cause"),
    [
        ("org/gated", {}, "HF_TOKEN"),
        ("org/none", {}, "no such model"),
        ("org/tiny", {"HF_HUB_OFFLINE": "1"}, "offline"),
    ],
)
def test_failures_name_the_cause_and_the_way_round(hub, hub_id, variables, cause):
    done = hub.plan(hub_id, **variables)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert cause in done.stderr and "path of its config.json" in done.stderr


def test_without_the_client_its_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InputError, match="pip install huggingface_hub"):
        fetch_configs("org/tiny", None)

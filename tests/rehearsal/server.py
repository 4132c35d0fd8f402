"""A whole vLLM or SGLang server on the stand-in, on loopback, with dummy weights and no tokenizer."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request

import psutil

from tests.rehearsal.hub import write_hub
from tests.rehearsal.launches import read_launches
from tests.rehearsal.usage import Usage

HOST = "127.0.0.1"
NO_CHECKPOINT = ("--load-format", "dummy", "--skip-tokenizer-init")
_SETTINGS = {
    "REHEARSE_SERVER": "1",
    "REHEARSE_LARGE_MIB": "1",
    # These need memory that processes share.
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    # Nothing leaves the machine.
    "VLLM_HOST_IP": HOST,
    "SGLANG_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    # Or a start that skipped Triton's compiler would leave its graphs to one that does not.
    "VLLM_DISABLE_COMPILE_CACHE": "1",
    # Or Inductor starts a pool of processes, which each import torch.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "OMP_NUM_THREADS": "1",
}
_START_S, _ANSWER_S, _STOP_S, _POLL_S = 1800, 300, 20, 1
_LOG_TAIL_CHARACTERS = 12_000
_ASSIGNMENT = re.compile(r"\w+=")
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ServerError(Exception):
    pass


def server_environment(folder, **variables):
    """The presets' configs go into the folder. So does what FlashInfer tunes, which no other start may find."""
    write_hub(folder / "hub")
    folders = {
        "HF_HUB_CACHE": "hub",
        "SGLANG_CACHE_DIR": "sglang",
        "FLASHINFER_WORKSPACE_BASE": "flashinfer",
        "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR": "autotune",
    }
    variables = {**{name: folder / subfolder for name, subfolder in folders.items()}, **variables}
    return {**os.environ, **_SETTINGS, **{name: str(value) for name, value in variables.items()}}


def split_variables(words):
    """A command's leading NAME=VALUE words as a dictionary, and the rest."""
    words, variables = list(map(str, words)), {}
    while words and _ASSIGNMENT.match(words[0]):
        name, value = words.pop(0).split("=", 1)
        variables[name] = value
    return variables, words


@contextlib.contextmanager
def serving(command, folder, **variables):
    """Starts the command, which may begin with variables, and waits until it is healthy. Its files go in the folder."""
    server = Server(command, folder, variables)
    try:
        server.wait_until_healthy()
        yield server
    finally:
        server.stop()


class Server:
    def __init__(self, command, folder, variables):
        folder.mkdir(parents=True, exist_ok=True)
        self.log_path, self._record = folder / "server.log", folder / "launches"
        self._record.write_text("")
        port = _free_port()
        self.url = f"http://{HOST}:{port}"
        leading, words = split_variables(command)
        words += [*NO_CHECKPOINT, "--host", HOST, "--port", str(port)]
        environment = server_environment(folder, **{"REHEARSE_LAUNCHES": self._record, **variables, **leading})
        with self.log_path.open("w") as log:
            self._process = subprocess.Popen(words, env=environment, stdout=log, stderr=log, stdin=subprocess.DEVNULL)
        self.usage = Usage(self._process.pid)

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def launches(self):
        return read_launches(self._record)

    @contextlib.contextmanager
    def recording(self):
        """A list that, after the block, holds the launches made within it."""
        launches, start_bytes = [], self._record.stat().st_size
        yield launches
        launches += read_launches(self._record, start_bytes)

    def post(self, path, body):
        request = urllib.request.Request(
            self.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        try:
            with _opener.open(request, timeout=_ANSWER_S) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise self._error(f"{path} answered {error.code}: {error.read().decode()}") from None
        finally:
            self.usage.sample()

    def wait_until_healthy(self):
        while not self._is_healthy():
            if self._process.poll() is not None:
                raise self._error(f"The server ended with status {self._process.returncode}")
            if self.usage.wall_s > _START_S:
                raise self._error(f"The server did not start in {_START_S} s")
            time.sleep(_POLL_S)

    def wait(self):
        self._process.wait()

    def stop(self):
        self.usage.sample()
        self._process.send_signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_S)
        for process in self.usage.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()

    def _is_healthy(self):
        self.usage.sample()
        try:
            with _opener.open(f"{self.url}/health", timeout=_STOP_S):
                return True
        except OSError:
            return False

    def _error(self, message):
        return ServerError(f"{message}. {self.log_path} ends:\n{self.log[-_LOG_TAIL_CHARACTERS:]}")


def _free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]

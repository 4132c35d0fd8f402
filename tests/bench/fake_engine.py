"""A small server and client that talk like vLLM's. FAKE_SCRIPT names a JSON file that says how each side behaves.

Its keys are kernels, or "bounded". Every process adds a line about itself to the file FAKE_EVENTS. It speaks HTTP
on bare sockets, because importing Python's own server and client would take most of each test's time.
"""

import json
import os
import signal
import socket
import sys
import time
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

KERNELS = {"triton": "TRITON", "marlin": "MARLIN", "flashinfer_cutlass": "FLASHINFER_CUTLASS", "deep_gemm": "DEEPGEMM"}
PREFIX = "(EngineCore pid=7) INFO 01-01 00:00:00 [core.py:1] "
CRASH = """(EngineCore pid=7) ERROR 01-01 00:00:00 [core.py:1] {}
(EngineCore pid=7) ERROR 01-01 00:00:00 [core.py:1] Traceback (most recent call last):
(EngineCore pid=7) ERROR 01-01 00:00:00 [core.py:1]   File "/x/vllm/v1/worker/gpu_worker.py", line 1, in {}
(EngineCore pid=7) ERROR 01-01 00:00:00 [core.py:1]     run()
(EngineCore pid=7) ERROR 01-01 00:00:00 [core.py:1] {}"""


def record(**event):
    with Path(os.environ["FAKE_EVENTS"]).open("a") as file:
        file.write(json.dumps({"pid": os.getpid(), **event}) + "\n")


def variables():
    return {name: value for name, value in os.environ.items() if name.startswith(("VLLM", "TORCH", "TRITON", "HF_"))}


def parse(words, *flags):
    """Each flag's last value."""
    parts = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    values = dict(pairwise(parts))
    return SimpleNamespace(**{flag[2:].replace("-", "_"): values.get(flag) for flag in flags})


def say(text):
    print(PREFIX + text, flush=True)


def serve(words):
    given = parse(words, "--host", "--port", "--api-key", "--moe-backend", "--load-format")
    script = json.loads(Path(os.environ["FAKE_SCRIPT"]).read_text())
    kernel = given.moe_backend or script.get("default", "triton")
    name = "bounded" if os.environ.get("MOE_AUTOTUNE_WORKSPACE") else given.moe_backend or "baseline"
    part = script.get(name, {})
    if part.get("stubborn"):  # with a worker that has left the session, and whose parent has gone
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.spawnlp(os.P_WAIT, "setsid", "setsid", "--fork", sys.executable, "-S", __file__, "idle")
    store = [path.name for path in Path(os.environ["VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR"]).glob("*")]
    record(kind="server", name=name, words=words, variables=variables(), cwd=str(Path.cwd()), store=store)
    (tactics := Path(os.environ["VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR"], "picked.json")).parent.mkdir(
        parents=True, exist_ok=True
    )
    tactics.touch()
    log_start(words, given, part.get("runs", kernel), part)
    if error := part.get("fails"):
        print(CRASH.format("EngineCore failed to start.", "load_model", error), flush=True)
        sys.exit(1)
    if part.get("is_killed"):
        os.kill(os.getpid(), signal.SIGKILL)
    if part.get("hangs"):
        time.sleep(600)
    say(f"GPU KV cache size: {part.get('kv', 100_000):,} tokens, Maximum concurrency for 4,096 tokens per request: 9x")
    say(f"Starting vLLM server on http://{given.host}:{given.port}")
    listener = socket.create_server((given.host, int(given.port)))
    while True:
        with listener.accept()[0] as connection, connection.makefile("rb") as request:
            connection.sendall(answer(request, given.api_key, part).encode())


def log_start(words, given, kernel, part):
    say(f"non-default args: { ({'model': words[0], 'load_format': given.load_format or 'auto', 'words': words}) }")
    say(f"Initializing a V1 LLM engine (v0.36.0) with config: model='m', load_format={given.load_format or 'auto'}")
    say(f"Using {KERNELS.get(kernel, kernel.upper())} Fp8 MoE backend out of potential backends: ['TRITON'].")
    if folder := part.get("tables", os.environ.get("VLLM_TUNED_CONFIG_FOLDER")):
        say(f"Using configuration from {folder}/E=8,N=128.json for MoE layer.")
    if os.environ.get("MOE_AUTOTUNE_WORKSPACE"):
        say(part.get("says", "moe-autotune runs TritonExperts in pieces of up to 1,024 tokens, with about 1.0 MiB."))


def answer(request, api_key, part):
    path = request.readline().decode().split()[1]
    headers = dict(line.decode().strip().split(": ", 1) for line in iter(request.readline, b"\r\n"))
    sent = request.read(int(headers.get("Content-Length", 0)))
    if path == "/health":
        return "HTTP/1.0 200 OK\r\n\r\n"
    if headers["Authorization"] != f"Bearer {api_key}":
        return "HTTP/1.0 401 Unauthorized\r\n\r\n"
    if path == "/load" and (error := part.get("crashes")):
        print(CRASH.format("EngineCore encountered a fatal error.", "execute_model", error), flush=True)
        os._exit(1)
    if sent:
        body = {"choices": [{"text": part.get("answer", "same") + json.loads(sent)["prompt"]}]}
    else:
        body = {"/v1/models": {"data": [{"id": "m"}]}, "/load": part}[path]
    return f"HTTP/1.0 200 OK\r\n\r\n{json.dumps(body)}"


def drive(words):
    given = parse(words, "--base-url", "--header", "--num-prompts", "--result-filename", "--seed")
    record(kind="client", words=words, cwd=str(Path.cwd()))
    host, port = given.base_url.removeprefix("http://").split(":")
    with socket.socket() as connection:
        connection.connect((host, int(port)))
        connection.sendall(f"GET /load HTTP/1.0\r\n{given.header.replace('=', ': ', 1)}\r\n\r\n".encode())
        part = json.loads(connection.makefile().readlines()[-1])
    time.sleep(part.get("client_sleeps", 0))
    if error := part.get("client_fails"):
        sys.exit(error)
    speed = part.get("speed", 1) * (1 + int(given.seed) % 7 / 100)
    result = {"output_throughput": 1000 * speed, "mean_ttft_ms": 50 / speed, "mean_tpot_ms": 10 / speed}
    result["completed"] = int(given.num_prompts) - part.get("drops", 0)
    Path(given.result_filename).write_text(json.dumps(result))


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(sys.argv[2:])
    elif sys.argv[1] == "bench":
        drive(sys.argv[3:])
    else:
        record(kind="worker")
        time.sleep(600)

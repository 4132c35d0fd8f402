"""`bench` on whole servers, in its smallest form: one round of one request, on dummy weights."""

import contextlib
import json
import subprocess
import sys
import time
from typing import NamedTuple

import psutil

from tests.rehearsal.launches import read_launches
from tests.rehearsal.server import server_environment
from tests.rehearsal.usage import Usage

_POLL_S = 0.5


class Benched(NamedTuple):
    record: dict  # as --json prints it
    launches: list  # of both servers, the baseline's first
    listeners: set  # every address that one of their processes listened on
    usage: Usage


def write_tokenizer(model):
    """One word for each id, since the engines' clients cannot do without."""
    size = json.loads((model / "config.json").read_text())["vocab_size"]
    tokenizer = {
        "version": "1.0",
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {f"w{index}": index for index in range(size)}, "unk_token": "w0"},
        "added_tokens": [],
    }
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    (model / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


def bench(folder, command, prompt_tokens, new_tokens, **variables):
    """The advice is in the folder's `tuned`."""
    launches, output = folder / "launches", folder / "bench.json"
    launches.touch()
    load = ["--concurrency=1", "--requests=1", f"--input-len={prompt_tokens}", f"--output-len={new_tokens}"]
    words = [sys.executable, "-m", "moe_autotune", "bench", folder / "tuned", *load, "--rounds=1", "--json", *command]
    environment = server_environment(folder, REHEARSE_LAUNCHES=launches, **variables)
    listeners = set()
    with (
        output.open("w") as file,
        subprocess.Popen([*words, "--load-format=dummy"], env=environment, stdout=file) as run,
    ):
        usage = Usage(run.pid)
        while run.poll() is None:
            usage.sample()
            listeners.update(_addresses(usage.processes))
            time.sleep(_POLL_S)
    return Benched(json.loads(output.read_text()), read_launches(launches), listeners, usage)


def _addresses(processes):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            yield from (each.laddr.ip for each in process.net_connections() if each.status == psutil.CONN_LISTEN)

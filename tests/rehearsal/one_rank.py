"""`python -m tests.rehearsal.one_rank [--json] [NAME=VALUE...] vllm serve MODEL FLAGS...` plays rank 0 of any layout.

It prints that rank's MoE kernel, weights, peak and KV cache. It exits 1 if the engine does not start.
`sglang serve` works too.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from moe_autotune.core.units import format_bytes
from tests.rehearsal.server import NO_CHECKPOINT, server_environment, split_variables

_SIZES = {"Weights": "weights_bytes", "Peak": "peak_bytes", "KV cache": "kv_cache_bytes"}


def play_one_rank(command, folder, **variables):
    """The record of `vllm_rank.py` or `sglang_rank.py`. The engine's log goes into the folder."""
    leading, words = split_variables(command)
    if words[:2] not in (["vllm", "serve"], ["sglang", "serve"]):
        sys.exit(__doc__)
    variables = {"REHEARSE_ONE_RANK": 1, "REHEARSE_COMPILE": 0, "REHEARSE_GPUS": 8, **variables, **leading}
    record, log = folder / "rank.json", folder / "rank.log"
    player = [sys.executable, "-m", f"tests.rehearsal.{words[0]}_rank", record, *words[2:], *NO_CHECKPOINT]
    with log.open("w") as file:
        done = subprocess.run(player, env=server_environment(folder, **variables), stdout=file, stderr=file)
    if not record.exists():
        sys.exit(f"The rank ended with status {done.returncode}. {log} ends:\n{log.read_text()[-4000:]}")
    return {**json.loads(record.read_text()), "log": str(log)}


def describe(record):
    rows = {"Release": record["release"], "Kernel": ", ".join(record["kernels"])}
    rows |= {label: format_bytes(record[key]) for label, key in _SIZES.items() if record[key] is not None}
    rows |= {"Outcome": record["error"] or "It started, and answered a request.", "Log": record["log"]}
    return "\n".join(f"{label:10}{text}" for label, text in rows.items() if text)


def main(command):
    if as_json := command[:1] == ["--json"]:
        command = command[1:]
    record = play_one_rank(command, Path(tempfile.mkdtemp(prefix="rehearsed-rank-")))
    print(json.dumps(record) if as_json else describe(record))
    sys.exit(1 if record["error"] else 0)


if __name__ == "__main__":
    main(sys.argv[1:])

"""`python -m tests.rehearsal.vllm_starts [NAME...]` has vLLM fill in `tests/planning/vllm_starts.jsonl` again.

Each row is rank 0 of a model that is cut to a few layers. With two of them MoE layers, that changes no peak.
To add a row, write it without `engine`, and with any `variables`. Run this on the stand-in, as `make one-rank` is.
A row takes 10 CPU-seconds.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from tests.rehearsal.hub import PRESETS, engine_config

TABLE = Path(__file__).parents[1] / "planning" / "vllm_starts.jsonl"


def read_rows():
    return [json.loads(line) for line in TABLE.read_text().splitlines()]


def write_config(row, folder):
    """The row's preset, if it has one, with its changes."""
    preset = yaml.safe_load((PRESETS / f"{row['preset']}.yaml").read_text()) if "preset" in row else {}
    config = {key: value for key, value in (preset | row["changes"]).items() if value is not None and key != "hub_ids"}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(engine_config(config)))
    return folder


def _play(folder, names):
    """Imports vLLM once, and forks for each row. A process has one kind of GPU."""
    import vllm.v1.worker.gpu_worker  # noqa: F401

    from tests.rehearsal import vllm_rank
    from tests.rehearsal.server import NO_CHECKPOINT

    for row in (row for row in read_rows() if row["name"] in names):
        model = write_config(row, folder / row["name"])
        if child := os.fork():
            os.waitpid(child, 0)
            continue
        os.environ.update(row.get("variables", {}))
        vllm_rank.main(model / "rank.json", [str(model), *shlex.split(row["flags"]), *NO_CHECKPOINT])
        os._exit(0)


def main(names):
    from tests.rehearsal.server import server_environment

    folder, rows = Path(tempfile.mkdtemp(prefix="rehearsed-starts-")), read_rows()
    chosen = [row for row in rows if row["name"] in names or not names]
    settings = {"REHEARSE_ONE_RANK": 1, "REHEARSE_COMPILE": 0, "REHEARSE_GPUS": 8, "REHEARSE_HOST_MIB": 6000}
    with (folder / "log").open("w") as log:
        for gpu in sorted({row["gpu"] for row in chosen}):
            player = [sys.executable, "-m", __spec__.name, "--play", folder]
            player += [row["name"] for row in chosen if row["gpu"] == gpu]
            subprocess.run(player, env=server_environment(folder, REHEARSE_GPU=gpu, **settings), stdout=log, stderr=log)
    failures = []
    for row in chosen:
        path = folder / row["name"] / "rank.json"
        record = json.loads(path.read_text()) if path.exists() else {"error": "The process died."}
        error = record.pop("error")
        if record.get("request_bytes"):  # GLM-5.3 stops after that, where FlashInfer's C++ would plan its attention
            row["engine"] = record
        else:
            failures.append(f"{row['name']} keeps its old figures. {str(error)[:300]} See {log.name}.")
    TABLE.write_text("".join(json.dumps(row) + "\n" for row in rows))
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--play"]:
        _play(Path(sys.argv[2]), sys.argv[3:])
    else:
        main(sys.argv[1:])

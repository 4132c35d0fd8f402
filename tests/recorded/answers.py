"""Today's answers as lines of text. Bulky parts are digests: run the command to see what changed in one."""

import hashlib
import json
import shlex
from pathlib import Path

from tests.advice.machine import Machine, without_slow_parts
from tests.support import run_cli

PLANS_PATH = Path(__file__).with_name("plans.txt")
ADVICE_PATH = Path(__file__).with_name("advice.txt")

_BULKY = ("gpu", "model", "shard", "tokens", "budget", "backends")


def plan_answer(command):
    result = run_cli("plan", "--json", *shlex.split(command))
    record = json.loads(result.stdout)
    digests = {key: _digest(record.pop(key)) for key in _BULKY if key in record}
    return _block(f"plan {command}", {"exit": result.exit_code, **record, "digests": digests})


def advice_answer(line, script, settings, folder):
    with without_slow_parts():
        result = Machine(**script).tune(folder, line, tune_max_num_tokens=2, **settings)
    if result.advice is None:
        return _block(f"tune {line}", {"no_advice": result.no_advice})
    record = result.advice.to_dict()
    parts = {key: record[key] for key in ("decision", "summary", "command", "verify_command", "notes")}
    for row in record["kernels"]:
        shown = [row[key] for key in ("status", "reason", "environment", "flags", "kv_cache_change_tokens")]
        parts[row["label"]] = [*shown, row["gain"] and round(row["gain"], 4)]
    # The export's name holds a digest of what is installed.
    block = _block(f"tune {line}", parts).replace(record["export"] or str(folder), "EXPORT")
    return block.replace(str(folder), "FOLDER")


def _digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:6]


def _block(title, parts):
    lines = [f"  {key}: {json.dumps(value)}" for key, value in parts.items() if value]
    return "\n".join([title, *lines])


def read_blocks(path):
    return path.read_text().strip().split("\n\n")


def write_blocks(path, blocks):
    path.write_text("\n\n".join(blocks) + "\n")

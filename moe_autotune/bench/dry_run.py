"""What a benchmark would run, and about how long that takes."""

import shlex
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moe_autotune.advice.command import stored_command
from moe_autotune.bench.commands import HOST
from moe_autotune.bench.loads import describe_load, rough_load_s
from moe_autotune.bench.rounds import cold_sides
from moe_autotune.bench.run import Benchmark
from moe_autotune.core.units import format_duration
from moe_autotune.engines.bench import Drive

_START_S = 180.0  # for a server, where none has been timed yet
_CLIENT_START_S = 20.0


def dry_run_record(benchmark: Benchmark) -> dict[str, Any]:
    command, result = benchmark.command, benchmark.result
    url, path = f"http://{HOST}:PORT", Path("OWN_FOLDER/client.json")
    drives = [Drive(load=load, seed=0, url=url, api_key="KEY", result_path=path) for load in result.loads]
    starts = max(result.rounds_wanted - len(result.rounds), 0) * len(result.live_sides)
    start_s = statistics.fmean([turn.start_s for each in result.rounds for turn in each] or [_START_S])
    loads_s = sum(rough_load_s(load) + _CLIENT_START_S for load in result.loads)
    return {
        "dry_run": True,
        "subject": result.subject.value,
        "servers": [
            {"label": side.label, "command": stored_command(command.as_side(side).launch)} for side in result.sides
        ],
        "added_flags": command.address_flags("PORT", "KEY"),
        "added_variables": command.isolating_variables(Path("OWN_FOLDER")),
        "clients": [
            {"load": describe_load(each.load), "command": shlex.join(command.client_words(each))} for each in drives
        ],
        "starts": starts,
        "start_s": round(start_s),
        "duration_s": round(starts * (start_s + loads_s) + len(cold_sides(result)) * loads_s),
    }


def dry_run_lines(record: dict[str, Any]) -> Iterator[str]:
    for server in record["servers"]:
        yield f"Server, {server['label']}:\n  {server['command']}"
    yield "Each also gets a free PORT, a throwaway KEY and an OWN_FOLDER:"
    yield f"  {shlex.join(record['added_flags'])}"
    yield f"  {shlex.join(map('='.join, record['added_variables'].items()))}"
    for client in record["clients"]:
        yield f"Client, {client['load']}:\n  {client['command']}"
    yield (
        f"\n{record['starts']} starts would take about {format_duration(record['duration_s'])} in all, if a server "
        f"starts in {format_duration(record['start_s'])}. A large model, or a first compilation, takes longer."
    )
    yield "This was a dry run: nothing was started or written."

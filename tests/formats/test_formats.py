"""Files that earlier releases wrote must open whole. Never edit them; a new version gets a new folder."""

import json
import shutil
from pathlib import Path

import pytest

from moe_autotune import TacticCache
from moe_autotune.advice.record import Advice
from moe_autotune.core.environment import Environment
from moe_autotune.core.records import to_record
from moe_autotune.measure.meter import Workload
from moe_autotune.measure.routing import Routing
from moe_autotune.report.sweep_results import read_latencies
from moe_autotune.tuning.journal import Journal
from moe_autotune.tuning.journaled_meter import JournaledMeter
from moe_autotune.workers.cluster import Slot
from tests.support import run_cli

VERSION_1 = Path(__file__).parent / "version_1"
VERSION_2 = Path(__file__).parent / "version_2"


def holds(loaded, stored):
    """Whether everything that was stored is there. Later releases may add fields."""
    if isinstance(stored, dict):
        return all(key in loaded and holds(loaded[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(loaded) == len(stored) and all(map(holds, loaded, stored))
    return loaded == stored


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("*/*.cache.json")), ids=lambda path: path.name)
def test_a_cache_opens_whole(path):
    stored, cache = json.loads(path.read_text()), TacticCache.load(path)
    assert holds({"format": "moe-autotune cache", "version": stored["version"], **to_record(cache)}, stored)
    assert cache.lookup(2).params == stored["backends"][stored["recommended"]]["winners"][1]["params"]
    assert run_cli("show", path).exit_code == 0


@pytest.mark.parametrize(("folder", "version"), [(VERSION_1, 1), (VERSION_2, 2)])
def test_advice_opens_whole(folder, version):
    path = folder / "invented.advice.json"
    stored, advice = json.loads(path.read_text()), Advice.load(path)
    assert holds({"format": "moe-autotune advice", "version": version, **advice.to_dict()}, stored)
    assert all(text in str(advice) for text in ("--moe-backend triton", "Decode 1", "Decode 2", "1.25x"))


@pytest.mark.parametrize(
    ("folder", "kept", "changes"),
    [(VERSION_1, "*.jsonl", {}), (VERSION_1, "E16*", {"vllm": "99.0"}), (VERSION_2, "*.jsonl", {"vllm": "99.0"})],
)
def test_a_journal_is_found_by_its_name_and_answers_the_tuner(tmp_path, folder, kept, changes):
    (path,) = folder.glob("*.jsonl")
    cache = TacticCache.load(next(VERSION_1.glob("E16*.cache.json")))
    for each in folder.glob(kept):
        shutil.copy(each, tmp_path)
    here = Environment(cache.environment.device, {**cache.environment.versions, **changes})
    journal = Journal(tmp_path, cache.problem, here)
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert {line["key"]["step"] for line in lines} == {"screen", "compare", "verify", "roofline"}
    assert all(holds(to_record(journal.find(line["key"])), line["trials"]) for line in lines)

    no_worker = Slot("cpu", lambda build: None)
    meter = JournaledMeter(no_worker, Workload(cache.space("cpu"), 2, Routing(), seed=0), journal, 120, cpu_threads=1)
    assert meter.verify(cache.lookup(2), (2,)).peak_bytes == cache.backends["cpu"].winners[1].peak_bytes


@pytest.mark.parametrize("name", ["results.json", "results.csv"])
def test_sweep_results_serve_as_a_baseline(name):
    stored = [row for row in json.loads((VERSION_1 / "results.json").read_text())["rows"] if row["status"] == "ok"]
    rows = read_latencies(VERSION_1 / name)
    assert [row.tokens for row in rows] == [row["tokens"] for row in stored] != []
    assert [row.latency_us for row in rows] == pytest.approx([row["latency_us"] for row in stored], rel=1e-3)

"""A duel that outlasts the time budget goes on in the next run, and is as fair as one that ran at once."""

import contextlib
import json
import math
import time

import pytest

from moe_autotune.readers.job import read_job
from moe_autotune.tuning.duel import Duels, Terms
from moe_autotune.tuning.journaled_meter import OutOfTimeError
from moe_autotune.tuning.layer_setup import layer_space
from moe_autotune.tuning.settings import Settings
from moe_autotune.tuning.tuner import Tuner
from tests.advice.machine import Machine
from tests.support import H100

LINE = "vllm serve qwen3-30b-a3b -tp 2"
SIZES = (1, 16, 128)
TOGETHER, APART = 2**36, 0  # the room for a second worker


@pytest.fixture
def timed_machine(monkeypatch):
    """Makes a machine on which a worker starts in 30 seconds and a sample takes one. Triton is 1.25 times as fast."""

    def make(**options):
        machine = Machine({"triton": 0.8, "flashinfer_cutlass": 3, "humming": 3, "ours": 3}, **options)
        monkeypatch.setattr(time, "monotonic", lambda: 30 * len(machine.started) + machine.samples)
        return machine

    return make


@pytest.fixture(scope="module")
def spaces(tmp_path_factory):
    job = read_job({"server_args": LINE}, tmp_path_factory.getbasetemp())
    return [layer_space(job, kernel, job.problems(H100)[0], H100) for kernel in ("flashinfer_cutedsl", "triton")]


def duel(machine, spaces, folder, room_bytes, end_s=math.inf):
    terms = Terms(sizes=SIZES, eager_sizes=frozenset(), settings=Settings(), budget_bytes=room_bytes, end_s=end_s)
    with contextlib.closing(Duels(spaces[0], terms, Tuner(machine.cluster, folder))) as duels:
        return duels.against(spaces[1], None)


def edit_duel_lines(folder, edit):
    (path,) = folder.glob("*.jsonl")
    lines = [json.loads(text) for text in path.read_text().splitlines()]
    duels = [line for line in lines if line["key"]["step"] == "duel"]
    others = [line for line in lines if line not in duels]
    edit(duels)
    path.write_text("".join(json.dumps(line) + "\n" for line in others + duels))


def test_the_same_command_reaches_the_advice_though_the_duel_outlasts_its_budget(tmp_path, timed_machine):
    def decision(budget):
        options = {"time_budget": budget, "effort": "none"}
        machine = timed_machine(finds_nothing=True)
        return machine.tune(tmp_path, LINE, options=options, tune_max_num_tokens=2).advice.decision

    decision(None)
    for _ in range(2):  # Triton's duel is the last, at two sizes
        edit_duel_lines(tmp_path, list.pop)
    assert [decision("100s"), decision("100s")] == ["unknown", "change"]


@pytest.mark.parametrize(("room_bytes", "rounds", "pairs"), [(TOGETHER, 3, 32), (APART, 2, 16)])
def test_each_run_adds_a_fair_round_however_short_its_budget(
    tmp_path, timed_machine, spaces, room_bytes, rounds, pairs
):
    duel(timed_machine(), spaces, tmp_path, room_bytes)
    edit_duel_lines(tmp_path, list.clear)
    turns = []

    def machine_of(run):
        """Each run's device starts at a speed of its own, and slows at a rate of its own."""
        return timed_machine(
            drift=lambda samples: run + samples / 100 / run, by_routing=lambda _, turn: turns.append(turn) or 1
        )

    for run in range(1, rounds):
        with pytest.raises(OutOfTimeError):
            duel(machine_of(run), spaces, tmp_path, room_bytes, end_s=1)
    gains = duel(machine_of(rounds), spaces, tmp_path, room_bytes, end_s=1).gains
    assert [gains[tokens].ratio for tokens in SIZES] == pytest.approx([1.25] * 3, rel=0.002)
    assert (len(turns), len(set(turns))) == (2 * len(SIZES) * pairs, pairs), "no routing is timed twice"


def test_no_worker_starts_between_the_two_samples_of_a_resumed_pair(tmp_path, timed_machine, spaces):
    duel(timed_machine(), spaces, tmp_path, TOGETHER)
    edit_duel_lines(tmp_path, list.pop)
    machine = timed_machine(drift=lambda _: alive.append(len(machine.alive)) or 1)
    alive = []
    duel(machine, spaces, tmp_path, TOGETHER)
    assert alive == [2] * 64


@pytest.mark.parametrize("kept", [(32, 24), (20, 20), (0, 0)], ids=["unpaired", "within a round", "empty"])
def test_only_the_size_whose_line_was_edited_is_timed_again(tmp_path, timed_machine, spaces, kept):
    def shorten(lines):
        for trial, count in zip(lines[0]["trials"], kept, strict=True):
            del trial["samples_us"][count:]

    before = duel(timed_machine(), spaces, tmp_path, TOGETHER)
    edit_duel_lines(tmp_path, shorten)
    machine = timed_machine()
    assert (duel(machine, spaces, tmp_path, TOGETHER), machine.samples) == (before, 64)

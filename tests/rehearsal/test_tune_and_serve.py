"""The main job with our Triton kernels: `tune`, stopped and resumed, then `verify`, `show` and `TunedMoE`."""

import json
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from moe_autotune import TacticCache
from moe_autotune.cache.selection import CacheSet
from moe_autotune.core.environment import Environment
from moe_autotune.core.errors import StaleCacheError
from moe_autotune.tuning.journal import Journal
from tests.rehearsal.log import clean_log
from tests.rehearsal.scenario import (
    NAME,
    ONE_GPU,
    check_serving,
    command_record,
    failed_trials,
    job_flags,
    tune_arguments,
)
from tests.support import H100, is_running, parse_page, run_cli, wait_until

pytestmark = [pytest.mark.rehearsal, pytest.mark.usefixtures("stand_in_log")]


def journal_lines(folder):
    return [line for path in folder.glob("*.jsonl") for line in path.read_text().splitlines()]


def interrupt(arguments, folder, trials):
    """Press Ctrl-C once the journal holds that many trials."""
    command = sys.executable, "-m", "moe_autotune", *arguments
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
    ) as tuner:
        wait_until(lambda: len(journal_lines(folder)) >= trials or tuner.poll() is not None, limit_s=600)
        workers = [child.pid for child in psutil.Process(tuner.pid).children()] if tuner.poll() is None else []
        tuner.send_signal(signal.SIGINT)
        screen, _ = tuner.communicate(timeout=120)
    return SimpleNamespace(status=tuner.returncode, screen=screen, workers=workers, lines=journal_lines(folder))


def tune(arguments, folder, **variables):
    with clean_log(folder) as log:
        record = command_record(*arguments, **variables)
    return SimpleNamespace(folder=folder, record=record, cache=TacticCache.load(record["cache"]), log=log)


@pytest.fixture(scope="module")
def bf16(tmp_path_factory):
    """On two GPUs, stopped part of the way and run again."""
    folder = tmp_path_factory.mktemp("bf16")
    arguments = tune_arguments("triton", "bf16", 2, folder)
    with clean_log(folder):
        stopped = interrupt(arguments, folder, trials=8)
    return SimpleNamespace(stopped=stopped, **vars(tune(arguments, folder)))


@pytest.fixture(scope="module")
def fp8_block(tmp_path_factory):
    """On one GPU."""
    folder = tmp_path_factory.mktemp("fp8_block")
    return tune(tune_arguments("triton", "fp8_block", 2, folder), folder, **ONE_GPU)


@pytest.fixture(params=["bf16", "fp8_block"])
def tuned(request):
    return request.getfixturevalue(request.param)


def test_every_bucket_is_searched_and_no_tactic_fails(tuned):
    result = tuned.cache.backends["triton"]
    assert result.buckets == (1, 2)
    assert failed_trials(result) == []
    assert all(0 < winner.latency_us <= winner.default_latency_us for winner in result.winners)
    assert all(0 < winner.peak_bytes <= winner.workspace_bytes for winner in result.winners)
    keys = [json.loads(line)["key"] for line in journal_lines(tuned.folder)]
    for tokens in result.buckets:
        assert sum(key["step"] == "screen" and key["tokens"] == [tokens] for key in keys) > 4


def test_each_gpu_has_one_probe_and_one_timing_worker_and_no_other_context(bf16, fp8_block):
    for tuned, gpus in ((bf16, ["0", "1"]), (fp8_block, ["0"])):
        contexts = tuned.log.entries("context")
        timing_pids = {entry.pid for entry in tuned.log.entries("load")}
        assert sorted(entry.detail for entry in contexts if entry.pid in timing_pids) == gpus
        assert sorted(entry.detail for entry in contexts if entry.pid not in timing_pids) == gpus


def test_an_interrupt_ends_every_worker_and_loses_no_trial(bf16):
    stopped = bf16.stopped
    assert stopped.status == 130, stopped.screen
    assert "Traceback" not in stopped.screen
    assert stopped.workers and not any(map(is_running, stopped.workers))
    assert bf16.record["trials_reused"] >= 8 - 2, "all but the two devices' checks of their defaults"
    assert 0 < bf16.record["trials_run"] == len(journal_lines(bf16.folder)) - len(stopped.lines)


@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"])
def test_the_layer_serves_eagerly_and_from_graphs(tuned, device):
    check_serving(tuned.cache, device)


def test_verify_accepts_the_cache_here_and_finds_it_stale_on_a_real_h100(bf16):
    arguments = "verify", bf16.folder, *job_flags(), "--max-num-batched-tokens=2"
    here, on_h100 = run_cli(*arguments), run_cli(*arguments, "--gpu=H100")
    assert here.exit_code == 0, here.stdout
    assert on_h100.exit_code == 1 and f"tuned for {NAME}, but here it is {H100.name}" in on_h100.stdout


def test_the_cache_and_its_reports_name_the_stand_in(bf16, tmp_path):
    assert bf16.record["device"] == bf16.cache.environment.device.name == NAME
    assert NAME in run_cli("show", bf16.folder, "--html", tmp_path).stdout
    assert NAME in parse_page(tmp_path / "report.html")[1]


def test_a_real_h100_takes_neither_the_cache_nor_the_journal(bf16, tmp_path):
    problem, here = bf16.cache.problem, bf16.cache.environment
    real = Environment(H100, here.versions)
    with pytest.raises(StaleCacheError, match=NAME):
        CacheSet.load(bf16.folder).find(problem, real)

    lines = journal_lines(bf16.folder)
    key = json.loads(lines[0])["key"]
    for environment, is_reused in ((here, True), (real, False)):
        Journal(tmp_path, problem, environment).path.write_text("\n".join(lines))  # even under its own file name
        assert bool(Journal(tmp_path, problem, environment).find(key)) == is_reused

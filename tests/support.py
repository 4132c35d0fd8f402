"""What tests in several folders need."""

import functools
import inspect
import time
from html.parser import HTMLParser

import psutil
import pytest
from click.testing import CliRunner

from moe_autotune.backends import make_space
from moe_autotune.cache import BackendResult, TacticCache, Winner
from moe_autotune.cli.main import cli
from moe_autotune.core.buckets import bucket_ladder
from moe_autotune.core.device import Device
from moe_autotune.core.environment import Environment
from moe_autotune.core.problem import Problem
from moe_autotune.core.units import GIB
from moe_autotune.core.versions import installed_versions
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.planning.fit.buckets import plan_buckets
from moe_autotune.tuning.settings import Settings
from moe_autotune.tuning.tasks import Task
from moe_autotune.tuning.tuner import Tuner
from moe_autotune.workers.cluster import Cluster, Slot
from moe_autotune.workers.worker import ProcessWorker

TINY = Problem(num_experts=16, top_k=4, hidden_size=64, intermediate_size=32)
TINY_FLAGS = ("--num-experts", "16", "--top-k", "4", "--hidden-size", "64", "--intermediate-size", "32")
DEVICES = ("cpu", pytest.param("cuda", marks=pytest.mark.gpu))
TRITON_BACKENDS = {name: engine.triton_backend for name, engine in ENGINES.items()}

CPU = Device(name="a processor", has_bf16_arithmetic=True)
H100 = Device(name="NVIDIA H100 80GB HBM3", arch=90, sm_count=132, memory_bytes=int(79.18 * GIB))
B200 = Device(name="NVIDIA B200", arch=100, sm_count=148, memory_bytes=int(178.35 * GIB))


def run_cli(*args):
    """Run a command in this process. An exception that would print a traceback fails the test."""
    mixes_streams = "mix_stderr" in inspect.signature(CliRunner).parameters  # before click 8.2
    runner = CliRunner(mix_stderr=False) if mixes_streams else CliRunner()
    return runner.invoke(cli, [str(arg) for arg in args], catch_exceptions=False)


def parse_page(path):
    """The tags of an HTML file, and its text."""
    parser, tags, text = HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), text.append
    parser.feed(path.read_text(encoding="utf-8"))
    return tags, "".join(text)


def wait_until(condition, limit_s=120):
    deadline_s = time.monotonic() + limit_s
    while not (met := condition()) and time.monotonic() < deadline_s:
        time.sleep(0.01)
    return met


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def made_up_cache(problem, device, backend, cap=64, piece_tokens=None, choose=None):
    """A valid cache with invented latencies. `choose(space, tokens)` gives each winner; else the default wins."""
    space = make_space(backend, problem, device)
    winners = tuple(
        Winner(
            tokens=tokens,
            params=(choose(space, tokens) if choose else space.default(tokens)).params,
            latency_us=10.0 + tokens,
            default_params=space.default(tokens).params,
            default_latency_us=20.0 + tokens,
        )
        for tokens in bucket_ladder(cap)
    )
    return TacticCache(
        problem=problem,
        environment=Environment(device, installed_versions()),
        recommended=backend,
        backends={backend: BackendResult(winners=winners, piece_tokens=piece_tokens or cap)},
    )


def _build_after(setup, build):
    setup()
    return build()


def cpu_slot(setup=None, compile_workers=0):
    """A slot of real worker processes on CPU tensors. `setup` is pickled, and runs first in each of them."""

    def make_worker(build, **options):
        return ProcessWorker(functools.partial(_build_after, setup, build) if setup else build, **options)

    return Slot("cpu", make_worker, compile_workers)


def tune_on_cpu(problem, device, backend, folder, cap=8, setup=None, **settings):
    """The path of the cache that the real tuner makes for `device`, with CPU tensors in its place."""
    cluster = Cluster(environment=Environment(device, installed_versions()), slots=(cpu_slot(setup),))
    space = make_space(backend, problem, device)
    task = Task(space, plan_buckets(space, cap, reachable_tokens=2**20, budget_bytes=64 * GIB))
    outcome = Tuner(cluster, folder).run([task], Settings(**settings))
    assert not outcome.dropped, outcome.dropped
    (path,) = outcome.caches
    return path

"""What tests in several folders need."""

import functools

from click.testing import CliRunner

from moe_autotune.backends import make_space
from moe_autotune.buckets import bucket_ladder
from moe_autotune.cache import BackendResult, TacticCache, Winner
from moe_autotune.cli.main import cli
from moe_autotune.device import Device
from moe_autotune.environment import Environment, installed_versions
from moe_autotune.planning.buckets import plan_buckets
from moe_autotune.tuning.cluster import Cluster, Slot
from moe_autotune.tuning.settings import Settings
from moe_autotune.tuning.tasks import Task
from moe_autotune.tuning.tuner import Tuner
from moe_autotune.tuning.worker import ProcessWorker
from moe_autotune.units import GIB

H100 = Device(name="NVIDIA H100 80GB HBM3", arch=90, sm_count=132, memory_bytes=int(79.18 * GIB))
B200 = Device(name="NVIDIA B200", arch=100, sm_count=148, memory_bytes=int(178.35 * GIB))


def run_cli(*args):
    """Run a command in this process. An exception that would print a traceback fails the test."""
    return CliRunner().invoke(cli, [str(arg) for arg in args], catch_exceptions=False)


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

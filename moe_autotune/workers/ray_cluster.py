"""A cluster on Ray. An actor holds each device and starts the same disposable workers as a local run does."""

import contextlib
import functools
import logging
import os
import secrets
import socket
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from moe_autotune.core.errors import InputError, MoeAutotuneError
from moe_autotune.core.requirements import require
from moe_autotune.core.values import shown
from moe_autotune.measure.trial import Failure, WorkerError
from moe_autotune.workers.cluster import Cluster, Slot, probe_cluster
from moe_autotune.workers.worker import ProcessWorker, WorkerClosedError

_CONNECT_S, _ACTOR_START_S = 10, 180
_CALLS_AT_ONCE = 64  # a meter and its compilers, with room for the calls that close them


class DeviceActor:
    """Holds one device. It runs no kernel itself, so that no tactic can kill it."""

    def __init__(self) -> None:
        self._workers: dict[str, ProcessWorker] = {}

    def open(self, name: str, build: Callable[[], object], unset: tuple[str, ...]) -> None:
        self._workers[name] = ProcessWorker(build, unset=unset)

    def use(self, name: str, action: str, *args: Any, **options: Any) -> tuple[Failure | None, Any]:
        """A failure and its reason, or None and the answer. Ray would wrap an exception in a class of its own."""
        try:
            return None, getattr(self._workers[name], action)(*args, **options)
        except WorkerError as error:
            return error.failure, error.reason
        except WorkerClosedError:
            return Failure.ERROR, "closed"


class RayWorker:
    """A `Worker` whose process is a child of a `DeviceActor`."""

    def __init__(self, actor: Any, build: Callable[[], object], *, unset: tuple[str, ...] = ()) -> None:
        self._actor, self._name, self._closed = actor, secrets.token_hex(8), False
        _fetch(actor.open.remote(self._name, build, unset))

    def start(self) -> None:
        self._use("start")

    def call(self, method: str, *args: Any, limit_s: float | None = None) -> Any:
        return self._use("call", method, *args, limit_s=limit_s)

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(MoeAutotuneError):  # its actor is lost, and it has died with it
            _fetch(self._actor.use.remote(self._name, "close"))

    def _use(self, action: str, *args: Any, **options: Any) -> Any:
        failure, answer = _fetch(self._actor.use.remote(self._name, action, *args, **options))
        if self._closed:
            raise WorkerClosedError
        if failure:
            raise WorkerError(failure, answer)
        return answer


@contextlib.contextmanager
def ray_cluster(address: str, device_kind: str | None) -> Iterator[Cluster]:
    """Every free GPU of a running Ray cluster; for the CPU, each of its nodes."""
    _connect(address.strip())
    import ray

    try:
        gpu_count = 0 if device_kind == "cpu" else int(ray.available_resources().get("GPU", 0))
        if not gpu_count and (device_kind == "cuda" or (not device_kind and ray.cluster_resources().get("GPU"))):
            raise InputError(f"The Ray cluster at {address} has no free GPU. Free one, or pass --device cpu.")
        with_options = ray.remote(DeviceActor).options
        placements = [{"num_gpus": 1, "num_cpus": 0}] * gpu_count or _whole_nodes()
        actors = [with_options(max_concurrency=_CALLS_AT_ONCE, **placement).remote() for placement in placements]
        # Ray shows each actor only its own GPU.
        cluster = probe_cluster([Slot("cuda:0" if gpu_count else "cpu", _worker_maker(actor)) for actor in actors])
        on_cpu = () if gpu_count or device_kind else ("The Ray cluster has no GPU, so this tunes its CPUs' tactics.",)
        yield replace(cluster, notes=cluster.notes + on_cpu)
    finally:
        ray.shutdown()


def _connect(address: str) -> None:
    if address != "auto":  # Ray itself would keep trying a wrong address for many minutes
        host, _, port = address.removeprefix("ray://").rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port[:6]) < 2**16):
            raise InputError(f"--ray-address is {shown(address)}; it must be HOST:PORT, or auto.")
        try:
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_S).close()
        except (OSError, UnicodeError) as error:
            raise InputError(f"Cannot reach Ray at {address}: {error}. Start it with `ray start --head`.") from None
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise InputError("--ray-address needs Ray, here and on each node: pip install ray") from None
    require("ray")
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(f"Cannot join Ray at {address}: {' '.join(str(error).split())[:300]}") from None


def _whole_nodes() -> list[dict[str, Any]]:
    """One actor on each node, with all of its cores: two on one node would disturb each other's timings."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if not nodes:
        raise InputError("The Ray cluster has no node with a CPU to offer. Start one with --num-cpus.")
    return [
        {
            "num_cpus": node["Resources"]["CPU"],
            "scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], False),
        }
        for node in nodes
    ]


def _worker_maker(actor: Any) -> Callable[..., RayWorker]:
    _fetch(actor.__ray_ready__.remote(), _ACTOR_START_S)
    return functools.partial(RayWorker, actor)


def _fetch(reference: Any, limit_s: float | None = None) -> Any:
    import ray

    try:
        return ray.get(reference, timeout=limit_s)
    except ray.exceptions.GetTimeoutError:
        raise MoeAutotuneError(f"Ray started no worker in {limit_s} s. Is another job holding its devices?") from None
    except ray.exceptions.RayError as error:
        cause = str(error).strip().rpartition("\n")[2][:300]
        raise MoeAutotuneError(
            f"Lost a Ray worker: {cause} Each node needs this release of moe-autotune. The same command resumes."
        ) from None

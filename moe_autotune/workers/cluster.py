"""The devices that a run tunes on. They are all alike, so that one result serves every rank."""

import contextlib
import functools
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch

from moe_autotune.core.device import Device
from moe_autotune.core.environment import Environment, current_environment
from moe_autotune.core.errors import InputError, MoeAutotuneError
from moe_autotune.core.units import format_bytes
from moe_autotune.core.versions import installed_versions
from moe_autotune.measure.trial import WorkerError
from moe_autotune.workers.machine_limits import free_host_bytes, usable_cores
from moe_autotune.workers.worker import ProcessWorker, Worker

_MOST_COMPILE_WORKERS = 12  # per device
_IDLE_SHARE = 0.8  # a device with less than this share of the freest one's memory is taken to be in use


@dataclass(frozen=True)
class Slot:
    """One device, and the way to start workers beside it."""

    device: str  # as torch names it in those workers
    make_worker: Callable[..., Worker] = ProcessWorker
    compile_workers: int = 0


@dataclass(frozen=True, kw_only=True)
class Cluster:
    environment: Environment
    slots: tuple[Slot, ...]
    free_bytes: int | None = None  # the least over the slots
    cpu_threads: int = 0  # said of CPUs only
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Reading:
    """What a probe found."""

    environment: Environment
    free_bytes: int | None
    host: str
    cores: int
    cpu_threads: int


class Probe:
    def __init__(self, device: str) -> None:
        self._device = device

    def read(self) -> Reading:
        on_cpu = self._device == "cpu"
        return Reading(
            environment=current_environment(self._device),
            free_bytes=free_host_bytes() if on_cpu else torch.cuda.mem_get_info(self._device)[0],
            host=socket.gethostname(),
            cores=usable_cores(),
            cpu_threads=torch.get_num_threads() if on_cpu else 0,
        )


def local_cluster(device_kind: str | None) -> Cluster:
    """Every visible GPU, or the CPU. With no kind given, the GPUs if there are any."""
    count = 0 if device_kind == "cpu" or not torch.version.cuda else torch.cuda.device_count()
    if count:
        return probe_cluster([Slot(f"cuda:{index}") for index in range(count)])
    if device_kind == "cuda":
        cause = "no CUDA device is visible" if torch.version.cuda else f"torch {torch.__version__} has no CUDA support"
        raise InputError(f"Cannot tune on cuda: {cause}. Run this on the GPU machine, or pass --device cpu.")
    cluster = gather([Slot("cpu")], [Probe("cpu").read()])
    note = "No CUDA device was found, so this tunes the CPU's tactics. The results are valid for this CPU only."
    return cluster if device_kind else replace(cluster, notes=(note,))


def preset_cluster(gpu: Device) -> Cluster:
    """An idle GPU of that kind with this machine's libraries, to plan for. Nothing can run on it."""
    return Cluster(environment=Environment(gpu, installed_versions()), slots=(), free_bytes=gpu.memory_bytes)


def compiling_slot() -> Slot:
    """This machine, when it only compiles."""
    return Slot("cpu", compile_workers=min(usable_cores(), _MOST_COMPILE_WORKERS))


def probe_cluster(slots: Sequence[Slot]) -> Cluster:
    """Probe each slot from a worker, so that this process never takes GPU memory for a CUDA context."""
    with ThreadPoolExecutor(len(slots)) as threads:
        return gather(slots, list(threads.map(_probe, slots)))


def gather(slots: Sequence[Slot], readings: Sequence[Reading | WorkerError]) -> Cluster:
    """The slots that are like the first working one and not in use."""
    working = [reading for reading in readings if isinstance(reading, Reading)]
    if not working:
        raise MoeAutotuneError(f"Cannot use {slots[0].device}: {readings[0]}. Check the driver and the torch build.")
    first = working[0]
    most_free_bytes = max(r.free_bytes or 0 for r in working if r.environment == first.environment)
    kept, notes = [], []
    for slot, reading in zip(slots, readings, strict=True):
        if isinstance(reading, WorkerError):
            notes.append(f"Leaving out {slot.device}: {reading}.")
        elif (reading.environment, reading.cpu_threads) != (first.environment, first.cpu_threads):
            notes.append(f"Leaving out {slot.device} on {reading.host}: its device or libraries differ from the first.")
        elif slot.device != "cpu" and (free_bytes := reading.free_bytes or 0) < _IDLE_SHARE * most_free_bytes:
            notes.append(f"Leaving out {slot.device} on {reading.host}: in use, with {format_bytes(free_bytes)} free.")
        else:
            kept.append((slot, reading))
    neighbours = Counter(reading.host for _, reading in kept)
    return Cluster(
        environment=first.environment,
        slots=tuple(_with_compilers(slot, reading.cores // neighbours[reading.host]) for slot, reading in kept),
        free_bytes=min((reading.free_bytes for _, reading in kept if reading.free_bytes is not None), default=None),
        cpu_threads=first.cpu_threads,
        notes=tuple(notes),
    )


def _with_compilers(slot: Slot, cores: int) -> Slot:
    if slot.device == "cpu":
        return slot
    spare_cores = max(cores - 1, 1)  # one is left to the worker that times
    return replace(slot, compile_workers=min(spare_cores, _MOST_COMPILE_WORKERS))


def _probe(slot: Slot) -> Reading | WorkerError:
    with contextlib.closing(slot.make_worker(functools.partial(Probe, slot.device))) as worker:
        try:
            return worker.call("read", limit_s=300)
        except WorkerError as error:
            return error

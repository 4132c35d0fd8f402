import dataclasses
import os

import pytest

from moe_autotune import MoeAutotuneError
from moe_autotune.core.environment import Environment
from moe_autotune.core.units import GIB
from moe_autotune.measure.trial import Failure, WorkerError
from moe_autotune.workers.cluster import Reading, Slot, gather, probe_cluster
from moe_autotune.workers.machine_limits import free_host_bytes, usable_cores
from tests.support import B200, H100

IDLE = Reading(Environment(H100, {}), free_bytes=78 * GIB, host="a", cores=16, cpu_threads=0)
BROKEN = WorkerError(Failure.ERROR, "uncorrectable ECC error")


def test_only_alike_idle_and_working_gpus_are_used():
    readings = [
        BROKEN,
        IDLE,
        dataclasses.replace(IDLE, free_bytes=4 * GIB),
        dataclasses.replace(IDLE, environment=Environment(B200, {}), free_bytes=170 * GIB),
        dataclasses.replace(IDLE, free_bytes=77 * GIB),
    ]
    cluster = gather([Slot(f"cuda:{index}") for index in range(5)], readings)
    assert [(slot.device, slot.compile_workers) for slot in cluster.slots] == [("cuda:1", 7), ("cuda:4", 7)]
    assert cluster.free_bytes == 77 * GIB
    assert [word in note for word, note in zip(("ECC", "in use", "differ"), cluster.notes, strict=True)] == [True] * 3


def test_no_working_device_is_an_error_that_gives_the_cause():
    with pytest.raises(MoeAutotuneError, match=r"cuda:0.*ECC"):
        gather([Slot("cuda:0")], [BROKEN])


def test_a_device_is_probed_from_a_worker():
    cluster = probe_cluster([Slot("cpu")])
    assert cluster.environment.device.kind == "cpu"
    assert cluster.cpu_threads >= 1


def test_a_containers_limits_count(tmp_path):
    (tmp_path / "cpu.max").write_text("max 100000")
    (tmp_path / "memory.max").write_text("max")
    assert usable_cores(tmp_path) == len(os.sched_getaffinity(0))
    (tmp_path / "cpu.max").write_text("50000 100000")
    (tmp_path / "memory.max").write_text("4096")
    assert (usable_cores(tmp_path), free_host_bytes(tmp_path)) == (1, 4096)

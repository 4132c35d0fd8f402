import contextlib
import functools

import pytest
import torch

from moe_autotune.backends import make_space
from moe_autotune.core.units import MIB
from moe_autotune.measure.meter import Meter, Workload
from moe_autotune.measure.peak_memory import peak_bytes
from moe_autotune.measure.routing import Routing
from moe_autotune.workers.worker import ProcessWorker
from tests.support import CPU, DEVICES, TINY


@pytest.mark.parametrize("device", DEVICES)
def test_persistent_buffers_count_and_one_off_temporaries_do_not(device):
    kept = []

    def call():
        if not kept:
            torch.empty(64 * MIB, dtype=torch.uint8, device=device)  # a compiler's
            kept.append(torch.empty(4 * MIB, dtype=torch.uint8, device=device))
        torch.empty(MIB, dtype=torch.uint8, device=device)

    assert peak_bytes(call, torch.device(device)) == 5 * MIB


def test_on_a_gpu_the_counter_is_reset_after_the_warm_up_and_nothing_is_freed(monkeypatch):
    order = []
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda device: order.append("read") or {})
    for name in ("reset_peak_memory_stats", "synchronize", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: order.append(name))
    peak_bytes(lambda: order.append("call"), torch.device("cuda"))
    assert order == ["read", "call", "reset_peak_memory_stats", "call", "synchronize", "read"]


def test_three_cold_starts_give_one_figure_within_the_estimate():
    space, figures = make_space("cpu", TINY, CPU), set()
    for _ in range(3):
        with contextlib.closing(
            ProcessWorker(functools.partial(Meter, Workload(space, 64, Routing(), 0), "cpu"))
        ) as worker:
            figures.add(tuple(worker.call("verify", tactic, (33, 64)) for tactic in space.listing(64)))
    (figure,) = figures
    assert sum(space.buffer_bytes(64)) < min(figure) <= max(figure) <= space.workspace_bytes(64)

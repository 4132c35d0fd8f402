import contextlib

import pytest

from moe_autotune import api
from moe_autotune.cli import tune as tune_command
from moe_autotune.measure.roofline import Work


@pytest.fixture(autouse=True)
def _without_slow_parts(monkeypatch):
    """Routing real sizes for the roofline, and importing FlashInfer for a store that no test here reads."""
    monkeypatch.setattr("moe_autotune.tuning.device_tuner.layer_work", lambda *_: Work(1, 1))
    monkeypatch.setattr("moe_autotune.export.flashinfer_export._own_store", lambda *_: None)


@pytest.fixture
def on_machine(monkeypatch):
    """Has the command and the Python function tune on that machine."""

    def install(machine):
        monkeypatch.setattr(tune_command, "open_cluster", lambda *_: contextlib.nullcontext(machine.cluster))
        monkeypatch.setattr(api, "open_cluster", lambda *_: contextlib.nullcontext(machine.cluster))

    return install

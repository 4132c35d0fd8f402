import contextlib

import pytest

from moe_autotune import api
from moe_autotune.cli import tune as tune_command
from tests.advice.machine import without_slow_parts


@pytest.fixture(autouse=True)
def _without_slow_parts():
    with without_slow_parts():
        yield


@pytest.fixture
def on_machine(monkeypatch):
    """Has the command and the Python function tune on that machine."""

    def install(machine):
        monkeypatch.setattr(tune_command, "open_cluster", lambda *_: contextlib.nullcontext(machine.cluster))
        monkeypatch.setattr(api, "open_cluster", lambda *_: contextlib.nullcontext(machine.cluster))

    return install

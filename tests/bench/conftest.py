import json
import os
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest

from moe_autotune.bench import commands, process, run, server
from moe_autotune.core.files import write_atomically
from tests.support import H100, is_running, run_cli

FAKE = Path(__file__).with_name("fake_engine.py")
MODEL = "Qwen/Qwen3-30B-A3B-FP8"
SERVE = ("vllm", "serve", MODEL)
ONE_LOAD = ("--concurrency=4", "--rounds=2")
ONE_ROUND = ("--concurrency=1", "--rounds=1")


class FakeEngine:
    """`vllm serve` and its client are the fake ones."""

    def __init__(self, folder):
        self.tuned, self.scratch = folder / "tuned", folder / "scratch"
        self.script, self._events = folder / "script.json", folder / "events"
        self.scratch.mkdir()
        self._events.touch()
        self.behave()
        program, package = folder / "bin" / "vllm", folder / "python" / "vllm"
        program.parent.mkdir()
        program.write_text(f'#!/bin/sh\nexec {sys.executable} -S {FAKE} "$@"\n')
        self.python = program.with_name("bare-python")  # which starts sooner
        self.python.write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
        for path in (program, self.python):
            path.chmod(0o755)
        (package / "entrypoints" / "cli").mkdir(parents=True)
        (package / "__init__.py").touch()
        (package / "entrypoints" / "cli" / "main.py").symlink_to(FAKE)
        self.variables = {
            "PATH": f"{program.parent}:{os.environ['PATH']}",
            "PYTHONPATH": ":".join(filter(None, [str(package.parent), os.environ.get("PYTHONPATH")])),
            "FAKE_SCRIPT": str(self.script),
            "FAKE_EVENTS": str(self._events),
            "CUDA_VISIBLE_DEVICES": "0,1",
        }

    def behave(self, **parts):
        write_atomically(self.script, json.dumps(parts))

    def bench(self, *arguments):
        return run_cli("bench", self.tuned, *arguments)

    def events(self, kind=None):
        events = map(json.loads, self._events.read_text().splitlines())
        return [event for event in events if kind in (None, event["kind"])]

    @property
    def started(self):
        return [event["name"] for event in self.events("server")]

    @property
    def leftovers(self):
        """Processes, and scratch files."""
        return [event for event in self.events() if is_running(event["pid"])] + list(self.scratch.iterdir())

    @property
    def stored_text(self):
        return "".join(path.read_text() for path in self.tuned.rglob("*") if path.is_file())


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """Whatever a test does, nothing may be left of its servers."""
    fake = FakeEngine(tmp_path)
    for name, value in fake.variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(run, "TemporaryDirectory", partial(TemporaryDirectory, dir=fake.scratch))
    monkeypatch.setattr(run, "query_gpu", lambda entry: (H100, H100.memory_bytes))
    monkeypatch.setattr(commands, "sys", SimpleNamespace(executable=str(fake.python)))
    monkeypatch.setattr(process, "GRACE_S", 0.2)
    monkeypatch.setattr(server, "_DYING_S", 0.3)
    yield fake
    assert not fake.leftovers

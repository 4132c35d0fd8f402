"""What the plugin says where it cannot work with the installed engine."""

import logging

import pytest

from moe_autotune.core.variables import CACHE_VARIABLE, ENTRIES_VARIABLE, KERNELS_VARIABLE, WORKSPACE_VARIABLE
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.plugin import start
from moe_autotune.engines.plugin.seams import ChangedEngineError, why_unusable
from moe_autotune.engines.releases import Releases
from tests.engines.plugin_layers import declared_entry_point

GROUPS = {"vllm": "vllm.general_plugins", "sglang": "sglang.srt.plugins"}
CHANGED = ChangedEngineError("apply takes mask")


def install(monkeypatch, version):
    monkeypatch.setattr(Releases, "installed", lambda releases: releases.named(version, "installed"))


@pytest.mark.parametrize(
    ("engine", "version", "variable"),
    [
        *(("vllm", "0.29.0", name) for name in (WORKSPACE_VARIABLE, CACHE_VARIABLE, KERNELS_VARIABLE)),
        ("vllm", "0.20.2", ENTRIES_VARIABLE),
        ("sglang", "0.5.22", WORKSPACE_VARIABLE),
    ],
)
def test_on_an_older_release_it_says_so_and_enters_nothing(monkeypatch, engine, version, variable):
    handler, lines = logging.Handler(), []
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger(f"{engine}.moe_autotune"), "handlers", [handler])
    monkeypatch.setenv(variable, "auto")
    for name in ("preload_entries", "_install"):
        monkeypatch.setattr(start, name, lambda *_: pytest.fail("it entered the engine"))
    install(monkeypatch, version)
    declared_entry_point(GROUPS[engine]).load()()
    assert [("too old" in line, version in line) for line in lines] == [(True, True)]


@pytest.mark.parametrize(
    ("version", "error", "ending"),
    [
        ("0.29.0", CHANGED, "vLLM 0.29.0 is too old (apply takes mask). Upgrade it"),
        ("0.30.0", CHANGED, "It may be patched, or have other libraries"),
        ("9.0.0", CHANGED, "(apply takes mask). Upgrade moe-autotune"),
        ("9.0.0", ImportError("gone", name="vllm.moved"), "(gone). Upgrade moe-autotune"),
        (
            "9.0.0",
            ImportError("gone", name="cutlass.cute"),
            "of cutlass (gone). Install the libraries that it asks for",
        ),
    ],
)
def test_only_a_newer_engine_that_has_changed_calls_for_upgrading_us(monkeypatch, version, error, ending):
    install(monkeypatch, version)
    assert why_unusable(ENGINES["vllm"], error).endswith(ending)

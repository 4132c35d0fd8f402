"""FlashInfer's real tuner over an operator that only takes time: driving it, and giving a server our choices."""

import json
import logging
import subprocess
import sys
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch

from moe_autotune.core.variables import ENTRIES_VARIABLE
from moe_autotune.engines.layer.space import CLASS, write_choice
from moe_autotune.export.exporter import exporters_for
from tests.engines.plugin_layers import declared_entry_point
from tests.support import B200, TINY, made_up_cache

with warnings.catch_warnings(record=True):  # its kernels warn of deprecations, whatever the filters
    autotuner = pytest.importorskip("flashinfer.autotuner")

BACKEND = "vllm_layer_flashinfer_trtllm"
TIMES = {(8, 0): 3.0, (8, 1): 1.0, (16, 0): 2.0, -1: 4.0}
BUCKETS = (1, 2, 4)


class Operator(autotuner.TunableRunner):
    def get_valid_tactics(self, inputs, profile):
        return [[8, 0], [8, 1], [16, 0]]

    def forward(self, inputs, tactic=-1, do_preparation=False, **_):
        return tactic


class Library:
    """One process's FlashInfer, with a GPU's name and made-up times."""

    def __init__(self):
        spec = autotuner.DynamicTensorSpec((0,), (0,), BUCKETS, lambda tokens: 1 << (tokens - 1).bit_length())
        self._config = autotuner.TuningConfig(dynamic_tensor_specs=(spec,), use_cold_l2_cache=True, use_cuda_graph=True)
        self._operator = Operator()
        self.timed = []
        self.too_large = ()

    def call(self, tokens, name="flashinfer::moe"):
        return autotuner.AutoTuner.get().choose_one(name, [self._operator], self._config, [torch.zeros(tokens, 8)])[1]

    def start_server(self, *names):
        """Its start-up tuning. Gives the tactics that it then serves for the first operator."""
        self.timed.clear()
        with autotuner.autotune(True, tuning_buckets=BUCKETS, round_up=True):
            for name in names:
                self.call(4, name)
        return [tuple(self.call(tokens, names[0])) for tokens in BUCKETS]

    def profile(self, runner, inputs, tactic, *_, **__):
        if len(inputs[0]) in self.too_large:
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.timed.append(len(inputs[0]))
        return TIMES[tactic if tactic == -1 else tuple(tactic)]


@pytest.fixture
def library(monkeypatch):
    made, tuner_class = Library(), autotuner.AutoTuner
    monkeypatch.setattr(tuner_class, "_instance", None)
    monkeypatch.setattr(tuner_class, "_profile_single_kernel", lambda _, *args, **kw: made.profile(*args, **kw))
    for name in ("choose_one", "load_configs", "clear_cache", "_isolate_legacy_configs"):  # which the plugin replaces
        monkeypatch.setattr(tuner_class, name, getattr(tuner_class, name))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: B200.name)
    yield made
    if hasattr(tuner_class, "_moe_autotune_preload"):
        del tuner_class._moe_autotune_preload


@pytest.fixture
def driver(library):
    from moe_autotune.engines.layer.flashinfer_tuner import FlashInferTuner

    return FlashInferTuner()


def export(driver, library, folder, tokens):
    """Of results in which our winner at that size is not the tuner's."""
    cache = made_up_cache(TINY, B200, BACKEND, cap=tokens)
    survey = driver.tune(lambda: library.call(tokens), tokens)
    params = {CLASS: "any", "moe": write_choice(0, [16, 0])}
    result = cache.backends[BACKEND]
    winners = (
        *result.winners[:-1],
        replace(result.winners[-1], params=params, tuner_entries=json.dumps(survey.entries)),
    )
    cache = replace(cache, backends={BACKEND: replace(result, winners=winners)})
    for name, text in exporters_for("vllm")[BACKEND].tables([cache]).items():
        (folder / name).parent.mkdir()
        (folder / name).write_text(text)
    autotuner.AutoTuner._instance = None  # as in another process


def test_one_bucket_is_tuned_at_a_time_and_any_tactic_can_be_forced(library, driver):
    assert driver.look_up(lambda: library.call(2)).choices == {"moe": "[0,-1]"}
    survey = driver.tune(lambda: library.call(2), 2)
    assert (survey.choices, survey.is_complete, set(library.timed)) == ({"moe": "[0,[8,1]]"}, True, {2})
    assert survey.others["moe"][:3] == ["[0,[8,1]]", "[0,[16,0]]", "[0,[8,0]]"]
    with driver.forced({"moe": "[0,[16,0]]"}):
        assert library.call(2) == (16, 0)
    assert library.call(2) == [8, 1]


def test_a_failed_allocation_costs_one_bucket(library, driver):
    library.too_large = (2,)
    surveys = [driver.tune(lambda tokens=tokens: library.call(tokens), tokens) for tokens in BUCKETS]
    assert [(survey.is_complete, bool(survey.entries)) for survey in surveys] == [
        (True, True),
        (False, False),
        (True, True),
    ]


def test_a_server_takes_our_entries_and_still_tunes_the_rest(library, driver, tmp_path, monkeypatch):
    export(driver, library, tmp_path, tokens=2)
    assert library.start_server("flashinfer::moe") == [(8, 1)] * 3
    autotuner.AutoTuner.get().save_configs(str(own_file := tmp_path / "servers.json"))

    monkeypatch.setenv(ENTRIES_VARIABLE, str(tmp_path))
    declared_entry_point("sglang.srt.plugins").load()()
    autotuner.AutoTuner._instance = None
    assert library.start_server("flashinfer::moe", "flashinfer::gemm") == [(8, 1), (16, 0), (8, 1)]
    assert sorted(library.timed) == sorted([1, 4, *BUCKETS] * 3)

    # vLLM loads what it saved before it had our entries.
    autotuner.AutoTuner.get().clear_cache()
    library.call(1)
    autotuner.AutoTuner.get().load_configs(str(own_file))
    assert library.call(2) == (16, 0)


def test_sglangs_decode_graphs_on_one_gpu_take_our_entries(library, driver, tmp_path, monkeypatch):
    export(driver, library, tmp_path, tokens=2)
    monkeypatch.setenv(ENTRIES_VARIABLE, str(tmp_path))
    declared_entry_point("sglang.srt.plugins").load()()
    store = {"cache_root": tmp_path / "store", "cache_scope": "context"}
    with sys.modules["flashinfer"].autotune_v2(mode="replay", strict_replay=True, **store):  # a miss raises
        assert library.call(2) == (16, 0)


@pytest.mark.parametrize("damage", ["another GPU", "not JSON"])
def test_entries_that_cannot_serve_leave_the_server_to_tune(library, driver, tmp_path, monkeypatch, caplog, damage):
    export(driver, library, tmp_path, tokens=2)
    (path,) = tmp_path.glob("*/*.json")
    path.write_text(path.read_text().replace(B200.name, damage) if damage == "another GPU" else damage)
    monkeypatch.setenv(ENTRIES_VARIABLE, str(tmp_path))
    declared_entry_point("sglang.srt.plugins").load()()
    with mock.patch.object(logging.getLogger("sglang.moe_autotune"), "log") as warning:
        assert library.start_server("flashinfer::moe") == [(8, 1)] * 3
    warning.assert_called_once()


@pytest.mark.parametrize("group", ["vllm.general_plugins", "sglang.srt.plugins"])
def test_the_plugin_waits_for_the_engine_to_import_flashinfer(group, tmp_path):
    (tmp_path / "flashinfer").mkdir()
    tuner = "class AutoTuner:\n    choose_one = load_configs = clear_cache = print\n"
    (tmp_path / "flashinfer" / "__init__.py").write_text("from . import autotuner\n")
    (tmp_path / "flashinfer" / "autotuner.py").write_text(tuner)
    script = (
        f"import os, sys; sys.path.insert(0, {str(tmp_path)!r}); os.environ[{ENTRIES_VARIABLE!r}] = 'x'\n"
        f"from {declared_entry_point(group).module} import register\n"
        "register(); assert not {'flashinfer', 'torch', 'click', 'vllm', 'sglang'} & set(sys.modules)\n"
        "import flashinfer; assert flashinfer.autotuner.AutoTuner.choose_one is not print\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)

"""FlashInfer up to 0.7.4 is refused for block FP8 under EP, from tuning to serving."""

import dataclasses

import pytest

from moe_autotune.backends import make_space
from moe_autotune.core.environment import Environment
from moe_autotune.core.errors import UnavailableError
from moe_autotune.core.versions import installed_versions
from moe_autotune.engines.vllm.plugin import cutlass as vllm_cutlass
from moe_autotune.kernels.synthetic import synthetic_weights
from moe_autotune.runtime import TunedMoE
from tests.engines.test_vllm_plugin import arguments_for, saved
from tests.flashinfer_stand_in import standing_in
from tests.flashinfer_stand_in.layers import BACKEND, cache_for, problem_of
from tests.support import H100, made_up_cache, run_cli

PROBLEM = problem_of("fp8_block", ep_size=2)
OLD = {**installed_versions(), "flashinfer": "0.7.4"}
BACKENDS = pytest.mark.parametrize("backend", [BACKEND, f"vllm_layer_{BACKEND}"])


@BACKENDS
@pytest.mark.parametrize(
    ("problem", "version", "is_refused"),
    [
        (PROBLEM, "0.7.4.post2", True),
        (PROBLEM, "0.6.18", True),
        (PROBLEM, "0.7.6.post1", False),
        (problem_of("fp8_block"), "0.7.4", False),
        (problem_of("fp8", ep_size=2), "0.7.4", False),
    ],
)
def test_it_is_not_tuned_or_compared(backend, problem, version, is_refused):
    reason = make_space(backend, problem, H100).unavailable({**OLD, "flashinfer": version})
    assert f"FlashInfer {version} is unsafe" in reason if is_refused else reason is None


@BACKENDS
def test_earlier_results_are_not_exported(backend, tmp_path):
    cache = dataclasses.replace(made_up_cache(PROBLEM, H100, backend), environment=Environment(H100, OLD))
    result = run_cli("export", saved(tmp_path, cache), "--engine", "vllm", "-o", tmp_path / "out")
    assert result.exit_code == 2 and "0.7.4 is unsafe" in result.stderr
    assert not (tmp_path / "out").exists()


def test_our_layer_does_not_serve_it(monkeypatch):
    monkeypatch.setattr("moe_autotune.backends.flashinfer_cutlass.library.installed_versions", lambda: OLD)
    with standing_in(H100), pytest.raises(UnavailableError, match="is unsafe"):
        TunedMoE(cache_for(PROBLEM), *synthetic_weights(PROBLEM), ep_rank=0)


def test_the_plugin_cuts_no_pieces_for_it(tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_cutlass, "installed_versions", lambda: OLD)
    arguments = arguments_for(problem_of("bf16", ep_size=2), 2000) | {"use_deepseek_fp8_block_scale": True}
    call = vllm_cutlass.TunedCall(lambda **given: given, saved(tmp_path, cache_for(PROBLEM)))
    assert call(**arguments)["input"] is arguments["input"]

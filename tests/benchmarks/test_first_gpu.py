import importlib.util
from pathlib import Path

import pytest

from benchmarks.first_gpu.__main__ import earlier_steps
from benchmarks.first_gpu.vllm_gemms import VllmGemms, load_functions, vllm_folder
from moe_autotune.core.environment import Environment
from moe_autotune.core.errors import InputError
from moe_autotune.core.problem import Problem
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.selftest.run import Report
from moe_autotune.selftest.step import StepResult
from tests.interpreter import interpreted, repair_interpreter
from tests.support import B200, H100

VLLM = importlib.util.find_spec("vllm")


@interpreted
@pytest.mark.skipif(not VLLM, reason="needs vLLM's source")
@pytest.mark.parametrize(
    ("changes", "tokens"), [({}, 1), ({}, 20), ({"precision": "fp8_block", "ep_size": 2}, 20)], ids=str
)
def test_vllms_gemms_run_from_its_source_alone(changes, tokens):
    repair_interpreter()
    problem = Problem(num_experts=8, top_k=2, hidden_size=128, intermediate_size=128, **changes)
    weights, batch = synthetic_weights(problem), synthetic_batch(problem, tokens)
    functions = load_functions(vllm_folder(Path(VLLM.origin).parent), H100)
    out, _ = VllmGemms(functions, problem, weights).run(batch)
    assert mismatch(problem, out, reference_moe(problem, weights, batch)) is None


def test_a_folder_without_vllms_source_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no model_executor"):
        vllm_folder(tmp_path)


def test_results_from_another_gpu_are_neither_resumed_nor_replaced(tmp_path):
    step = StepResult("tests", "passed", "all of them")
    Report(Environment(H100, {"torch": "2.11"}), steps=[step]).save(path := tmp_path / "results.json")
    assert earlier_steps(path, Environment(H100, {"torch": "2.11"})) == {"tests": step}
    with pytest.raises(InputError, match="another GPU"):
        earlier_steps(path, Environment(B200, {"torch": "2.11"}))

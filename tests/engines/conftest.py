import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest


@pytest.fixture(scope="module")
def engine_process():
    """Calls a function in a process of its own, since importing an engine changes torch and the environment.

    Each file gets a new one, because vLLM keeps the GPU that an earlier file made it see. All are forks of one that
    has only imported vLLM, which takes longer than most files' tests.
    """
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs Triton's interpreter; with a GPU, test_engines_on_gpu.py runs the engines themselves")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["vllm.model_executor.layers.fused_moe.experts.triton_moe"])
    with ProcessPoolExecutor(1, context) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


def pytest_configure(config):
    config.addinivalue_line("markers", "every_release: also run on the oldest releases that `tune` works on")

"""`TunedMoE` from threads and on devices other than those that it was made on."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moe_autotune import Problem
from moe_autotune.core.environment import describe_device
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.runtime import TunedMoE
from tests.support import made_up_cache

pytestmark = pytest.mark.gpu

PROBLEM = Problem(num_experts=8, top_k=2, hidden_size=256, intermediate_size=128)


def unsorted_with_tma(space, tokens):
    """Its first launch encodes a descriptor, which needs a context before any kernel has bound one."""
    return space.default(tokens).changed({"sort": False, "up_tma": True})


@pytest.mark.parametrize("index", [0, 1])
def test_a_warm_layer_can_be_a_threads_first_cuda_work(index):
    if index >= torch.cuda.device_count() or describe_device("cuda").arch < 90:
        pytest.skip("needs that many GPUs, with TMA")
    gpu = torch.device("cuda", index)
    weights = synthetic_weights(PROBLEM, gpu)
    layer = TunedMoE(made_up_cache(PROBLEM, describe_device(gpu), "triton", 4, choose=unsorted_with_tma), *weights)
    layer.warm_up()
    batch = synthetic_batch(PROBLEM, 3, gpu)  # a size that has not run, so its descriptor is new
    with ThreadPoolExecutor(1) as thread:
        out, device_after = thread.submit(lambda: (layer(*batch), torch.cuda.current_device())).result()
    assert mismatch(PROBLEM, out, reference_moe(PROBLEM, weights, batch)) is None
    assert device_after == 0

import copy
import dataclasses
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn

from moe_autotune import InputError, Tactic
from moe_autotune.core.environment import describe_device
from moe_autotune.core.errors import UnavailableError
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.runtime import TunedMoE
from moe_autotune.runtime.executor import executor_for
from tests.support import DEVICES, TINY, made_up_cache


def cache_for(device, cap=16, problem=TINY, **options):
    return made_up_cache(problem, describe_device(device), "cpu" if device == "cpu" else "triton", cap, **options)


class Experts(nn.Module):
    def __init__(self, device, seed=0, strided=False):
        super().__init__()
        self.weights = synthetic_weights(TINY, device, seed)
        for name, projection in self.weights._asdict().items():
            # A view that no backend reads in place.
            tensor = projection.weight.repeat_interleave(2, 2)[..., ::2] if strided else projection.weight.clone()
            setattr(self, name, nn.Parameter(tensor))


def is_right(layer, weights):
    batch = synthetic_batch(TINY, 5, weights.down.weight.device)
    return mismatch(TINY, layer(*batch), reference_moe(TINY, weights, batch)) is None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("how", ["assign", "copy", "data"])
def test_the_layer_follows_its_modules_parameters(device, strided, how):
    module = Experts(device, strided=strided)
    layer = TunedMoE(cache_for(device, 1), module.gate_up, module.down)
    for seed in (1, 2):
        other = Experts(device, seed)
        assert not is_right(layer, other.weights)
        if how == "data":
            module.gate_up.data, module.down.data = other.gate_up.data, other.down.data
        else:
            module.load_state_dict(other.state_dict(), assign=how == "assign")
        assert is_right(layer, other.weights)


def test_parameters_that_no_longer_fit_are_refused_until_they_do_and_a_dropped_module_is_no_loss():
    module, other = Experts("cpu", strided=True), Experts("cpu", 1)
    layer = TunedMoE(cache_for("cpu"), module.gate_up, module.down)
    module.load_state_dict({name: tensor.float() for name, tensor in other.state_dict().items()}, assign=True)
    with pytest.raises(InputError, match=r"replaced.*float32"):
        is_right(layer, other.weights)
    module.load_state_dict(other.state_dict(), assign=True)
    del module
    assert is_right(layer, other.weights)


@pytest.mark.parametrize("device", DEVICES)
def test_freed_weights_are_an_error_and_new_ones_can_be_given(device):
    old, new = synthetic_weights(TINY, device), synthetic_weights(TINY, device, seed=1)
    layer = TunedMoE(cache_for(device, 1), *old)
    old.down.weight.untyped_storage().resize_(0)
    for call in (lambda: is_right(layer, new), lambda: layer.set_weights(*old)):
        with pytest.raises(InputError, match="down_weight has been freed"):
            call()
    layer.set_weights(*new)
    assert is_right(layer, new)


@pytest.mark.parametrize("device", DEVICES)
def test_ids_beyond_32_bits_add_nothing(device):
    layer, batch = TunedMoE(cache_for(device, 1), *synthetic_weights(TINY, device)), synthetic_batch(TINY, 1, device)
    ids = torch.tensor([[2**32 + 1, -(2**32) + 2, 2**40, 2**63 - 1]], device=device)
    assert not layer(batch.hidden, ids, batch.topk_weights).any()


def test_two_layers_with_different_caches_take_turns_in_one_workspace():
    first = TunedMoE(cache_for("cpu", 32), *synthetic_weights(TINY))
    second = TunedMoE(cache_for("cpu", 16), *synthetic_weights(TINY, seed=1), workspace=first.workspace[:])
    batch = synthetic_batch(TINY, 16)
    expected = {layer: layer(*batch) for layer in (first, second)}

    def wrong_calls(layer):
        return sum(not torch.equal(layer(*batch), expected[layer]) for _ in range(100))

    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as threads:
            assert list(threads.map(wrong_calls, expected)) == [0, 0]
    finally:
        sys.setswitchinterval(interval_s)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layers: pickle.loads(pickle.dumps(layers))])
def test_a_copy_leaves_the_workspaces_bytes_out_and_still_shares_it(duplicate):
    module, cache = Experts("cpu"), cache_for("cpu", piece_tokens=8192)
    first = TunedMoE(cache, module.gate_up, module.down)
    layers = [first, TunedMoE(cache, module.gate_up, module.down, workspace=first.workspace)]
    assert len(pickle.dumps(first)) < TINY.weight_bytes + 20_000 < len(first.workspace) / 10
    one, two = duplicate(layers)
    assert one.workspace is two.workspace is not first.workspace
    assert is_right(one, module.weights)


def test_native_winners_serve_without_a_c_compiler(monkeypatch):
    def fail():
        raise UnavailableError("there is no C compiler")

    for module in ("backends.cpu.runner", "kernels.cpu.gemms"):
        monkeypatch.setattr(f"moe_autotune.{module}.build_grouped_gemm", fail)
    cache, weights = cache_for("cpu", 7, choose=lambda *_: Tactic("cpu", {"gemm": "native"})), synthetic_weights(TINY)
    with pytest.warns(RuntimeWarning, match="no C compiler"):
        assert is_right(TunedMoE(cache, *weights), weights)
    executor_for.cache_clear()


def test_a_numpy_integer_is_a_rank():
    problem = dataclasses.replace(TINY, ep_size=2, num_local_experts=8)
    cache, weights, batch = cache_for("cpu", problem=problem), synthetic_weights(problem), synthetic_batch(problem, 3)
    assert torch.equal(*(TunedMoE(cache, *weights, ep_rank=rank)(*batch) for rank in (1, numpy.int64(1))))
    with pytest.raises(InputError, match="whole number"):
        TunedMoE(cache, *weights, ep_rank="1")

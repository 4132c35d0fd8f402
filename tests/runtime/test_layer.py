import copy
import dataclasses
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from moe_autotune import CacheError, InputError, StaleCacheError, Tactic
from moe_autotune.backends.cpu.runner import CpuRunner
from moe_autotune.core.environment import Environment, describe_device
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.measure.peak_memory import peak_bytes
from moe_autotune.runtime import TunedMoE
from tests.support import DEVICES, TINY, made_up_cache

WEIGHTS = synthetic_weights(TINY)


def cache_for(problem=TINY, device="cpu", **options):
    return made_up_cache(problem, describe_device(device), "cpu" if device == "cpu" else "triton", **options)


def layer_for(cache=None, **options):
    return TunedMoE(cache or cache_for(), WEIGHTS.gate_up.weight, WEIGHTS.down.weight, **options)


def error_of(layer, batch, weights=WEIGHTS):
    return mismatch(TINY, layer(*batch), reference_moe(TINY, weights, batch))


def stale():
    cache = cache_for()
    versions = {**cache.environment.versions, "torch": "1.0"}
    return dataclasses.replace(cache, environment=Environment(cache.environment.device, versions))


@pytest.mark.parametrize("device", DEVICES)
def test_results_are_right_at_between_and_above_the_buckets(device):
    weights = synthetic_weights(TINY, device)
    layer = TunedMoE(cache_for(device=device), *weights)
    layer.warm_up()
    for tokens in (1, 3, 64, 65, 1000):
        assert error_of(layer, synthetic_batch(TINY, tokens, device), weights) is None
    assert layer(*synthetic_batch(TINY, 0, device)).shape == (0, 64)


def test_each_piece_runs_its_buckets_tactic(monkeypatch):
    ran = []
    monkeypatch.setattr(
        CpuRunner, "run", lambda _, tactic, __, batch, *rest: ran.append((len(batch.hidden), str(tactic)))
    )
    gemms = {1: "loop", 2: "loop", 4: "upcast", 8: "grouped_mm"}
    layer = layer_for(cache_for(cap=8, piece_tokens=20, choose=lambda _, n: Tactic("cpu", {"gemm": gemms[n]})))
    for tokens in (2, 3, 20, 41):
        layer(*synthetic_batch(TINY, tokens))
    assert ran == [(2, "gemm=loop"), (3, "gemm=upcast"), *((n, "gemm=grouped_mm") for n in (20, 13, 14, 14))]


@pytest.mark.parametrize("device", DEVICES)
def test_memory_does_not_grow_with_the_batch_beyond_the_output(device):
    layer = TunedMoE(cache_for(device=device), *synthetic_weights(TINY, device))

    def scratch_bytes(tokens):
        hidden, ids, weights = synthetic_batch(TINY, tokens, device)
        batch = hidden, ids.long(), weights.bfloat16()
        return peak_bytes(lambda: layer(*batch), torch.device(device)) - hidden.nbytes

    assert scratch_bytes(6400) <= scratch_bytes(128) + 4096


def test_the_ranks_partial_sums_add_up_to_the_whole():
    batch, total = synthetic_batch(TINY, 50), 0
    for rank, (first, count) in enumerate([(0, 6), (6, 5), (11, 5)]):
        cache = cache_for(dataclasses.replace(TINY, ep_size=3, num_local_experts=count))
        own = [part.weight[first : first + count] for part in WEIGHTS]
        total += TunedMoE(cache, *own, ep_rank=rank)(*batch).float()
    assert mismatch(TINY, total, reference_moe(TINY, WEIGHTS, batch)) is None
    with pytest.raises(InputError, match="Pass ep_rank"):
        TunedMoE(cache, *own)
    with pytest.raises(InputError, match="are 1 to 2"):
        TunedMoE(cache, *own, ep_rank=0)


def test_layers_share_a_workspace_even_across_threads():
    first = layer_for()
    layers = [first, layer_for(workspace=first.workspace)] * 10
    assert layers[1].workspace is first.workspace
    batches = [synthetic_batch(TINY, 40, seed=seed) for seed in range(20)]
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(error_of, layers, batches)) == {None}
    with pytest.raises(InputError, match="at least"):
        layer_for(workspace=first.workspace[:-1])


def test_strided_inputs_inference_mode_and_copies_work():
    with torch.inference_mode():
        layer = layer_for()
    batch = synthetic_batch(TINY, 20)
    assert error_of(copy.deepcopy(layer), batch.rows(slice(None, None, 2))) is None
    assert layer.state_dict() == {}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile_takes_one_graph_for_every_size(device, backend):
    torch.compiler.reset()
    layer, counter = (
        TunedMoE(cache_for(device=device), *synthetic_weights(TINY, device)),
        CompileCounterWithBackend(backend),
    )
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for tokens in (7, 2, 33, 64, 65, 300):
        batch = synthetic_batch(TINY, tokens, device)
        assert torch.equal(compiled(*batch), layer(*batch))
    assert counter.frame_count == 1


def test_a_backward_pass_fails_rather_than_losing_gradients():
    hidden, ids, weights = synthetic_batch(TINY, 2)
    out = layer_for()(hidden.requires_grad_(), ids, weights)
    with pytest.raises(RuntimeError, match="autograd"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda h, i, w: (h[None], i, w), r"must be \[tokens, 64\]"),
        (lambda h, i, w: (h[:, :32], i, w), r"must be \[tokens, 64\]"),
        (lambda h, i, w: (h, i[:, :2], w), r"both must be \[5, 4\]"),
        (lambda h, i, w: (h.float(), i, w), "takes torch.bfloat16"),
        (lambda h, i, w: (h, w, i), "ids must be int32 or int64"),
        (lambda h, i, w: (h, i.tolist(), w), "must be tensors"),
        (lambda h, i, w: (h, i.to("meta"), w), "must all be on cpu"),
    ],
)
def test_a_wrong_batch_is_rejected(spoil, words):
    with pytest.raises(InputError, match=words):
        layer_for()(*spoil(*synthetic_batch(TINY, 5)))


def test_wrong_weights_are_rejected():
    gate_up, down = (part.weight for part in WEIGHTS)
    for arguments, words in [
        ((cache_for(), gate_up, down.mT), r"down's weight .* must be torch.bfloat16 \[16, 64, 32\]"),
        ((cache_for(), gate_up.float(), down), "gate_up's weight is torch.float32"),
        ((cache_for(), None, down), "must be a tensor"),
        (("tuned/", gate_up, down), "from_folder"),
    ]:
        with pytest.raises(InputError, match=words):
            TunedMoE(*arguments)


def test_a_stale_or_missing_cache_is_an_error_by_default(tmp_path):
    with pytest.raises(StaleCacheError, match=r"torch: tuned for 1\.0, but here it is"):
        layer_for(stale())
    with pytest.raises(CacheError, match="holds no"):
        TunedMoE.from_folder(tmp_path, TINY, *WEIGHTS)
    with pytest.raises(CacheError, match="tuned for cpu, but triton is wanted"):
        layer_for(backend="triton")


@pytest.mark.parametrize("missing", [False, True])
def test_with_fallback_a_whole_model_warns_once_and_runs_the_defaults(tmp_path, missing):
    if not missing:
        stale().save(tmp_path / "old.cache.json")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        layers = [TunedMoE.from_folder(tmp_path, TINY, *WEIGHTS, fallback=True) for _ in range(3)]
    assert [str(warning.message)[:30] for warning in caught] == ["Using untuned default tactics."]
    assert error_of(layers[2], synthetic_batch(TINY, 9)) is None

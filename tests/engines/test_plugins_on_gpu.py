"""The plugins inside the engines' own layers on a GPU, real or stand-in: graphs, threads and the allocator."""

import gc
import importlib.util
import threading

import pytest
import torch

from moe_autotune import Problem
from moe_autotune.core.environment import describe_device
from moe_autotune.core.units import MIB
from moe_autotune.measure.peak_memory import peak_bytes
from tests.engines.contests import kernels_variable
from tests.engines.plugin_layers import SERVERS, in_own_process, on_gpu, same
from tests.rehearsal.log import clean_log

pytestmark = pytest.mark.gpu
each_engine = pytest.mark.parametrize(
    "engine",
    [
        pytest.param(name, marks=pytest.mark.skipif(not importlib.util.find_spec(name), reason=f"needs {name}"))
        for name in SERVERS
    ],
)
needs_hopper = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (9, 0), reason="needs Hopper or later"
)

SMALLEST_PIECES = {"MOE_AUTOTUNE_WORKSPACE": "1KiB"}


def problem_of(precision):
    return Problem(num_experts=8, top_k=2, hidden_size=256, intermediate_size=128, precision=precision, ep_size=2)


def one_of_two(space, tokens):
    """Warm-up runs only the second."""
    return space.default(1 if tokens == 1 else 128)


def replayed(server, tokens):
    """The calls that a graph captures. Raises unless it replays another batch correctly."""
    inputs = [tensor.cuda() for tensor in server.batch(tokens)]
    graph = torch.cuda.CUDAGraph()
    server.calls.clear()
    with torch.cuda.graph(graph):
        out = server.forward(*inputs)
    batch = server.batch(tokens, padding=tokens // 3, seed=5)
    for target, source in zip(inputs, batch, strict=True):
        target.copy_(source)
    graph.replay()
    same(server.mismatch(out, batch), None)
    assert torch.equal(inputs[0].cpu(), batch.hidden)  # a shared expert may read it on another stream
    return server.calls


@each_engine
@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp8_block", marks=needs_hopper)])
@in_own_process
def test_our_kernels_are_loaded_by_warm_up_and_replay_whole_and_in_pieces(engine, precision, tmp_path):
    problem, gpu = problem_of(precision), describe_device("cuda")
    won = kernels_variable(tmp_path, problem, gpu, engine, 128, choose=one_of_two)
    with clean_log(tmp_path), on_gpu(engine, problem, won | SMALLEST_PIECES) as server:
        server.forward(*(tensor.cuda() for tensor in server.batch(384)))
        server.lock()
        same(replayed(server, 1), [("ours", 1)])
        same(replayed(server, 200), [("ours", 128), ("ours", 72)])

        def as_second_micro_batch():
            torch.cuda.set_device(0)
            with torch.cuda.stream(torch.cuda.Stream()):
                served.extend(server.serve(7))

        served = []
        thread = threading.Thread(target=as_second_micro_batch)
        thread.start()
        thread.join()
        same(served, [("ours", 7)])


@pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs sglang")
@in_own_process
def test_torch_compile_traces_sglangs_layer_whole_and_our_kernels_still_serve(tmp_path):
    problem = problem_of("bf16")
    won = kernels_variable(tmp_path, problem, describe_device("cuda"), "sglang", 128, choose=one_of_two)
    with clean_log(tmp_path), on_gpu("sglang", problem, won | SMALLEST_PIECES) as server:
        server.serve(7)
        server.layer.run_moe_core = torch.compile(server.layer.run_moe_core, fullgraph=True, backend="eager")
        same(server.serve(7)[-1], ("ours", 7))


@pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs sglang")
@in_own_process
def test_sglangs_pieces_work_in_place_except_in_a_graph(tmp_path):
    with clean_log(tmp_path), on_gpu("sglang", problem_of("bf16"), SMALLEST_PIECES) as server:
        inputs = [tensor.cuda() for tensor in server.batch(256)]
        eager = server.forward(*inputs)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            captured = server.forward(*inputs)
        same([out.data_ptr() == inputs[0].data_ptr() for out in (eager, captured)], [True, False])


@needs_hopper
@in_own_process
def test_vllms_cutlass_replays_in_pieces(tmp_path):
    options = {"backend": "flashinfer_cutlass"}
    with clean_log(tmp_path), on_gpu("vllm", problem_of("bf16"), SMALLEST_PIECES, **options) as server:
        server.serve(384)
        server.lock()
        same(replayed(server, 200), [("theirs", 128), ("theirs", 72)])


@each_engine
@in_own_process
def test_the_allocators_peak_is_within_the_bound(engine, tmp_path):
    problem, tokens, bound_bytes = problem_of("bf16"), 16384, 8 * MIB
    whole_bytes = {"vllm": 2, "sglang": 0}[engine] * 2 * tokens * problem.hidden_size  # vLLM's two outputs
    whole_bytes += 16 * tokens * problem.top_k  # SGLang makes the ids local
    with clean_log(tmp_path), on_gpu(engine, problem, {"MOE_AUTOTUNE_WORKSPACE": "8MiB"}) as server:
        batch = [tensor.cuda() for tensor in server.batch(tokens)]
        gc.collect()  # or an earlier test's layer might be freed during the measurement
        scratch_bytes = peak_bytes(lambda: server.forward(*batch), server.device) - whole_bytes
    assert bound_bytes / 2 < scratch_bytes <= bound_bytes, scratch_bytes

"""That torch and Triton meet the refusals that docs/developers/architecture.md lists."""

import sys
import threading
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.rehearsal.log import clean_log, recorded_log
from tests.rehearsal.scenario import run

pytestmark = pytest.mark.rehearsal

RELEASE = "del x; torch.cuda.empty_cache(); graph.replay()"


@triton.jit
def fill(pointer, value, SIZE: tl.constexpr):
    tl.store(pointer + tl.arange(0, SIZE), value)


@triton.jit
def clear_tile(descriptor):
    descriptor.store([0, 0, 0], tl.zeros((2, 2, 64), tl.float16))


def vector(size=64, device="cuda"):
    return torch.ones(size, dtype=torch.float16, device=device)


def fill_binary():
    """Compiled for an aligned fp16 pointer, a 32-bit value and a size of 64."""
    return fill[1,](vector(), 3, 64)[1, 1, 1]


def errors_of(code, **variables):
    return run(sys.executable, "-m", __name__, code, **variables).stderr


def test_a_graph_runs_at_replay_and_not_at_capture():
    count = torch.zeros(2, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        count += 1
    assert count.tolist() == [0, 0]
    graph.replay()
    assert count.tolist() == [1, 1]


def test_a_new_thread_computes_values_too():
    sums = []
    thread = threading.Thread(target=lambda: sums.append(vector().sum().item()))
    thread.start()
    thread.join()
    assert sums == [64]


@pytest.mark.parametrize("call", ["x.sum().item()", "x.nonzero()", "torch.cuda.synchronize()", "x @ x"])
def test_waiting_or_starting_cublas_breaks_a_capture(call):
    code = f"x = vector().view(8, 8)\nwith torch.cuda.graph(torch.cuda.CUDAGraph()): {call}"
    assert "during capture" in errors_of(code)


@pytest.mark.parametrize("call", ["x += 1", "launch(x.data_ptr(), 3, 64)"])
def test_a_replay_on_released_memory_faults(call):
    capture = f"with torch.cuda.graph(graph := torch.cuda.CUDAGraph()): {call}"
    replay = "graph.replay(); torch.cuda.synchronize(); print('replayed', file=sys.stderr)"
    errors = errors_of(f"launch = fill_binary(); x = vector(1 << 24)\n{capture}\n{replay}\n{RELEASE}")
    assert "replayed" in errors and "illegal memory" in errors


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        (lambda x: (x, 3, 64), None),
        (lambda x: (x.data_ptr(), 3, 64), None),
        (lambda x: (x[1:], 3, 64), "its pointer"),
        (lambda x: (x.data_ptr() + 2, 3, 64), "its pointer"),
        (lambda x: (x.view(torch.bfloat16), 3, 64), "its pointer"),
        (lambda x: (x, 2**31, 64), "its value"),
        (lambda x: (x, 3, 32), "its SIZE"),
        (lambda x: (vector(device="cpu").data_ptr(), 3, 64), "not its device's"),
        (lambda x: (vector(device="cuda:1").data_ptr(), 3, 64), "not its device's"),
    ],
)
def test_a_launch_is_held_to_its_binary_and_its_device(monkeypatch, arguments, fault):
    faults = []
    monkeypatch.setattr("stand_in.driver.fault", faults.append)  # a real one would outlast the test
    try:
        fill_binary()(*arguments(vector()))
    except OverflowError:  # some releases of Triton's launcher notice that themselves
        faults.append("its value")
    assert [fault in each for each in faults] == ([True] if fault else [])


def test_a_kernel_stays_on_its_device():
    launch = fill_binary()
    with pytest.raises(ValueError, match="cannot be accessed"):
        launch(vector(device="cuda:1"), 3, 64)
    with torch.cuda.device(1), pytest.raises(RuntimeError, match="invalid resource handle"):
        launch(vector(), 3, 64)


def test_a_descriptor_needs_sizes_in_range_but_no_tensor():
    held = vector(4 * 16 * 64)
    base = SimpleNamespace(data_ptr=held.data_ptr, dtype=held.dtype)
    launch = clear_tile[1,](TensorDescriptor(held, [4, 16, 64], [1024, 64, 1], [2, 2, 64]))[1, 1, 1]
    launch(TensorDescriptor(base, [4, 16, 64], [1024, 64, 1], [2, 2, 64]))
    with pytest.raises(RuntimeError, match="invalid argument"):
        launch(TensorDescriptor(base, [4, 1 << 33, 64], [1024, 64, 1], [2, 2, 64]))
    torch.cuda.synchronize()  # the refusal does not stick


def test_processes_share_the_memory():
    held = torch.empty(torch.cuda.mem_get_info()[0] - (1 << 30), dtype=torch.uint8, device="cuda")
    errors = errors_of("vector(1 << 29)")
    del held
    torch.cuda.empty_cache()
    assert "out of memory" in errors


def test_a_graph_that_lacks_work_or_loads_a_kernel_is_logged(tmp_path):
    x, other_stream = vector(), torch.cuda.Stream()
    with recorded_log(tmp_path) as log, torch.cuda.graph(torch.cuda.CUDAGraph()):
        fill[1,](x, 3, 2)
        with torch.cuda.stream(other_stream):
            x += 1
    assert [complaint.partition(":")[0] for complaint in log.complaints()] == ["late load", "uncaptured work"]


def test_a_refusal_that_was_caught_still_fails_a_scenario(tmp_path):
    complaint = pytest.raises(AssertionError, match="cudaMalloc: out of memory")
    with complaint, clean_log(tmp_path), pytest.raises(torch.OutOfMemoryError):
        vector(1 << 40)


if __name__ == "__main__":
    exec(sys.argv[1])
    torch.cuda.synchronize()

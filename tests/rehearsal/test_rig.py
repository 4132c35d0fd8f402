"""That the stand-in is as strict as docs/rehearsal.md says."""

import ctypes
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

pytestmark = pytest.mark.rehearsal


@triton.jit
def square(pointer, SIZE: tl.constexpr):
    pointers = pointer + tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(pointers, tl.dot(tl.load(pointers), tl.load(pointers)).to(tl.float16))


def matrix(device="cuda"):
    return torch.ones(64, 64, dtype=torch.float16, device=device)


def errors_of(code):
    """In a process of its own, since these errors outlast the call."""
    return subprocess.run([sys.executable, __file__, code], capture_output=True, text=True).stderr


def test_a_graph_runs_at_replay_and_not_at_capture():
    count = torch.zeros(2, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        count += 1
    assert count.tolist() == [0, 0]
    graph.replay()
    assert count.tolist() == [1, 1]


@pytest.mark.parametrize("call", ["x.sum().item()", "x.nonzero()", "torch.cuda.synchronize()", "x @ x"])
def test_waiting_or_starting_cublas_breaks_a_capture(call):
    assert "during capture" in errors_of(f"x = matrix()\nwith torch.cuda.graph(torch.cuda.CUDAGraph()): {call}")


def test_a_replay_on_released_memory_faults():
    capture = "x = torch.ones(1 << 23, device='cuda')\nwith torch.cuda.graph(g := torch.cuda.CUDAGraph()): x += 1\n"
    assert "illegal memory" in errors_of(
        capture + "del x; torch.cuda.empty_cache(); g.replay(); torch.cuda.synchronize()"
    )


def test_a_launch_that_breaks_its_binarys_alignment_faults():
    launch = "x = matrix(); square[1,](x, 64)[1, 1, 1](x.flatten()[1:], 64); torch.cuda.synchronize()"
    assert "illegal memory" in errors_of(launch)


def test_processes_share_the_memory():
    held = torch.empty(torch.cuda.mem_get_info()[0] - (1 << 30), dtype=torch.uint8, device="cuda")
    assert "out of memory" in errors_of("torch.empty(1 << 30, dtype=torch.uint8, device='cuda')")
    del held
    torch.cuda.empty_cache()


def test_a_kernel_stays_on_its_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs REHEARSE_GPUS=2")
    binary = square[1,](matrix(), 64)
    with pytest.raises(ValueError, match="cannot be accessed"):
        binary[1, 1, 1](matrix("cuda:1"), 64)
    assert "invalid resource handle" in errors_of(
        "binary = square[1,](matrix(), 64); torch.cuda.set_device(1); binary[1, 1, 1](matrix(), 64)"
    )


def test_shared_memory_has_a_limit():
    function = ctypes.c_void_p(square[1,](matrix(), 64).function)
    cuda = ctypes.CDLL("libcuda.so.1")
    assert cuda.cuLaunchKernel(function, 1, 1, 1, 128, 1, 1, 1 << 20, None, None, None)
    cuda.cudaGetLastError()


if __name__ == "__main__":
    exec(sys.argv[1])

"""The C library's refusals and limits, called directly. Each case is a few lines for a process without torch."""

import sys
import textwrap

import pytest

from tests.rehearsal.log import recorded_log
from tests.rehearsal.scenario import REHEARSE, output_of, run

pytestmark = pytest.mark.rehearsal

PRELUDE = """
from ctypes import *
cuda = CDLL("libcuda.so.1")

def new(call, *arguments):
    handle = c_void_p()
    call(byref(handle), *arguments)
    return handle

def allocate(size_mib):
    return new(cuda.cudaMalloc, c_size_t(size_mib << 20))

def capture():
    stream = new(cuda.cudaStreamCreate)
    cuda.cudaStreamBeginCapture(stream, 0)
    return stream

def graph():
    stream, captured = capture(), c_void_p()
    cuda.cudaMemsetAsync(None, 0, c_size_t(0), stream)
    cuda.cudaStreamEndCapture(stream, byref(captured))
    return captured

def kernel():
    cuda.cudaSetDevice(0)
    return new(cuda.cuModuleGetFunction, new(cuda.cuModuleLoadData, b"empty"), b"name")

def launch(function, grid=(1, 1, 1), threads=128, shared_bytes=0, stream=None):
    cuda.cuLaunchKernel(function, *grid, threads, 1, 1, shared_bytes, stream, None, None)

def encode(sizes=(64, 8, 2), strides=(128, 1024), box=(64, 8, 1), offset=0, bound=True):
    bfloat16, swizzle_128 = 9, 3
    room = allocate(1)
    if not bound:
        cuda.cuCtxSetCurrent(None)
    layout = (c_uint64 * 3)(*sizes), (c_uint64 * 2)(*strides), (c_uint32 * 3)(*box)
    cuda.cuTensorMapEncodeTiled(room, bfloat16, 3, c_void_p(room.value + offset), *layout, None, 0, swizzle_128, 0, 0)
"""
# An ELF header of the version that CUDA 13 writes, for sm_80.
CUBIN_FOR_SM_80 = (b"\x7fELF\2\1\1\x41\x08".ljust(48, b"\0") + b"\0\x50").ljust(64, b"\0")
REFUSALS = {
    "capture(); allocate(1)": "cudaMalloc: called during a capture",
    "held = allocate(1); capture(); cuda.cudaFree(held)": "cudaFree: called during a capture",
    "old = graph(); capture(); cuda.cudaGraphExecDestroy(old)": "cudaGraphExecDestroy: called during a capture",
    "cuda.cudaGraphLaunch(graph(), capture())": "replayed into a capture",
    "cuda.cudaStreamBeginCapture(None, 0)": "the default stream cannot capture",
    "allocate(81079 - 520 + 1)": "out of memory",
    "cuda.cudaSetDevice(2)": "no such device",
    "event = new(cuda.cudaEventCreate); cuda.cudaSetDevice(1); cuda.cudaEventRecord(event, None)": "different devices",
    "cuda.cudaSetDevice(1); other = new(cuda.cudaStreamCreate); launch(kernel(), stream=other)": "another device",
    "function = kernel(); cuda.cuCtxSetCurrent(None); launch(function)": "no context",
    "new(cuda.cuModuleLoadData, b'empty')": "no context",
    f"cuda.cudaSetDevice(0); new(cuda.cuModuleLoadData, {CUBIN_FOR_SM_80})": "another architecture",
    "launch(kernel(), shared_bytes=49153)": "too much shared memory",
    "cuda.cuFuncSetAttribute(kernel(), 8, 232449)": "more shared memory than the device has",
    "launch(kernel(), grid=(0, 1, 1))": "grid is out of range",
    "launch(kernel(), grid=(1, 65536, 1))": "grid is out of range",
    "launch(kernel(), threads=1025)": "block is out of range",
    "encode(bound=False)": "no context",
    "encode(offset=8)": "unaligned",
    "encode(strides=(136, 2048))": "a stride is unaligned",
    "encode(sizes=(64, 0, 2))": "a size is out of range",
    "encode(box=(64, 257, 1))": "box is out of range",
    "encode(box=(128, 8, 1))": "longer than the swizzle",
    "import os; os.environ['REHEARSE_GPU'] = 'A100'; encode()": "no TMA",
}


def python(code):
    return sys.executable, "-c", PRELUDE + textwrap.dedent(code)


def complaints_of(code, folder):
    with recorded_log(folder) as log:
        output_of(*python(code))
    return log.complaints()


@pytest.mark.parametrize(("code", "reason"), REFUSALS.items(), ids=REFUSALS.values())
def test_it_refuses(tmp_path, code, reason):
    (complaint,) = complaints_of(code, tmp_path)
    assert reason in complaint


def test_it_accepts_each_limit_itself(tmp_path):
    code = """
        launch(kernel(), grid=(2**31 - 1, 65535, 65535), threads=1024, shared_bytes=49152)
        cuda.cuFuncSetAttribute(kernel(), 8, 232448)
        encode()
        encode(strides=(256, 128))
        encode(strides=(256, 4096), box=(8, 256, 1))
        cuda.cudaGraphLaunch(graph(), None)
        cuda.cudaSetDevice(1)
        allocate(81079 - 520 - 1)
    """
    private_gpus = f"import os; os.environ['REHEARSE_LEDGER'] = '{tmp_path / 'ledger'}'\n"
    assert complaints_of(private_gpus + textwrap.dedent(code), tmp_path) == []


@pytest.mark.parametrize(("touched_mib", "status"), [(20, 0), (200, 70)])
def test_touching_more_host_memory_than_the_cap_ends_the_process(touched_mib, status):
    code = f"import time; memset(allocate(40_000), 1, {touched_mib} << 20); time.sleep({30 if status else 0.3})"
    done = run(*python(code), REHEARSE_HOST_MIB=100)
    assert (done.returncode, "REHEARSE_HOST_MIB" in done.stderr) == (status, bool(status))


def test_nvml_sees_every_gpu_and_cuda_only_the_visible_one(tmp_path):
    code = """
        from pynvml import *
        nvmlInit()
        uuid = nvmlDeviceGetUUID(nvmlDeviceGetHandleByIndex(1))
        handles = nvmlDeviceGetHandleByIndex(0), nvmlDeviceGetHandleByUUID(uuid)
        allocate(1000)
        used_mib = [nvmlDeviceGetMemoryInfo(handle, nvmlMemory_v2).used >> 20 for handle in handles]
        free_mib = nvmlDeviceGetMemoryInfo(handles[1]).free >> 20
        print(nvmlDeviceGetCount(), *nvmlDeviceGetCudaComputeCapability(handles[1]), *used_mib, free_mib)
    """
    variables = {"REHEARSE_GPU": "L40S", "REHEARSE_MIB": 2000, "REHEARSE_LEDGER": tmp_path / "ledger"}
    for visible in ("1", "GPU-02"):
        printed = output_of(*python(code), CUDA_VISIBLE_DEVICES=visible, **variables)
        assert printed.split() == ["2", "8", "9", "0", "1520", "480"]


def test_an_unknown_gpu_is_not_taken_for_the_default():
    done = run(*python("allocate(1)"), REHEARSE_GPU="V100")
    assert done.returncode == 2 and "Choose H100" in done.stderr


def test_the_compilers_caches_are_never_the_users(tmp_path):
    names = "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE", "SGLANG_CACHE_DIR"
    users = dict.fromkeys(names, tmp_path / "users")
    usual = output_of(REHEARSE, "printenv", *names, REHEARSE_CACHES="", **users)
    assert len(usual.splitlines()) == len(names) and str(tmp_path) not in usual
    chosen = output_of(REHEARSE, "printenv", *names, REHEARSE_CACHES=tmp_path / "chosen", **users)
    assert all(line.startswith(str(tmp_path / "chosen")) for line in chosen.splitlines())

"""Compiling for a GPU that need not be present, and reading what a binary uses."""

import functools
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from moe_autotune.core.errors import UnavailableError
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

Binary = Any  # Triton's CompiledKernel


class Resources(NamedTuple):
    shared_bytes: int
    spill_bytes: int
    registers: int


class _AbsentGpu(NamedTuple):
    """As much of a driver as Triton's JIT asks for when it only compiles."""

    arch: int

    def get_current_device(self) -> str:
        return f"sm_{self.arch}"  # the JIT keeps binaries by device, so no real one may have this name

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)


@contextmanager
def compiling_for(arch: int) -> Iterator[None]:
    """Make `warmup` build for that architecture. No thread may launch a Triton kernel meanwhile."""
    if knobs.runtime.interpret:
        raise UnavailableError("Triton cannot compile while TRITON_INTERPRET is set. Unset it.")
    driver.set_active(_AbsentGpu(arch))
    try:
        yield
    finally:
        driver.set_active(None)  # Triton looks for the real driver when it next needs one


@functools.cache
def with_pdl(binary: Binary) -> Binary:
    """The same build, launched with PDL. Only Triton's launcher reads that option, yet it would compile anew for it."""
    twin = type(binary)(binary.src, binary.metadata_group, binary.hash)
    twin.metadata = twin.metadata._replace(launch_pdl=True)
    return twin


@functools.lru_cache(maxsize=256)
def resources(binary: Binary) -> Resources:
    """Whatever is on the stack counts as spilled."""
    usage = dict(re.findall(r"\b(REG|STACK):(\d+)", dump(binary, knobs.nvidia.cuobjdump.path, "-res-usage")))
    return Resources(binary.metadata.shared, int(usage["STACK"]), int(usage["REG"]))


def dump(binary: Binary, *command: str) -> str:
    """What one of the CUDA tools in Triton's wheel prints for the binary."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        return subprocess.run([*command, file.name], check=True, capture_output=True, text=True).stdout

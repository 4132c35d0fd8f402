"""Builds grouped_gemm.c for this processor, with the system's C compiler."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from moe_autotune.core.errors import UnavailableError


@functools.cache
def build_grouped_gemm(target: str = "native") -> Callable[..., None]:
    """The loaded function. It takes under a second to build, so no binary is kept that could go stale."""
    source = Path(__file__).with_name("grouped_gemm.c")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "grouped_gemm.so"
        flags = ["-O2", f"-march={target}", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
        command = [*shlex.split(os.environ.get("CC") or "cc"), *flags, str(source), "-o", str(library)]
        try:
            subprocess.run(command, check=True, capture_output=True, timeout=120)
            function = ctypes.CDLL(str(library)).grouped_gemm
        except (OSError, subprocess.SubprocessError) as error:
            raise UnavailableError(
                f"the native CPU tactic did not build ({type(error).__name__} from {command[0]}); "
                "install GCC, or name a compiler with OpenMP in CC"
            ) from error
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    function.argtypes = [pointer, size, pointer, pointer, pointer, size, size, size, size]
    function.restype = None
    return function

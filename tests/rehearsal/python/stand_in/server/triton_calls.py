"""Records each call of a Triton kernel with its settings. Under REHEARSE_COMPILE=0, only our own are compiled."""

import os

from stand_in.imports import after_import
from stand_in.work import launch

_COMPILES = os.environ.get("REHEARSE_COMPILE") != "0"


def attach(triton):
    run = triton.JITFunction.run

    def record_and_run(kernel, *args, grid, warmup, **options):
        if not warmup:
            settings = {name: value for name, value in options.items() if isinstance(value, int)}
            launch(f"triton.{kernel.__name__}", **settings)
        if _COMPILES or kernel.__module__.startswith("moe_autotune"):
            return run(kernel, *args, grid=grid, warmup=warmup, **options)
        return None

    triton.JITFunction.run = record_and_run
    if not _COMPILES:
        after_import("triton.runtime.autotuner", _skip_timing)
        after_import("torch._inductor.runtime.triton_heuristics", _skip_inductors_kernels)
        after_import("torch._inductor.scheduler", _skip_timing_fusions)


def _skip_timing(autotuner):
    autotuner.Autotuner._bench = lambda *_, **__: [1.0, 1.0, 1.0]


def _skip_inductors_kernels(heuristics):
    heuristics.CachingAutotuner.precompile = lambda *_, **__: None
    heuristics.CachingAutotuner.run = lambda *_, **__: launch("inductor")


def _skip_timing_fusions(scheduler):
    scheduler.Scheduler.speedup_by_combo_kernel = lambda *_, **__: True

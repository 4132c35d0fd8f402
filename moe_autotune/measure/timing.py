"""Times one call: with CUDA events round a graph replay on a GPU, and with the clock on a CPU."""

import time
import weakref
from collections.abc import Callable

import torch

from moe_autotune.planning.fit.buckets import L2_FLUSH_BYTES

Call = Callable[[], object]


class Stopwatch:
    """The CPU's clock. Rotating the routing moves each call on to other experts' weights."""

    def capture(self, call: Call) -> Call:
        """The call in the form that serving replays it. It must have run once already."""
        return call

    def time_us(self, call: Call) -> float:
        start_ns = time.perf_counter_ns()
        call()
        return (time.perf_counter_ns() - start_ns) / 1000

    def host_us(self, call: Call) -> float:
        """How long an uncaptured call keeps the host busy."""
        return self.time_us(call)


class CudaStopwatch(Stopwatch):
    """For the current CUDA device. Each sample starts with a cold L2, as a layer in a real model does."""

    def __init__(self) -> None:
        self._flush = torch.empty(L2_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda").zero_()
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def capture(self, call: Call) -> Call:
        # Live graphs share a memory pool, or a backend that allocates for itself would need a workspace for each.
        graph, other = torch.cuda.CUDAGraph(), next(iter(self._graphs), None)
        with torch.cuda.graph(graph, pool=other.pool() if other else None):
            call()
        self._graphs.add(graph)
        graph.replay()  # the first replay uploads the graph
        return graph.replay

    def time_us(self, call: Call) -> float:
        # Reading leaves the L2 clean, where writing would bill its write-back to the call. The flush also keeps
        # the GPU busy while the host enqueues the rest, so launch latency stays outside the events.
        self._flush.amax()
        self._start.record()
        call()
        self._end.record()
        self._end.synchronize()
        return self._start.elapsed_time(self._end) * 1000

    def host_us(self, call: Call) -> float:
        torch.cuda.synchronize()  # a full queue would make the host wait for the device
        return super().time_us(call)


def make_stopwatch(device: torch.device) -> Stopwatch:
    return CudaStopwatch() if device.type == "cuda" else Stopwatch()


def sample_us(call: Call, device: torch.device, count: int) -> list[float]:
    """Warm up, capture, and time `count` calls."""
    stopwatch = make_stopwatch(device)
    call()
    replay = stopwatch.capture(call)
    return [stopwatch.time_us(replay) for _ in range(count)]

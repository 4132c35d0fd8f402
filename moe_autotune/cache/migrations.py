"""What opening users' older files takes. Each name begins with the format and the version that it opens.

A version that only lacks optional fields of the next, as the advice's first does, needs nothing here.
"""

from collections.abc import Iterable, Mapping

from moe_autotune.cache.folder import shape_stem
from moe_autotune.core.environment import Environment
from moe_autotune.core.problem import Problem
from moe_autotune.core.records import digest

_JOURNAL_1_KERNELS = {"cpu_kernels": "b590185f296f", "triton_kernels": "614aa7c697bd"}
_JOURNAL_1_LIBRARIES = ("torch", "triton", "flashinfer", "vllm", "sglang")

Versions = Mapping[str, str]


def cache_1_stem(problem: Problem, environment: Environment) -> str:
    """Its content opens as it is, but its name followed every installed library."""
    device = environment.device
    whole = digest(problem, device.name, device.arch, device.sm_count, environment.versions)
    return f"{shape_stem(problem, device)}-{whole}"


def journal_1_stems(problem: Problem, here: Environment, of_caches: Iterable[Versions]) -> dict[str, Versions]:
    """Only a digest in its name holds the versions. So these are guesses: its cache's, or what is installed."""
    libraries = {name: here.versions[name] for name in _JOURNAL_1_LIBRARIES if name in here.versions}
    guesses = [*of_caches, {**libraries, **_JOURNAL_1_KERNELS}, here.versions]
    return {cache_1_stem(problem, Environment(here.device, versions)): versions for versions in guesses}


def sweep_1_samples(latency_us: float, default_latency_us: float | None) -> int:
    """A row without its count had 4 to 32 rounds, until 0.4 s were spent. Half of that allows for stalls."""
    round_us = latency_us + (default_latency_us or latency_us)
    return int(min(max(200_000 / round_us, 4), 32))

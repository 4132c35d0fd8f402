"""Whether caches, or an export of them, will serve a deployment in this installation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from moe_autotune.backends import make_space, space_class
from moe_autotune.backends.engine_space import EngineTritonSpace
from moe_autotune.backends.flashinfer_cutlass.call_forms import BACKEND as CUTLASS
from moe_autotune.backends.flashinfer_cutlass.call_forms import engine_refusal
from moe_autotune.cache import TacticCache
from moe_autotune.cache.folder import cache_paths
from moe_autotune.device import Device
from moe_autotune.environment import Environment, describe_device
from moe_autotune.errors import CacheError, InputError
from moe_autotune.export.flashinfer_export import check_flashinfer, flashinfer_collisions
from moe_autotune.export.provenance import PROVENANCE_NAME, Provenance, content_digest
from moe_autotune.export.triton_tables import table_collisions
from moe_autotune.export.writer import by_backend
from moe_autotune.files import exists
from moe_autotune.planning.job import Job, all_shares
from moe_autotune.problem import Problem


@dataclass(frozen=True)
class Failure:
    kind: str  # damaged, backend, shape, rank, stale, collision or size
    reason: str


@dataclass(frozen=True)
class Results:
    """What a cache, a folder of caches or an export holds."""

    caches: tuple[TacticCache, ...]  # each cut down to one backend
    engine: str | None  # set for an export
    damage: tuple[Failure, ...]

    @classmethod
    def load(cls, path: Path) -> "Results":
        """Raises `CacheError` if nothing can be read. Damage beside something readable is a failure instead."""
        folder = path.parent if path.name == PROVENANCE_NAME else path
        if exists(folder / PROVENANCE_NAME):
            provenance = Provenance.load(folder)
            damage = [Failure("damaged", reason) for reason in _export_damage(provenance, folder)]
            return cls(provenance.caches, provenance.engine, tuple(damage))
        caches, errors = [], []
        for each in cache_paths(path):
            try:
                caches += by_backend(TacticCache.load(each))
            except CacheError as error:
                errors.append(error)
        if not caches:
            raise errors[0]
        return cls(tuple(caches), None, tuple(Failure("damaged", str(error)) for error in errors))


@dataclass(frozen=True, kw_only=True)
class Verifier:
    """Checks results against what a server will have. Without a job, against the problems that they hold."""

    results: Results
    versions: Mapping[str, str]
    job: Job | None = None
    gpu: Device | None = None  # None leaves the GPU unchecked
    backends: tuple[str, ...] = ()  # empty for the one that the deployment names, or else all that apply

    def failures(self) -> list[Failure]:
        failures = [*self.results.damage, *self._engine_failures()]
        for backend, problem in self._needs():
            failures += self._check(backend, problem)
        return list(dict.fromkeys(failures))

    def covered(self) -> list[TacticCache]:
        """The valid results that the deployment would use."""
        return [cache for need in self._needs() if (cache := self._valid_cache(*need))]

    def notes(self) -> Iterator[str]:
        """What could not be checked."""
        if self.gpu is None and any(cache.environment.device.is_gpu for cache in self.results.caches):
            yield "No GPU is visible, so only the libraries were checked. Pass --gpu to check the GPU too."
        if self.job is None:
            yield "No model was given, so neither the shape nor the reachable sizes were checked."
        elif self.results.engine == self.job.deployment.engine and self.job.deployment.moe_backend == "auto":
            yield f"Without {self.job.deployment.backend_flag}, the engine may choose a backend that was not tuned."

    def _engine_failures(self) -> Iterator[Failure]:
        if self.job is None:
            return
        deployment = self.job.deployment
        for problem in self.job.problems() if deployment.backend == CUTLASS else ():
            if reason := engine_refusal(problem, deployment.engine):
                yield Failure("backend", f"{reason}.")
        if self.results.engine in (None, "flashinfer"):
            return
        if deployment.engine != self.results.engine:
            yield Failure("backend", f"The export is for {self.results.engine}. Export again for {deployment.engine}.")
        elif deployment.moe_backend != "auto" and not deployment.backend:
            flag = f"{deployment.backend_flag} {deployment.moe_backend}"
            yield Failure("backend", f"With {flag} nothing reads the export. Use the flag that `export` printed.")

    def _needs(self) -> list[tuple[str, Problem]]:
        """Each backend and problem that must have valid results."""
        caches = [cache for cache in self.results.caches if self._applies(cache.recommended)] or self.results.caches
        if self.job is None:
            needs = [
                (backend, problem)
                for cache in caches
                for backend in self.backends or [cache.recommended]
                for problem in all_shares(cache.problem)
            ]
        else:
            problems, named = self.job.problems(), self.job.deployment.backend
            held = [cache.recommended for cache in caches if cache.problem in problems] or [caches[0].recommended]
            backends = self.backends or ([named] if named else held)
            needs = [(backend, problem) for backend in backends for problem in problems]
        return list(dict.fromkeys(needs))

    def _applies(self, backend: str) -> bool:
        """A folder may also hold results for another engine, or for a CPU."""
        space = space_class(backend)
        if self.job and space.engines and self.job.deployment.engine not in space.engines:
            return False
        return not (self.gpu and space.device_kind == "cpu")

    def _check(self, backend: str, problem: Problem) -> Iterator[Failure]:
        caches = [cache for cache in self.results.caches if cache.recommended == backend]
        if cache := self._valid_cache(backend, problem):
            for other in caches:
                if other.problem != problem and not self._staleness(other):
                    pair = sorted((cache, other), key=caches.index)
                    reasons = table_collisions(pair) + flashinfer_collisions(pair)
                    yield from (Failure("collision", f"{reason}.") for reason in reasons)
            yield from self._size_failures(cache)
        elif not caches:
            yield Failure("backend", f"There are no {backend} results. Tune with --backend {backend}.")
        elif stale := [self._staleness(cache) for cache in caches if cache.problem == problem]:
            yield _mismatch("stale", f"The {backend} results for {problem} are stale", min(stale, key=len))
        elif any(problem in all_shares(cache.problem) for cache in caches):
            ranks = f"{problem.ep_ranks[0]} to {problem.ep_ranks[-1]}"
            yield Failure("rank", f"EP ranks {ranks} have no {backend} results: {problem}. Tune again, to the end.")
        else:
            closest = min((cache.problem_differences(problem) for cache in caches), key=len)
            yield _mismatch("shape", f"The {backend} results are for another shape", closest)
            yield from self._wrong_tables(caches, problem)

    def _valid_cache(self, backend: str, problem: Problem) -> TacticCache | None:
        fitting = [cache for cache in self.results.caches if (cache.recommended, cache.problem) == (backend, problem)]
        return max((c for c in fitting if not self._staleness(c)), key=lambda c: c.buckets[-1], default=None)

    def _staleness(self, cache: TacticCache) -> list[str]:
        tuned = cache.environment.device
        device = self.gpu or (tuned if tuned.is_gpu else describe_device("cpu"))
        return cache.environment_differences(Environment(device, self.versions))

    def _size_failures(self, cache: TacticCache) -> Iterator[Failure]:
        if self.job is None:
            return
        reachable, top = self.job.tokens(cache.environment.device).serving, cache.buckets[-1]
        if reachable > top:
            short_of_memory = cache.backends[cache.recommended].limited_by == "memory"
            fix = "with more free memory" if short_of_memory else "with --tune-max-num-tokens auto"
            yield Failure(
                "size",
                f"Up to {reachable:,} tokens reach the kernel, but {cache.recommended} is tuned only to {top:,}. "
                f"Tuning this deployment {fix} covers the rest, and --allow-untuned-sizes accepts it.",
            )

    def _wrong_tables(self, caches: Sequence[TacticCache], problem: Problem) -> Iterator[Failure]:
        """An exported table's name leaves out much of the shape, so the engine may load it all the same."""
        for cache in caches if self.results.engine else ():
            tuned = cache.space(cache.recommended)
            served = make_space(cache.recommended, problem, self.gpu or cache.environment.device)
            if not (isinstance(tuned, EngineTritonSpace) and isinstance(served, EngineTritonSpace)):
                return
            if not served.unsupported() and tuned.table_name() == served.table_name():
                reason = f"The engine would load {tuned.table_name()}, which was tuned for [{cache.problem}]."
                yield Failure("collision", f"{reason} Give this deployment an export of its own.")


def _mismatch(kind: str, what: str, differences: list[str]) -> Failure:
    return Failure(kind, "\n  ".join([f"{what}:", *differences]) + "\nTune this deployment in the serving image.")


def _export_damage(provenance: Provenance, folder: Path) -> Iterator[str]:
    for name, digest in provenance.files.items():
        try:
            if content_digest(folder / name) != digest:
                yield f"{folder / name} has changed since it was exported. Export again, with --overwrite."
        except InputError as error:
            yield str(error).replace("Check the path.", "Export again.")
    if cutlass := [cache for cache in provenance.caches if cache.recommended == CUTLASS]:
        yield from (f"{reason}. Export again." for reason in check_flashinfer(cutlass, provenance.engine, folder))

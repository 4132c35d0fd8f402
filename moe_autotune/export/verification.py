"""Whether caches, or an export of them, will serve a deployment in this installation."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from moe_autotune.backends import find_backend
from moe_autotune.cache.selection import Results, choose, problem_differences
from moe_autotune.cache.wins import OUR_BACKEND
from moe_autotune.core.buckets import DEFAULT_TUNE_MAX_NUM_TOKENS, MAX_TOKENS
from moe_autotune.core.device import Device
from moe_autotune.core.environment import Environment, describe_device
from moe_autotune.core.problem import Problem
from moe_autotune.core.variables import CACHE_VARIABLE, KERNELS_VARIABLE
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.layer.space import LAYER_BACKENDS, layer_backend
from moe_autotune.export.delivery import unconfirmed, undelivered, why_ignored
from moe_autotune.export.exporter import Exporter, export_engines, exporters_for
from moe_autotune.export.stored import Stored
from moe_autotune.export.withdrawal import withdrawals_of
from moe_autotune.planning.job import Job, all_shares
from moe_autotune.server.kernel import AUTO, Kernel, Refusal


@dataclass(frozen=True)
class Flaw:
    """One reason that verification fails."""

    kind: str  # docs/reference.md lists them
    reason: str


class _Need(NamedTuple):
    """What must have valid results."""

    backend: str
    problem: Problem


@dataclass(frozen=True, kw_only=True)
class Verifier:
    """Checks results against what a server will have. Without a job, against the problems that they hold."""

    stored: Stored
    versions: Mapping[str, str]
    job: Job | None = None
    gpu: Device | None = None  # None leaves the GPU unchecked
    backends: tuple[str, ...] = ()  # empty for the one that the deployment names, or else all that apply
    variables: Mapping[str, str] = field(default_factory=dict)  # the server's environment

    def failures(self) -> list[Flaw]:
        failures = [Flaw("damaged", reason) for reason in self.stored.damage]
        if self.job:
            failures += self._engine_failures(self.job)
            failures += [Flaw("unread", reason) for reason in self._unread(self.job)]
        for need in self._needs:
            results = self.served(*need)
            failures += self._size_failures(results) if results else self._misses(need)
        failures += self._collisions()
        withdrawn = withdrawals_of(self.stored.path, self.stored.engine, self.covered())
        failures += [Flaw("withdrawn", reason) for reason in withdrawn]
        return list(dict.fromkeys(failures))

    def covered(self) -> list[Results]:
        """The valid results that the deployment would use."""
        return [results for need in self._needs if (results := self.served(*need))]

    def notes(self) -> list[str]:
        """What could not be checked, and what holds only in part."""
        notes: list[str | None] = []
        if self.gpu is None and any(each.cache.environment.device.is_gpu for each in self._all):
            notes.append("No GPU is visible, so only the libraries were checked. Pass --gpu to check the GPU too.")
        if self.job is None:
            notes.append("No model was given, so neither the shape nor the reachable sizes were checked.")
        else:
            notes += self._delivery_notes(self.job)
        for results in self.covered():
            notes += [results.warning(self.environment_for(results)), self._size_note(results)]
        for each in self._all:
            notes += [f"{each.path} has {name} results that this release cannot read." for name in each.cache.unread]
        return [note for note in dict.fromkeys(notes) if note]

    def served(self, backend: str, problem: Problem) -> Results | None:
        """What a server would take. With no GPU to go by, each cache stands on the one that it was tuned on."""
        candidates = self.stored.caches.candidates(problem, backend)
        chosen = (choose(candidates, self.environment_for(each)) for each in candidates)
        return next(filter(None, chosen), None)

    def environment_for(self, results: Results) -> Environment:
        tuned = results.cache.environment.device
        device = self.gpu or (tuned if tuned.is_gpu else self._this_cpu)
        return Environment(device, self.versions)

    def _unread(self, job: Job) -> Iterator[str]:
        for exporter in self._exporters_to_switch_on(job):
            yield from undelivered(exporter, self.stored, self.variables, job)
        if job.launch and self.stored.export and (unused := self._unused(job)):
            yield unused
        if self.stored.export is None:
            for variable in filter(self.variables.get, (CACHE_VARIABLE, KERNELS_VARIABLE)):
                if reason := why_ignored(variable, self.variables, job):
                    yield f"The server would ignore {variable}, because {reason}"

    def _delivery_notes(self, job: Job) -> Iterator[str | None]:
        """What `_unread` cannot settle without a serve command, or without an export."""
        if not (job.launch and self.stored.export):
            yield self._unused(job)
        if job.launch and not self.stored.export:
            yield "These are caches. To check that the server loads them, verify the folder that `export` writes."
        for exporter in self._exporters_to_switch_on(job):
            yield unconfirmed(exporter, self.stored, self.variables, job)

    @cached_property
    def _this_cpu(self) -> Device:
        return describe_device("cpu")

    @property
    def _all(self) -> list[Results]:
        return self.stored.caches.results

    @cached_property
    def _needs(self) -> list[_Need]:
        relevant = [each for each in self._all if self._applies(each.backend)] or self._all
        if self.job is None:
            needs = [
                _Need(backend, problem)
                for each in relevant
                for backend in self.backends or [each.backend]
                for problem in all_shares(each.problem)
            ]
            return list(dict.fromkeys(needs))
        held = [each.backend for each in relevant if each.problem in self._problems(each.backend)]
        backends = dict.fromkeys(self.backends or self._backends_of(self.job, held) or [relevant[0].backend])
        return [_Need(backend, problem) for backend in backends for problem in self._problems(backend)]

    @property
    def _needed_backends(self) -> list[str]:
        return list(dict.fromkeys(need.backend for need in self._needs))

    def _backends_of(self, job: Job, held: list[str]) -> list[str]:
        """A comparison leaves results for many kernels, of which a server runs one."""
        named, device = job.named_backend, self._serving_device
        tuned = [backend for backend in held if backend not in LAYER_BACKENDS]
        kernel = job.kernel(device) if device.is_gpu else None
        if isinstance(kernel, Kernel) and named not in held and layer_backend(job.engine.name, kernel.name) in held:
            usable = [each for each in tuned if each == kernel.backend or each not in job.engine.tuned_kernels]
            switched_on = list(filter(self._is_switched_on, usable))
            # A command that switches none on would read nothing of the results for its own kernel.
            own = [each for each in usable if each == kernel.backend and job.launch]
            return [layer_backend(job.engine.name, kernel.name), *(switched_on or own)]
        if named is None:
            return tuned
        is_only_ours = self.stored.export and all(cache.recommended != named for cache in self.stored.export.caches)
        runs_ours = named == job.engine.triton_backend and (self.variables.get(KERNELS_VARIABLE) or is_only_ours)
        return [named, OUR_BACKEND] if runs_ours and OUR_BACKEND in held else [named]

    def _is_switched_on(self, backend: str) -> bool:
        if self.stored.engine is None:
            return True
        exporter = exporters_for(self.stored.engine).get(backend)
        return bool(exporter and self.variables.get(exporter.folder_variable or ""))

    @property
    def _serving_device(self) -> Device:
        """With no GPU to go by, one that the results were tuned on."""
        tuned = [each.cache.environment.device for each in self._all]
        return self.gpu or max(tuned, key=lambda device: device.is_gpu)

    def _problems(self, backend: str) -> tuple[Problem, ...]:
        assert self.job is not None
        return self.job.running(backend).problems(self._serving_device)

    def _unused(self, job: Job) -> str | None:
        """Left to itself, the engine may pick a kernel that none of the results is for."""
        device, engine = self._serving_device, job.engine
        names = [engine.tuned_kernels[backend] for backend in self._needed_backends if backend in engine.tuned_kernels]
        if job.deployment.moe_backend != AUTO or not (names and device.is_gpu):
            return None
        kernel = job.kernel(device)
        if isinstance(kernel, Refusal) or kernel.backend in self._needed_backends:
            return None
        return (
            f"Without {engine.kernel_flag} {names[0]}, {engine.title} runs {kernel.name} on this GPU, and these "
            "results go unused. That kernel may well be the faster one."
        )

    def _applies(self, backend: str) -> bool:
        """A folder may also hold results for another engine, or for a CPU."""
        space = find_backend(backend)
        if self.job and space.engines and self.job.engine.name not in space.engines:
            return False
        return not (self.gpu and space.device_kind == "cpu")

    def _exporters_to_switch_on(self, job: Job) -> list[Exporter]:
        if self.stored.engine != job.engine.name:
            return []
        with_entries = {each.backend for each in self._all if any(w.tuner_entries for w in each.result.winners)}
        needed = set(self._needed_backends) - (LAYER_BACKENDS.keys() - with_entries)
        return [exporter for name, exporter in exporters_for(job.engine.name).items() if name in needed]

    def _engine_failures(self, job: Job) -> Iterator[Flaw]:
        deployment, engine = job.deployment, job.engine
        named, device = job.named_backend, self._serving_device
        refusals = engine.find_refusals(deployment, job.model, device) if device.is_gpu else []
        for refusal in refusals:
            yield Flaw("refused", f"{engine.title} will refuse to start. {refusal.reason}")
        if shortage := job.gpu_refusal:
            yield Flaw("refused", shortage.reason)
        if device.is_gpu:
            yield from self._kernel_failures(job, device)
        is_compared = any(backend in LAYER_BACKENDS for backend in self._needed_backends)
        if named and not is_compared and (exporter := exporters_for(engine.name).get(named)):
            for reason in filter(None, map(exporter.refusal, self._problems(named))):
                yield Flaw("backend", f"{reason}.")
        if self.stored.engine not in ENGINES:
            return
        if self.stored.engine != engine.name:
            yield Flaw("backend", f"The export is for {self.stored.engine}. Export again for {engine.name}.")
        elif deployment.moe_backend != AUTO and not (named or is_compared):
            flag = f"{engine.kernel_flag} {deployment.moe_backend}"
            yield Flaw("backend", f"With {flag} nothing reads the export. Use the flag that `export` printed.")

    def _kernel_failures(self, job: Job, device: Device) -> Iterator[Flaw]:
        if isinstance(kernel := job.kernel(device), Refusal):
            yield Flaw("backend", kernel.reason)
            return
        # Results that only an engine can serve are of no use if no flag makes it run their kernel.
        for backend in self._needed_backends:
            must_run = backend == job.named_backend or not find_backend(backend).serves
            if must_run and (reason := job.backend_refusal(backend, device)):
                yield Flaw("backend", reason)

    def _misses(self, need: _Need) -> Iterator[Flaw]:
        backend, problem = need
        caches = self.stored.caches
        if candidates := caches.candidates(problem, backend):
            differences = min((each.staleness(self.environment_for(each)) for each in candidates), key=len)
            yield _mismatch("stale", f"The {backend} results for {problem} are stale", differences)
        elif any(caches.candidates(share, backend) for share in all_shares(problem)):
            ranks = f"{problem.ep_ranks[0]} to {problem.ep_ranks[-1]}"
            yield Flaw("rank", f"EP ranks {ranks} have no {backend} results: {problem}. Tune again, to the end.")
        elif self.job and (others := [each for each in self._all if each.backend == backend]):
            closest = min((problem_differences(each.problem, problem) for each in others), key=len)
            yield _mismatch("shape", f"The {backend} results are for another shape", closest)
            yield from self._misreadings(others, problem)
        else:
            yield Flaw("backend", f"There are no {backend} results for {problem}. Tune with --backend {backend}.")

    def _misreadings(self, others: list[Results], problem: Problem) -> Iterator[Flaw]:
        exporter = exporters_for(self.stored.engine or "").get(others[0].backend)
        if exporter is None:
            return
        for each in others:
            if reason := exporter.misreading(each.cache, problem, self.environment_for(each).device):
                yield Flaw("collision", f"{reason}. Give this deployment an export of its own.")

    def _collisions(self) -> Iterator[Flaw]:
        """Between what the deployment uses and anything else that would be exported with it."""
        needs = set(self._needs)
        exporters = {name: each for engine in export_engines() for name, each in exporters_for(engine).items()}
        for backend in filter(exporters.get, self._needed_backends):
            served = (self.served(backend, problem) for problem in self.stored.caches.problems(backend))
            caches = [results.cache.only(backend) for results in served if results]
            caches.sort(key=lambda cache: (backend, cache.problem) not in needs)  # a collision names the first holder
            for collision in exporters[backend].collisions(caches):
                if (backend, collision.first.problem) in needs:
                    yield Flaw("collision", f"{collision.reason}.")

    def _size_failures(self, results: Results) -> Iterator[Flaw]:
        """`tune` goes as far as its cap, so with the same arguments that is how far the results must go."""
        if self.job is None:
            return
        cap = max(self.job.tune_max_num_tokens or MAX_TOKENS, DEFAULT_TUNE_MAX_NUM_TOKENS)
        if results.top_tokens < min(self._reachable_tokens(results), cap):
            is_short_of_memory = results.result.limited_by == "memory"
            fix = "with more free memory" if is_short_of_memory else "with --tune-max-num-tokens auto"
            yield Flaw(
                "size",
                f"{self._untuned_sizes(results)} Tuning this deployment {fix} covers the rest, and "
                "--allow-untuned-sizes accepts it.",
            )

    def _size_note(self, results: Results) -> str | None:
        if self._reachable_tokens(results) <= results.top_tokens or any(self._size_failures(results)):
            return None
        return f"{self._untuned_sizes(results)} Give tune and verify --tune-max-num-tokens auto to cover the rest."

    def _untuned_sizes(self, results: Results) -> str:
        reachable, top = self._reachable_tokens(results), results.top_tokens
        return f"Up to {reachable:,} tokens reach the kernel, but {results.backend} is tuned only to {top:,}."

    def _reachable_tokens(self, results: Results) -> int:
        return self.job.tokens(results.cache.environment.device).serving if self.job else 0


def _mismatch(kind: str, what: str, differences: list[str]) -> Flaw:
    return Flaw(kind, "\n  ".join([f"{what}:", *differences]) + "\nTune this deployment in the serving image.")

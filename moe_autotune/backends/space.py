"""What every backend says about a problem without torch: support, tactics and memory."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from moe_autotune.backends.call_memory import CallMemory
from moe_autotune.core.device import Device
from moe_autotune.core.problem import Problem
from moe_autotune.core.tactic import Params, Tactic


@dataclass(frozen=True)
class Candidates:
    """What search may try in one bucket.

    Stages are searched in turn. Each lists changes to the best tactic so far, the most promising first, so two
    independent stages cost n1 + n2 trials and not their product. A change that `Space.rejects` is passed over.
    """

    default: Tactic
    stages: tuple[tuple[Params, ...], ...] = ()
    opaque: bool = False  # the values are labels, so near numbers say nothing of each other
    tuner_entries: str = ""  # JSON: where a library's own tuner keeps this bucket's choice, for an export to replace
    doubt: str = ""  # why the default may not be what a server would run


@dataclass(frozen=True)
class Compiled:
    """What a tactic's kernels use, each figure from the worst of them."""

    shared_bytes: int
    spill_bytes: int
    registers: int

    @classmethod
    def worst(cls, kernels: Iterable["Compiled"]) -> "Compiled":
        kernels = list(kernels)
        return cls(
            shared_bytes=max(kernel.shared_bytes for kernel in kernels),
            spill_bytes=max(kernel.spill_bytes for kernel in kernels),
            registers=max(kernel.registers for kernel in kernels),
        )


@dataclass(frozen=True)
class Space(ABC):
    """One backend's view of one problem on one device. Pure arithmetic; instances are sent to workers."""

    problem: Problem
    device: Device

    name: ClassVar[str]
    runner: ClassVar[str]  # its `Runner`, as "module:Class"
    device_kind: ClassVar[str] = "cuda"
    depends_on: ClassVar[tuple[str, ...]]  # keys of `Environment.versions`; a change in one makes results stale
    workspace_tensors: ClassVar[int] = 1  # as in `CallMemory`
    engines: ClassVar[tuple[str, ...]] = ()  # the stock engines that run this backend
    serves: ClassVar[bool] = True  # whether `TunedMoE` can run it, or it is tuned only for export
    compiles: ClassVar[bool] = False  # whether `Runner.build` is implemented
    measures_candidates: ClassVar[bool] = False  # whether `Runner.candidates` times tactics, and so is journaled
    builds_per_trial: ClassVar[int] = 5  # the build budget of all buckets, for each trial that one may take
    first_use_note: ClassVar[str | None] = None  # shown before a slow `Runner.prepare`

    def unsupported(self) -> str | None:
        """Why this backend cannot run the problem on this device, in one line. Other methods assume None."""
        if self.device.kind != self.device_kind:
            return f"runs on {self.device_kind} devices only"
        if not self.problem.activation.known:
            return f"has no {self.problem.activation.name} activation"
        return self._unsupported()

    @abstractmethod
    def _unsupported(self) -> str | None:
        """The backend's own part of `unsupported`."""

    def unavailable(self, versions: Mapping[str, str]) -> str | None:
        """What is missing from a machine with those versions installed, in one line."""
        missing = [library for library in self.depends_on if library not in versions]
        return f"needs {' and '.join(missing)}, which is not installed" if missing else None

    def conditions(self) -> dict[str, str]:
        """What its timings depend on beyond the problem and the environment. Journals and caches record these."""
        return {}

    @abstractmethod
    def default(self, tokens: int) -> Tactic:
        """The conservative tactic that serves `tokens` untuned."""

    @abstractmethod
    def candidates(self, tokens: int) -> Candidates:
        """The bucket's tactics, without those known not to fit."""

    @abstractmethod
    def rejects(self, tactic: Tactic, tokens: int) -> str | None:
        """Why the tactic cannot serve batches of up to `tokens`. It may come from a file: never raise."""

    @abstractmethod
    def workspace_bytes(self, tokens: int) -> int:
        """The most scratch memory that any tactic needs for up to `tokens`. Never falls as `tokens` grows."""

    def must_repeat(self, tactic: Tactic) -> bool | None:
        """Whether runs of the tactic must give the same bits. With None, they must if those of the default do."""
        return True if self.problem.deterministic else None

    def parameter_names(self) -> Iterable[str]:
        """Every name that a tactic can have, the optional ones included."""
        return self.default(1).params

    def builds(self, tactic: Tactic, tokens: int) -> Sequence[Hashable]:
        """A key for each kernel that the tactic compiles. Kernels with equal keys are one build."""
        return [(tactic, tokens)]

    def transient_bytes(self, tokens: int) -> int:
        """What the library allocates in each call and frees again, beyond `workspace_bytes`."""
        return 0

    def scratch_bytes(self, tokens: int) -> int:
        """All the scratch memory that is held during a call."""
        return self.workspace_bytes(tokens) + self.transient_bytes(tokens)

    def build_allowance_s(self) -> float:
        """Time added to each trial's limit, for a library that goes on compiling after `Runner.prepare`."""
        return 0.0

    def packing_bytes(self) -> int:
        """The memory that `Runner.pack(weights, consume=True)` needs beyond the weights themselves."""
        return 0

    def call_memory(self) -> CallMemory:
        """Only for backends with `engines`."""
        return CallMemory(self.name, self.problem, self.device, self.workspace_bytes, self.workspace_tensors, self)

    def caveats(self, versions: Mapping[str, str]) -> list[str]:
        """Why the byte counts are only estimates here, and any padding that they assume."""
        return []

    def listing(self, tokens: int) -> Iterator[Tactic]:
        """The default, then each stage's changes to it: the order that search starts from."""
        candidates = self.candidates(tokens)
        yield candidates.default
        seen = {candidates.default}
        for stage in candidates.stages:
            for tactic in map(candidates.default.changed, stage):
                if tactic not in seen and not self.rejects(tactic, tokens):
                    seen.add(tactic)
                    yield tactic


class Backend(Protocol):
    """What is known of a backend before there is a problem. A subclass of `Space` is one, and documents each member."""

    @property
    def depends_on(self) -> tuple[str, ...]: ...
    @property
    def device_kind(self) -> str: ...
    @property
    def engines(self) -> tuple[str, ...]: ...
    @property
    def serves(self) -> bool: ...
    def __call__(self, problem: Problem, device: Device) -> Space: ...


def outside_choices(params: Params, choices: Mapping[str, tuple[object, ...]]) -> str | None:
    """For `Space.rejects`: why the parameters are not exactly one of each of the choices."""
    if params.keys() != choices.keys():
        return f"its parameters must be {', '.join(choices)}"
    for name, value in params.items():
        # By type too, since True == 1.
        if not any(value == choice and type(value) is type(choice) for choice in choices[name]):
            return f"{name} is {value!r}, not one of {', '.join(map(str, choices[name]))}"
    return None

"""An engine: all that differs between vLLM and SGLang. Other code asks this record, and never compares names."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic

from moe_autotune.backends.call_memory import CallMemory
from moe_autotune.backends.flashinfer_cutlass.call_forms import Caller
from moe_autotune.core.device import Device
from moe_autotune.core.problem import Problem
from moe_autotune.core.setting import Setting
from moe_autotune.engines.bench import BenchUse
from moe_autotune.engines.layer.setup import ServerSetup
from moe_autotune.engines.log_format import LogFormat
from moe_autotune.engines.parser import Parser
from moe_autotune.engines.releases import Releases
from moe_autotune.server.change import Change, by_flag
from moe_autotune.server.deployment import D, Limits
from moe_autotune.server.kernel import Kernel, Refusal
from moe_autotune.server.kv_cache import Request, Usage
from moe_autotune.server.model import Model
from moe_autotune.server.overhead import Overhead
from moe_autotune.server.rank import Rank
from moe_autotune.server.release import Release
from moe_autotune.server.weights import PipelineStage


@dataclass(frozen=True, kw_only=True)
class Tables:
    """Where an engine looks for the tuned configurations of its Triton kernel."""

    folder_variable: str  # names the folder that we export
    bundled_folder: str  # the engine's own tables, within its package
    hides_bundled: bool  # whether the variable replaces the bundled tables, or only comes before them
    by_triton_version: bool  # whether tables lie in `configs/triton_X_Y_Z/`


@dataclass(frozen=True, kw_only=True)
class TimedLayer:
    """How an engine's own MoE layer is built on one GPU, to be timed."""

    builder: str  # its `EngineLayer`, as "module:Class"
    libraries: tuple[str, ...]  # the engine's own keys of `Environment.versions`
    kernels: tuple[str, ...]  # the values of the backend flag that it can be built with
    splitting_kernels: tuple[str, ...]  # those that take finer FP8 blocks where TP cuts the checkpoint's
    variables: Mapping[str, str] = field(default_factory=dict)  # set before the engine is imported


@dataclass(frozen=True, kw_only=True)
class CutlassUse:
    """How an engine calls FlashInfer's CUTLASS kernel, and where it keeps what FlashInfer's tuner finds."""

    caller: Caller
    refusal: Callable[[Problem], str | None]  # why it would not run a problem with our tactics
    keeps_default_cap: bool  # whether it always leaves the tuner's cap at FlashInfer's default
    may_set_alltoall: bool  # whether calls under EP can pass `enable_alltoall`
    keeps_second_output: bool  # whether it holds room for one more output beside the call's own
    fused_finalize_variable: str | None  # one switch for all layers; None where finalize is always fused
    store_variable: str | None  # names the managed store on one GPU; None where only merging reaches the store
    store_folder: str | None  # where the engine keeps its store otherwise, as a user would type it
    mxfp4_change: Change | None = None  # what makes it give MXFP4 weights the input that we tune


@dataclass(frozen=True, kw_only=True)
class Flags:
    """What reading an engine's command line needs."""

    settings: tuple[Setting, ...]  # those that only this engine has
    groups: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # JSON settings whose keys give other ones
    parts_read: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the keys that we read of the rest
    derived: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda given: {}  # more fields of its deployment
    pairs_switches: bool = False  # whether each `--enable-NAME` has a `--disable-NAME`
    variable_prefixes: tuple[str, ...]
    verified_variables: tuple[str, ...]  # these say where it looks for tuned files, or whether it does
    image: str = ""  # a regular expression for its container images, if their entry point starts its server
    program_module: str = ""  # what `python -m` takes in the place of its program
    server_module: str  # a regular expression for what `python -m` takes to start its server
    idle: tuple[str, ...] = ()  # another engine's settings that it has too, but that change nothing in a plan
    implied: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # switches that any of those settings turn on
    counterparts: Mapping[str, str] = field(default_factory=dict)  # what to give in place of another engine's setting
    variables: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # switches that environment variables set
    from_variable_names: Callable[[Iterable[str], Release], dict[str, Any]] = lambda names, release: {}  # more fields
    spellings: Mapping[str, str] = field(default_factory=dict)  # its flag for a setting, where that is not vLLM's
    parser: type[Parser]
    moved: Mapping[str, tuple[str, ...]]  # what may stand for a flag that a release lacks, where no alias of ours does
    companions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # what goes when such a flag is replaced
    unsized: tuple[str, ...] = ()  # how the flags begin that are not read, yet may take much memory

    def spelling(self, setting: str) -> str:
        return self.spellings.get(setting, "--" + setting.replace("_", "-"))


@dataclass(frozen=True, kw_only=True)
class Engine(Generic[D]):
    """One serving engine. `engines.catalog` lists them, and each has a folder of its own."""

    name: str  # its package, and its value of --engine
    title: str
    deployment: type[D]
    releases: Releases
    flags: Flags
    kernel_flag: str  # picks the MoE kernel
    kernel_names: tuple[str, ...]  # the values of that flag whose rules `find_kernel` knows
    find_kernel: Callable[[D, Model, Problem, Device], Kernel | Refusal]  # `Job.kernels` asks it
    find_refusals: Callable[[D, Model, Device], list[Refusal]]  # other than of the MoE layer
    count_nodes: Callable[[D, Mapping[str, str]], int | None]  # given the flags; None if they do not say
    loaded_stage: Callable[[Rank[D]], PipelineStage]  # its weights once loaded, from those that the checkpoint holds
    find_overheads: Callable[[Rank[D]], list[Overhead]]  # the lowest, the expected and the highest
    cache_bytes: Callable[[Rank[D], Usage], int]  # what is left for the KV cache on one GPU
    size_request: Callable[[Rank[D], Limits, Usage], Request]
    defers_finalize: Callable[[D, Model, Kernel], bool]  # whether a later kernel may sum a token's experts
    overwrites_shared_input: Callable[[D, Model, Kernel], bool]  # while a shared expert may be reading it
    marlin_adds_atomically: Callable[[Problem, Device], bool]
    complete_setup: Callable[[ServerSetup, D, Model, Kernel | Refusal, Device], ServerSetup]
    no_autotune_flag: str  # turns FlashInfer's tuner off
    tuner_files: str  # a pattern for the names of the files in which it saves that tuner's entries
    rank_files: str  # for those of them that each rank has one of
    triton_backend: str  # our backend that tunes its Triton kernel
    tables: Tables
    layer: TimedLayer
    cutlass: CutlassUse
    log: LogFormat
    bench: BenchUse
    plugins_variable: str  # limits which plugins it loads
    lists_plugin: Callable[[str, str], bool]  # whether a value of that variable lets the named plugin load
    has_cutlass_plugin: bool  # whether our plugin can give its FlashInfer CUTLASS calls our tactics
    fills_memory_first: bool  # whether the KV cache takes its share before any batch runs, leaving scratch the rest
    reserves_workspace: Callable[[Model, CallMemory], bool] = lambda model, kernel: False  # as it loads the weights
    find_risks: Callable[[D, Model, Device], list[str]] = lambda *_: []  # what may stop it, by rules that we lack
    sizes_packed_caches: bool = False  # whether `size_request` knows those of `Attention.is_packed`
    expandable_segments_caveat: str = ""  # what rules them out, where the flags do not show it

    def naming(self, kernel: str, effect: str = "") -> Change:
        """What tells it to run that kernel."""
        return by_flag(self.kernel_flag, "moe_backend", kernel, effect)

    def parser(self, release: Release, program: tuple[str, ...] = ()) -> Parser:
        """That release's, for a server that is started by `program`: by default, the engine's `serve`."""
        return _parser(self.flags.parser, self.releases, release, program)  # type: ignore[arg-type]  # a class hashes

    def tuning_refusal(self, release: Release) -> str | None:
        """Why `tune` and the plugins do not work on a release, as one sentence."""
        if self.releases.is_tunable(release):
            return None
        oldest = ".".join(map(str, self.releases.oldest_tuned))
        return f"Tuning and the plugins need {self.title} {oldest} or newer, and this is {release.version}."

    @property
    def tuned_kernels(self) -> dict[str, str]:
        """Our backends that tune one of its kernels, each with the value of `kernel_flag` that picks that kernel."""
        return {self.triton_backend: "triton", "flashinfer_cutlass": "flashinfer_cutlass"}


@functools.lru_cache(maxsize=8)
def _parser(kind: type[Parser], releases: Releases, release: Release, program: tuple[str, ...]) -> Parser:
    return kind(releases.facts("flags", release), program)

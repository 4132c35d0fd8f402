"""A job: everything that a user asks for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from moe_autotune.cache.wins import OUR_BACKEND
from moe_autotune.core.buckets import DEFAULT_TUNE_MAX_NUM_TOKENS, MAX_TOKENS
from moe_autotune.core.device import Device
from moe_autotune.core.errors import LayoutError
from moe_autotune.core.formats import Precision
from moe_autotune.core.problem import Problem
from moe_autotune.engines.catalog import DEFAULT_ENGINE, ENGINES
from moe_autotune.engines.engine import Engine
from moe_autotune.planning.launch import Launch
from moe_autotune.planning.logged.start import LoggedStart
from moe_autotune.server.change import Change
from moe_autotune.server.deployment import Deployment, Layout, Tokens
from moe_autotune.server.kernel import AUTO, Kernel, KernelChoice, Refusal
from moe_autotune.server.model import Model


@dataclass(frozen=True, kw_only=True)
class Job:
    """A model, how it is served, and the limits on tuning it. `readers.job` makes one from flags or a file."""

    model: Model
    deployment: Deployment = field(default_factory=DEFAULT_ENGINE.deployment)
    gpu: Device | None = None
    tune_max_num_tokens: int | None = DEFAULT_TUNE_MAX_NUM_TOKENS  # None is `auto`
    memory_budget_bytes: int | None = None
    backends: tuple[str, ...] = ()  # empty for all
    deterministic: bool = False
    ignored: tuple[str, ...] = ()  # the names of engine flags and variables that were given but not read
    # Those given that may steer the engine. Like `launch`, they hold values that no file may.
    variables: Mapping[str, str] = field(default_factory=dict, hash=False, repr=False)
    launch: Launch | None = field(default=None, compare=False, repr=False)  # the serve command, if one was given
    spellings: Mapping[str, str] = field(default_factory=dict, compare=False)  # of the settings given, by their keys
    logged: LoggedStart | None = field(default=None, compare=False, repr=False)  # if it was read from a log
    # What the release's parser stops on in the serve command. A change to a setting lifts the one under its key.
    flag_refusals: Mapping[str, Refusal] = field(default_factory=dict, compare=False)
    surprises: tuple[str, ...] = ()  # sentences on where the parser does not do what the user seems to mean

    @property
    def engine(self) -> Engine:
        return ENGINES[self.deployment.engine]

    @property
    def gpu_refusal(self) -> Refusal | None:
        return self.launch.gpus.refusal(self.deployment.num_gpus) if self.launch and self.launch.gpus else None

    def leaves_out(self, beginnings: tuple[str, ...]) -> list[str]:
        """The unread flags and variables whose names, with dashes between their words, begin in one of those ways."""
        return [name for name in self.ignored if name.lstrip("-").replace("_", "-").startswith(beginnings)]

    def deployed(self, **changes: Any) -> "Job":
        """This job with some of the engine's settings changed."""
        return replace(self, deployment=replace(self.deployment, **changes))

    def changed(self, change: Change) -> "Job":
        """Its serve command stays as it was given. `advice.command` puts a change into that."""
        settings = dict(change.settings)
        cap = settings.pop("tune_max_num_tokens", self.tune_max_num_tokens)
        variables = {**self.variables, **change.variables}
        refusals = {key: each for key, each in self.flag_refusals.items() if key not in settings}
        return replace(self.deployed(**settings), tune_max_num_tokens=cap, variables=variables, flag_refusals=refusals)

    def kernel(self, device: Device) -> Kernel | Refusal:
        """The MoE kernel that the engine runs on that GPU, or why it refuses the layer."""
        return self.engine.find_kernel(self.deployment, self.model, self.problems(device)[0], device)

    def kernels(self, device: Device) -> KernelChoice:
        """The same, with what every other value of the engine's kernel flag would give."""
        accepted, refused = {}, {}
        for name in self.engine.kernel_names:
            found = self.deployed(moe_backend=name).kernel(device)
            if isinstance(found, Refusal):
                refused[name] = found.reason
            elif found.name != name:
                refused[name] = f"{self.engine.title} ignores {self.engine.kernel_flag} {name} for this job."
            elif found.checked:
                accepted[name] = found
        chosen = self.kernel(device)
        default = self.deployed(moe_backend=AUTO).kernel(device)
        return KernelChoice(
            chosen=chosen if isinstance(chosen, Kernel) else None,
            refusal=chosen.reason if isinstance(chosen, Refusal) else None,
            default=default if isinstance(default, Kernel) else None,
            accepted=accepted,
            refused=refused,
        )

    @property
    def named_backend(self) -> str | None:
        """Our backend for the kernel that the engine's kernel flag names, if there is one."""
        backends = {name: backend for backend, name in self.engine.tuned_kernels.items()}
        return backends.get(self.deployment.moe_backend)

    def running(self, backend: str) -> "Job":
        """This job with the engine told to run the kernel that a backend tunes. That can change the problem."""
        if backend == OUR_BACKEND:  # the plugins put our kernels in the place of the engine's Triton kernel
            backend = self.engine.triton_backend
        name = self.engine.tuned_kernels.get(backend)
        return self.deployed(moe_backend=name) if name else self

    def backend_refusal(self, backend: str, device: Device) -> str | None:
        """Why the engine would not run that kernel even if it were told to, as sentences."""
        name = self.engine.tuned_kernels.get(backend)
        if name is None or not device.is_gpu:
            return None
        kernel = self.running(backend).kernel(device)
        if isinstance(kernel, Refusal):
            lacks_that_flag = kernel.blames_kernel_flag and self.named_backend != backend
            return kernel.cause if lacks_that_flag else kernel.reason
        if kernel.backend == backend:
            return None
        flag = f"{self.engine.kernel_flag} {name}"
        if kernel.name != name:
            return f"{self.engine.title} ignores {flag} for this job, and runs {kernel.name}."
        other = "its batched kernel" if kernel.is_batched else "another kernel"
        return f"With {flag}, {self.engine.title} runs {other} for this job, and not the one that {backend} tunes."

    def layout(self, device: Device | None = None) -> Layout:
        """How the engine divides a layer. Its defaults follow the job's GPU, or else `device`."""
        return self.deployment.layout(self.model, self.gpu or device)

    def problems(self, device: Device | None = None) -> tuple[Problem, ...]:
        """What the ranks run: one problem, or for an uneven split two, the larger first."""
        model, layout = self.model, self.layout(device)
        num_experts = model.num_experts + layout.redundant_experts + layout.fused_shared_experts * layout.ep_size
        if model.intermediate_size % layout.tp_size:
            raise LayoutError(
                f"The experts' intermediate size, {model.intermediate_size}, does not divide among {layout.tp_size} "
                "ranks. Choose parallel sizes that divide it, or turn on expert parallelism."
            )
        if layout.ep_size > num_experts:
            raise LayoutError(f"{layout.ep_size} expert-parallel ranks are too many for {num_experts} experts.")
        largest = Problem(
            num_experts=num_experts,
            top_k=model.top_k + layout.fused_shared_experts,
            hidden_size=layout.hidden_size or model.hidden_size,
            intermediate_size=model.intermediate_size // layout.tp_size,
            precision=model.precision,
            activation=model.activation,
            has_bias=model.has_bias,
            per_channel=model.per_channel,
            ep_size=layout.ep_size,
            tp_size=layout.tp_size,
            deterministic=self.deterministic,
            int4_group_size=(model.checkpoint.group_size or 0) if model.precision is Precision.INT4 else 0,
            only_local_tokens=layout.only_local_tokens,
        )
        return all_shares(largest)

    def tokens(self, device: Device | None = None) -> Tokens:
        """The tokens that reach the kernel. The engine's defaults follow the job's GPU, or else `device`."""
        tokens = self.deployment.tokens(self.model, self.gpu or device)
        if tokens.profile_run > MAX_TOKENS:
            raise LayoutError(
                f"{tokens.explanation} makes {tokens.profile_run:,} tokens in one call, and the most that can be "
                f"planned is {MAX_TOKENS:,}. Lower the batch limit."
            )
        return tokens


def all_shares(problem: Problem) -> tuple[Problem, ...]:
    """The problems of all EP ranks: two where the experts do not divide evenly, the larger first."""
    share, leftover = divmod(problem.num_experts, problem.ep_size)
    counts = (share + 1, share) if leftover else (share,)
    return tuple(replace(problem, num_local_experts=count) for count in counts)

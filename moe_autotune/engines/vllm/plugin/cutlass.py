"""What the plugin puts in place of vLLM's call to `cutlass_fused_moe`: our tactics, one workspace, and pieces."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from moe_autotune.backends import make_runner
from moe_autotune.backends.flashinfer_cutlass.call_forms import BACKEND, CallForm, call_forms
from moe_autotune.backends.flashinfer_cutlass.library import call_with_workspace, profile_ids
from moe_autotune.backends.flashinfer_cutlass.space import fuses_finalize, unguarded_release
from moe_autotune.cache.selection import Results, choose
from moe_autotune.core.buckets import bucket_index
from moe_autotune.core.environment import Environment, current_environment
from moe_autotune.core.errors import CacheError, MoeAutotuneError
from moe_autotune.core.units import format_bytes
from moe_autotune.core.variables import CACHE_VARIABLE, EXPORT_SUBFOLDER
from moe_autotune.core.versions import installed_versions
from moe_autotune.engines import vllm
from moe_autotune.engines.plugin.cutting import Arguments, Cutter, can_cut_scales
from moe_autotune.engines.plugin.joint_tuning import Ballots, tuner_paused, tuning_group
from moe_autotune.engines.plugin.log import Log
from moe_autotune.engines.plugin.piece_check import PieceCheck, Role, Sampler
from moe_autotune.engines.plugin.request import read_caches
from moe_autotune.engines.plugin.seams import ChangedEngineError
from moe_autotune.runtime.tactic_table import TacticTable, runnable_table, tuned_table
from moe_autotune.runtime.workspace import new_workspace
from moe_autotune.server.pieces import PIECE_MULTIPLE, Bound, auto_piece_tokens, piece_tokens

_PER_TOKEN = {
    "input": Role.HIDDEN,
    "token_selected_experts": Role.IDS,
    "token_final_scales": Role.WEIGHTS,
    "output": Role.OUTPUT,
}
_REQUIRED = {*_PER_TOKEN, "fc1_expert_weights", "fc2_expert_weights", "output_dtype", "activation_type"}
# Any other argument might have a row for each token, or change what the ids mean.
_UNDERSTOOD = _REQUIRED | {
    *("input_sf", "quant_scales", "fc1_expert_biases", "fc2_expert_biases"),
    *("swiglu_alpha", "swiglu_beta", "swiglu_limit", "tp_size", "tp_rank", "ep_size", "ep_rank"),
    *("use_deepseek_fp8_block_scale", "use_w4_group_scaling", "use_mxfp8_act_scaling", "tune_max_num_tokens"),
}
_SIZED_BY = (
    *("output_dtype", "activation_type", "tp_size", "tp_rank", "ep_size", "ep_rank"),
    *("use_deepseek_fp8_block_scale", "use_w4_group_scaling", "use_mxfp8_act_scaling", "use_fused_finalize"),
)


@dataclass(frozen=True)
class _Serving:
    """How one form of call is served."""

    cutter: Cutter
    table: TacticTable | None = None  # None where no valid cache covers it
    workspace_bytes: int = 0


class TunedCall:
    """Takes the arguments of `cutlass_fused_moe`. A call that no valid cache covers keeps FlashInfer's tactics."""

    def __init__(
        self, original: Callable[..., Any], source: str, bound: Bound | None = None, log: Log | None = None
    ) -> None:
        self._original = original
        self._bound = bound
        self._log = log or Log(vllm.ENGINE)
        self.caches = read_caches(CACHE_VARIABLE, source, EXPORT_SUBFOLDER, self._log)
        # A server that was given repeatable tactics stays so in the layers that FlashInfer has to tune.
        self._stays_unfused = any(_is_unfused(each) for each in self.caches.results if each.backend == BACKEND)
        self._hazard = unguarded_release(installed_versions())
        self._servings: dict[CallForm, _Serving] = {}
        self._check = PieceCheck()
        self._ballots: dict[Any, Ballots] = {}  # by the group that tunes together
        self._is_tuned_everywhere: dict[tuple[Any, CallForm], bool] = {}
        self._workspace: torch.Tensor | None = None
        self._captured: dict[int, torch.Tensor] = {}

    def __call__(self, *positional: Any, **arguments: Any) -> Any:
        if change := _seam_change(positional, arguments):
            self._log.turned_off(CACHE_VARIABLE, ChangedEngineError(f"it {change}"))
            return self._original(*positional, **arguments)
        form = _call_form(arguments)
        if self._hazard and form.use_deepseek_fp8_block_scale and form.ep_size > 1:
            self._log.warning(f"moe-autotune leaves a MoE layer alone: {self._hazard}.")
            return self._original(**arguments)
        if form not in self._servings:
            self._servings[form] = self._choose(form, arguments["input"].device)
        cutter = self._servings[form].cutter
        must_tune = self._must_join_tuner(form)
        if len(arguments["input"]) > cutter.piece_tokens and (fault := self._fault_of_pieces(form, arguments)):
            self._log.left_whole("FlashInferExperts", fault)
            # With our tactics all the same: other ranks do not expect this one in FlashInfer's tuner.
            self._original(**arguments | self._options(form, arguments, must_tune) | {"workspace_buffer": None})
        else:
            self._run_pieces(form, arguments, cutter, must_tune)
        return [arguments["output"]]

    def _run_pieces(self, form: CallForm, arguments: Arguments, cutter: Cutter, must_tune: bool) -> None:
        for rows, piece in cutter.pieces(arguments, len(arguments["input"]), _PER_TOKEN, "input_sf", is_swizzled=True):
            with tuner_paused(rows.start > 0):
                call_with_workspace(self._original, piece | self._options(form, piece, must_tune))

    def _fault_of_pieces(self, form: CallForm, arguments: Arguments) -> str | None:
        """The trial uses FlashInfer's own tactics and workspace, which is small."""
        hidden = arguments["input"]

        def run_small(cutter: Cutter) -> torch.Tensor:
            sampler = Sampler(_PER_TOKEN, form.fc1_shape[0] * form.ep_size)
            small = sampler.batch(arguments, len(hidden), "input_sf", is_swizzled=True)
            for _, piece in cutter.pieces(small, len(small["input"]), _PER_TOKEN, "input_sf", is_swizzled=True):
                self._original(**piece)
            return small["output"]

        return self._check.fault(form, run_small, hidden)

    def _options(self, form: CallForm, piece: Arguments, must_tune: bool) -> Arguments:
        """What we add to vLLM's arguments. Without `profile_ids`, FlashInfer's tuner picks the tactic."""
        serving, device = self._servings[form], piece["input"].device
        table = serving.table
        if table and not must_tune:
            tactic = table.tactics[bucket_index(table.buckets, len(piece["input"]))]
            return {
                "workspace_buffer": self._shared_workspace(serving.workspace_bytes, device),
                "use_fused_finalize": fuses_finalize(table.problem, tactic.params),
                "profile_ids": profile_ids(tactic),
            }
        options: Arguments = {"use_fused_finalize": False} if self._stays_unfused else {}
        # A draft model's layer would otherwise allocate as much again, beside the buffer that we hold anyway.
        if self._workspace is not None:
            options["workspace_buffer"] = self._shared_workspace(_needed_bytes(form, piece | options), device)
        return options

    def _choose(self, form: CallForm, device: torch.device) -> _Serving:
        try:
            return self._tuned(form, device)
        except MoeAutotuneError as error:
            cutter = Cutter(self._untuned_piece_tokens(form))
            pieces = f"in pieces of up to {cutter.piece_tokens:,} tokens"
            self._log.warning(f"moe-autotune runs a MoE layer {pieces}, but with FlashInfer's own tactics. {error}")
            return _Serving(cutter)

    def _tuned(self, form: CallForm, device: torch.device) -> _Serving:
        here = current_environment(device)
        table = tuned_table(self._find(form, here), here.device)
        runner = make_runner(table.space, device)
        runner.prepare()
        table, _ = runnable_table(table, runner)  # FlashInfer's tactics need no tool of their own
        tokens = table.buckets[-1]
        if self._bound:
            tokens = min(tokens, piece_tokens(self._bound, table.space.call_memory()))
        cutter = Cutter(tokens)
        workspace_bytes = runner.workspace_bytes(cutter.piece_tokens)
        self._log.info(
            f"moe-autotune serves {table.problem}, in pieces of up to {cutter.piece_tokens} tokens and one "
            f"workspace of {format_bytes(workspace_bytes)}. {' '.join(runner.notes(cutter.piece_tokens))}"
        )
        return _Serving(cutter, table, workspace_bytes)

    def _find(self, form: CallForm, here: Environment) -> Results:
        deterministic = torch.are_deterministic_algorithms_enabled()
        caller = vllm.ENGINE.cutlass.caller
        problems = [problem for problem in self.caches.problems(BACKEND) if form in call_forms(problem, caller)]
        if deterministic:
            problems = [each for each in problems if all(map(_is_unfused, self.caches.candidates(each, BACKEND)))]
        if not problems:
            raise CacheError(f"{CACHE_VARIABLE} has no {BACKEND} results for {_describe(form, deterministic)}")
        problems.sort(key=lambda problem: not problem.deterministic)  # whoever tuned so has asked for it
        served = [problem for problem in problems if choose(self.caches.candidates(problem, BACKEND), here)]
        return self.caches.find((served or problems)[0], here, BACKEND)

    def _untuned_piece_tokens(self, form: CallForm) -> int:
        """Those of a cache with the same experts, stale or for another precision: the server was sized for them."""
        num_experts = form.fc1_shape[0] * form.ep_size
        sizes = [
            results.result.piece_tokens
            for results in self.caches.results
            if results.backend == BACKEND
            and (results.problem.num_experts, results.problem.top_k) == (num_experts, form.top_k)
        ]
        return min(sizes, default=auto_piece_tokens(num_experts, form.top_k))

    def _must_join_tuner(self, form: CallForm) -> bool:
        """Whether vLLM is tuning, and a rank that has no tactics of ours is waiting for this one in the tuner."""
        group = tuning_group()
        if group is None:
            return False
        if (group, form) not in self._is_tuned_everywhere:
            is_tuned = self._servings[form].table is not None
            ballots = self._ballots.setdefault(group, Ballots(group))
            self._is_tuned_everywhere[group, form] = is_everywhere = ballots.is_unanimous(is_tuned)
            if not is_everywhere:  # ranks that tune together must time the same list of tactics
                self._stays_unfused = ballots.is_unanimous(self._stays_unfused)
            if is_tuned and not is_everywhere:
                self._log.warning(
                    "moe-autotune lets FlashInfer tune a MoE layer, since another rank has no cache for it or no "
                    f"plugin. This rank keeps its tactics. Give every node moe-autotune and {CACHE_VARIABLE}."
                )
        return not self._is_tuned_everywhere[group, form]

    def _shared_workspace(self, size_bytes: int, device: torch.device) -> torch.Tensor:
        """One buffer for all layers, which vLLM runs one after another. Its profile run counts it."""
        if self._workspace is None or len(self._workspace) < size_bytes:  # a draft model's layer may need more
            self._workspace = None
            self._workspace = new_workspace(size_bytes, device)
        if torch.cuda.is_current_stream_capturing():  # a graph keeps the address, so this one must never be freed
            self._captured[len(self._workspace)] = self._workspace
        return self._workspace


def _is_unfused(results: Results) -> bool:
    return not any(fuses_finalize(results.problem, each.params) for each in results.result.winners)


def _seam_change(positional: tuple[Any, ...], arguments: Arguments) -> str | None:
    if positional:
        return "passes CUTLASS its arguments by position"
    if unknown := arguments.keys() - _UNDERSTOOD:
        return f"passes CUTLASS {', '.join(sorted(unknown))}"
    if missing := [name for name in _REQUIRED if arguments.get(name) is None]:
        return f"passes CUTLASS no {', '.join(sorted(missing))}"
    tokens = len(arguments["input"])
    if tokens > PIECE_MULTIPLE and not can_cut_scales(arguments.get("input_sf"), tokens, is_swizzled=True):
        return "passes CUTLASS its input's scales in another layout"
    return None


def _call_form(arguments: Arguments) -> CallForm:
    hidden, fc1 = arguments["input"], arguments["fc1_expert_weights"]
    input_dtype, weight_dtype, output_dtype = (
        str(dtype).removeprefix("torch.") for dtype in (hidden.dtype, fc1.dtype, arguments["output_dtype"])
    )
    return CallForm(
        input_dtype=input_dtype,
        input_width=hidden.shape[-1],
        weight_dtype=weight_dtype,
        output_dtype=output_dtype,
        fc1_shape=tuple(fc1.shape),
        fc2_shape=tuple(arguments["fc2_expert_weights"].shape),
        has_bias=arguments.get("fc1_expert_biases") is not None,
        top_k=arguments["token_selected_experts"].shape[-1],
        tp_size=arguments.get("tp_size", 1),
        ep_size=arguments.get("ep_size", 1),
        activation_type=int(arguments["activation_type"]),
        use_deepseek_fp8_block_scale=bool(arguments.get("use_deepseek_fp8_block_scale")),
        use_w4_group_scaling=bool(arguments.get("use_w4_group_scaling")),
        use_mxfp8_act_scaling=bool(arguments.get("use_mxfp8_act_scaling")),
    )


def _describe(form: CallForm, deterministic: bool) -> str:
    flags = [name for name, value in form._asdict().items() if value is True]
    if deterministic:
        flags.append("deterministic")
    return (
        f"{form.input_dtype} input and {form.weight_dtype} weights {list(form.fc1_shape)}, top {form.top_k}, "
        f"TP{form.tp_size}, EP{form.ep_size}{''.join(f', {flag}' for flag in flags)}. "
        f"Run `moe-autotune tune --backend {BACKEND}` with this server's flags."
    )


def _needed_bytes(form: CallForm, piece: Arguments) -> int:
    """FlashInfer's own figure for the piece."""
    from flashinfer.fused_moe import core

    num_local_experts, hidden_size, stored_width = form.fc2_shape
    weights_per_item = hidden_size // form.fc1_shape[2]
    return core.cutlass_fused_moe_workspace_size(
        len(piece["input"]),
        hidden_size,
        stored_width * weights_per_item,
        num_local_experts * form.ep_size,
        form.top_k,
        x_dtype=piece["input"].dtype,
        weight_dtype=piece["fc1_expert_weights"].dtype,
        device=piece["input"].device,
        **{name: piece[name] for name in _SIZED_BY if name in piece},
    )

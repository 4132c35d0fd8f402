"""What the plugin puts in place of vLLM's call to `cutlass_fused_moe`: our tactics, one workspace, and pieces."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moe_autotune.backends import make_runner
from moe_autotune.backends.flashinfer_cutlass.call import SCALE_TILE_COLUMNS, SCALE_TILE_ROWS
from moe_autotune.backends.flashinfer_cutlass.call_forms import BACKEND, CallForm, call_forms
from moe_autotune.backends.flashinfer_cutlass.library import call_with_workspace, profile_ids
from moe_autotune.buckets import bucket_index, even_pieces
from moe_autotune.cache.selection import CacheSet, choose
from moe_autotune.engines.vllm_log import logger
from moe_autotune.environment import current_environment
from moe_autotune.errors import CacheError, MoeAutotuneError
from moe_autotune.planning import vllm
from moe_autotune.records import digest
from moe_autotune.runtime.tactic_table import TacticTable, runnable_table, tuned_table
from moe_autotune.units import format_bytes, round_up
from moe_autotune.variables import CACHE_VARIABLE, EXPORT_SUBFOLDER

_PER_TOKEN = ("input", "token_selected_experts", "token_final_scales", "output")
_REQUIRED = {*_PER_TOKEN, "fc1_expert_weights", "fc2_expert_weights", "output_dtype", "activation_type"}
# Any other argument might have a row for each token, or change what the ids mean.
_UNDERSTOOD = _REQUIRED | {
    *("input_sf", "quant_scales", "fc1_expert_biases", "fc2_expert_biases"),
    *("swiglu_alpha", "swiglu_beta", "swiglu_limit", "tp_size", "tp_rank", "ep_size", "ep_rank"),
    *("use_deepseek_fp8_block_scale", "use_w4_group_scaling", "use_mxfp8_act_scaling", "tune_max_num_tokens"),
}


@dataclass(frozen=True)
class _Serving:
    """How one form of call is served."""

    table: TacticTable
    workspace_bytes: int


class TunedCall:
    """Takes the arguments of `cutlass_fused_moe`. A call that no valid cache covers goes to `original` unchanged."""

    def __init__(self, original: Callable[..., Any], source: str) -> None:
        self._original = original
        self._warned: set[str] = set()
        # Read now, while all ranks start together, and not at first use, when a new tune may have replaced a file.
        self._caches = self._read_caches(Path(source).expanduser())
        self._servings: dict[CallForm, _Serving | None] = {}
        self._agreed: set[CallForm] = set()
        self._workspace: torch.Tensor | None = None
        self._captured: dict[int, torch.Tensor] = {}

    def __call__(self, *positional: Any, **arguments: Any) -> Any:
        if change := _seam_change(positional, arguments):
            self._warn(f"moe-autotune is off: this vLLM {change}, unlike 0.35. Upgrade moe-autotune.")
            return self._original(*positional, **arguments)
        form, device = _call_form(arguments), arguments["input"].device
        if form not in self._servings:
            self._servings[form] = self._choose(form, device)
        if form not in self._agreed:
            self._agree(form)
        if (serving := self._servings[form]) is None:
            return self._original(**arguments)
        table = serving.table
        ours = {
            "workspace_buffer": self._shared_workspace(serving.workspace_bytes, device),
            "use_fused_finalize": not table.problem.deterministic,
        }
        for piece in _pieces(arguments, form, table):
            tactic = table.tactics[bucket_index(table.buckets, len(piece["input"]))]
            call_with_workspace(self._original, {**piece, **ours, "profile_ids": profile_ids(tactic)})
        return [arguments["output"]]

    def _read_caches(self, source: Path) -> CacheSet:
        try:
            caches = CacheSet.load(source / EXPORT_SUBFOLDER if (source / EXPORT_SUBFOLDER).is_dir() else source)
        except (CacheError, OSError) as error:
            self._warn(f"moe-autotune cannot use {CACHE_VARIABLE}: {error}")
            return CacheSet.of()
        for damage in caches.damage.values():
            self._warn(f"moe-autotune skips a cache: {damage}")
        return caches

    def _choose(self, form: CallForm, device: torch.device) -> _Serving | None:
        """A function of the caches, the environment and the form alone, and so the same on every rank."""
        here, deterministic = current_environment(device), torch.are_deterministic_algorithms_enabled()
        caller = vllm.ENGINE.cutlass.caller
        problems = [problem for problem in self._caches.problems(BACKEND) if form in call_forms(problem, caller)]
        problems = [problem for problem in problems if problem.deterministic >= deterministic]
        problems.sort(key=lambda problem: problem.deterministic)  # vLLM's own call may fuse finalize
        served = [problem for problem in problems if choose(self._caches.candidates(problem, BACKEND), here)]
        try:
            if not problems:
                raise CacheError(f"{CACHE_VARIABLE} has no {BACKEND} results for {_describe(form, deterministic)}")
            results = self._caches.find((served or problems)[0], here, BACKEND)
            table = tuned_table(results, here.device)
            runner = make_runner(table.space, device)
            runner.prepare()
            table, _ = runnable_table(table, runner)  # FlashInfer's tactics need no tool of their own
        except MoeAutotuneError as error:
            self._warn(f"moe-autotune leaves this MoE layer to vLLM, with its full workspace. {error}")
            return None
        piece_tokens = max(table.buckets[-1], _piece_multiple(table))
        serving = _Serving(table, runner.workspace_bytes(piece_tokens))
        logger.info(
            "moe-autotune serves %s, in pieces of up to %d tokens and one workspace of %s. %s",
            table.problem,
            piece_tokens,
            format_bytes(serving.workspace_bytes),
            " ".join(runner.notes(piece_tokens)),
        )
        return serving

    def _agree(self, form: CallForm) -> None:
        """Step aside on all ranks unless all chose alike, the first time that they tune together.

        FlashInfer's tuner reduces over its group in every call, so a rank that used it would wait for ever for one
        that did not. That is also the one time when the ranks are sure to be making the same calls.
        """
        tuner = sys.modules.get("flashinfer.autotuner")
        group = tuner.get_autotune_process_group() if tuner and tuner.AutoTuner.get().is_tuning_mode else None
        if group is None:
            return
        serving = self._servings[form]
        choice = serving and digest(serving.table.problem, serving.table.buckets, serving.table.tactics)
        choices: list[str | None] = [None] * torch.distributed.get_world_size(group)
        torch.distributed.all_gather_object(choices, choice, group=group)
        self._agreed.add(form)
        if others := [str(rank) for rank, theirs in enumerate(choices) if theirs != choice]:
            self._servings[form] = None
            if not any(self._servings.values()):
                self._workspace = None
            self._warn(
                f"moe-autotune leaves this MoE layer to vLLM on all ranks, since rank {', '.join(others)} found other "
                f"results than this one. Give every node the same {CACHE_VARIABLE}."
            )

    def _shared_workspace(self, size_bytes: int, device: torch.device) -> torch.Tensor:
        """One buffer for all layers, which vLLM runs one after another. Its profile run counts it."""
        if self._workspace is None or len(self._workspace) < size_bytes:  # a draft model's layer may need more
            self._workspace = None
            with torch.inference_mode(False):
                self._workspace = torch.empty(size_bytes, dtype=torch.uint8, device=device)
        if torch.cuda.is_current_stream_capturing():  # a graph keeps the address, so this one must never be freed
            self._captured[len(self._workspace)] = self._workspace
        return self._workspace

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)


def _seam_change(positional: tuple[Any, ...], arguments: dict[str, Any]) -> str | None:
    if positional:
        return "passes CUTLASS its arguments by position"
    if unknown := arguments.keys() - _UNDERSTOOD:
        return f"passes CUTLASS {', '.join(sorted(unknown))}"
    if missing := [name for name in _REQUIRED if arguments.get(name) is None]:
        return f"passes CUTLASS no {', '.join(sorted(missing))}"
    return None


def _call_form(arguments: dict[str, Any]) -> CallForm:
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
    flags = [name for name, value in form._asdict().items() if value is True] + ["deterministic"] * deterministic
    return (
        f"{form.input_dtype} input and {form.weight_dtype} weights {list(form.fc1_shape)}, top {form.top_k}, "
        f"TP{form.tp_size}, EP{form.ep_size}{''.join(f', {flag}' for flag in flags)}. "
        f"Run `moe-autotune tune --backend {BACKEND}` with this server's flags."
    )


def _piece_multiple(table: TacticTable) -> int:
    """Swizzled input scales interleave 128 rows, so they can be cut only between such tiles."""
    return SCALE_TILE_ROWS if table.problem.format.is_four_bit else 1


def _pieces(arguments: dict[str, Any], form: CallForm, table: TacticTable) -> Iterator[dict[str, Any]]:
    """The arguments for each piece, as views."""
    pieces = even_pieces(len(arguments["input"]), table.buckets[-1], _piece_multiple(table))
    if len(pieces) == 1:
        yield arguments
        return
    scales, group = arguments.get("input_sf"), table.problem.format.scale_group
    for rows in pieces:
        piece = {**arguments, **{name: arguments[name][rows] for name in _PER_TOKEN}}
        if group and scales is not None:
            row_bytes = round_up(form.fc2_shape[1] // group, SCALE_TILE_COLUMNS)
            end = round_up(rows.stop, SCALE_TILE_ROWS)
            piece["input_sf"] = scales.view(torch.uint8).view(-1)[rows.start * row_bytes : end * row_bytes]
        yield piece

"""Which CUDA graphs SGLang captures, and what it reserves for them (`srt/arg_groups/cuda_graph_hook.py`)."""

from typing import TYPE_CHECKING

from moe_autotune.core.device import Device
from moe_autotune.server.model import Model

if TYPE_CHECKING:
    from moe_autotune.engines.sglang.deployment import SglangDeployment

# Up to so many tokens, it captures a graph of prefill at every so many.
_PREFILL_STEPS = ((32, 4), (256, 16), (512, 32), (1024, 64), (4096, 256), (2**31, 512))
_PREFILL_GRAPH_MIB, _LATENT_PREFILL_MIB = 8, 1536
_DEEPEP_GRAPH_TOKENS = 2048
_EXCHANGES_IN_GRAPHS = (None, "deepep", "deepep_v2", "megamoe", "flashinfer_nvlink_one_sided", "flashinfer_megamoe")


def has_decode_graphs(deployment: "SglangDeployment") -> bool:
    if backend := deployment.cuda_graph_backend_decode:
        return backend != "disabled"
    is_off = deployment.enforce_eager or deployment.disable_decode_cuda_graph
    return not (is_off or _only_prefills(deployment))


def graph_seqs(deployment: "SglangDeployment", device: Device | None) -> int:
    """The largest batch of decodes that it captures on one attention rank, unless those graphs are off."""
    if given := deployment.cuda_graph_bs_decode or deployment.cuda_graph_max_bs_decode:
        return given
    rules, requests = deployment.rules, deployment.max_num_seqs
    tier = rules.tier(device)
    default = tier.wide_graph_seqs if deployment.tensor_parallel_size >= 4 else tier.graph_seqs
    if requests and rules["requests_raise_graphs"]:
        return max(requests // deployment.seqs_ranks, 1)
    return min(requests, default) if requests and rules["requests_lower_graphs"] else default


def prefill_graph_tokens(deployment: "SglangDeployment", model: Model, device: Device | None) -> int:
    """The largest batch of prefill that it captures, or 0."""
    if not _has_prefill_graphs(deployment, model, device):
        return 0
    if deployment.cuda_graph_max_bs_prefill:
        return deployment.cuda_graph_max_bs_prefill
    tokens = deployment.chunk_tokens(device)
    if model.body.is_latent:
        tokens = min(tokens, deployment.rules["latent_graph_tokens"])
    if deployment.exchange == "deepep":
        tokens = _DEEPEP_GRAPH_TOKENS
    return max(min(tokens, deployment.max_total_tokens or tokens), 0)


def reserve_mib(deployment: "SglangDeployment", model: Model, device: Device) -> float:
    rules, seqs, ranks = deployment.rules, graph_seqs(deployment, device), deployment.seqs_ranks
    total_mib = 2.0 * seqs if has_decode_graphs(deployment) or rules["reserves_for_no_graphs"] else 0
    if ranks > 1 and not _only_prefills(deployment):
        total_mib += seqs * ranks * (4.5 if seqs > 300 else 3)
    if not _has_prefill_graphs(deployment, model, device):
        return total_mib
    if deployment.exchange == "deepep":
        total_mib += rules["deepep_prefill_mib"]
    if model.body.is_latent:
        return total_mib + _LATENT_PREFILL_MIB
    return total_mib + _PREFILL_GRAPH_MIB * _count_prefill_graphs(prefill_graph_tokens(deployment, model, device))


def _only_prefills(deployment: "SglangDeployment") -> bool:
    """Older releases treat such a server like any other."""
    return deployment.disaggregation_mode == "prefill" and bool(deployment.rules["reserves_by_role"])


def _has_prefill_graphs(deployment: "SglangDeployment", model: Model, device: Device | None) -> bool:
    if backend := deployment.cuda_graph_backend_prefill:
        return backend != "disabled"
    rules = deployment.rules
    # Where the two phases have no flags of their own yet, --disable-cuda-graph leaves these alone.
    is_eager = deployment.enforce_eager and rules.has_flag("--disable-prefill-cuda-graph")
    if is_eager or deployment.disable_prefill_cuda_graph or deployment.disaggregation_mode == "decode":
        return False
    if deployment.enable_two_batch_overlap or deployment.attn_cp_size > 1:
        return False
    if deployment.enable_multimodal and model.architecture.startswith("Llama4"):  # asked about without its tower
        return False
    is_taken = rules.of_class("prefill_graphs", model, device) is not False
    return is_taken and _features(deployment).isdisjoint(rules["without_prefill_graphs"])


def _features(deployment: "SglangDeployment") -> set[str]:
    """Those in use, of the ones that turn graphs of prefill off in some release."""
    uses = {
        "attention_dp": deployment.seqs_ranks > 1,
        "pipeline": deployment.pipeline_parallel_size > 1,
        "speculation": deployment.speculative_method is not None,
        "deepep": deployment.exchange is not None,
        "other_exchange": deployment.exchange not in _EXCHANGES_IN_GRAPHS,
        "lora": deployment.has_lora,
        "eplb": deployment.enable_eplb,
        "offload": deployment.cpu_offload_gb > 0,
        "determinism": deployment.enable_deterministic_inference,
        "prefill_server": deployment.disaggregation_mode == "prefill",
    }
    return {name for name, is_used in uses.items() if is_used}


def _count_prefill_graphs(tokens: int) -> int:
    count = start = 0
    for end, step in _PREFILL_STEPS:
        count += max(min(tokens, end) - start, 0) // step
        start = end
    return count

"""The default of --mem-fraction-static: what activations and graphs leave (`srt/arg_groups/memory_hook.py`)."""

from typing import TYPE_CHECKING

from moe_autotune.core.device import Device
from moe_autotune.core.units import GIB, MIB
from moe_autotune.engines.sglang import graphs
from moe_autotune.server.model import Model

if TYPE_CHECKING:
    from moe_autotune.engines.sglang.deployment import SglangDeployment

_LEAST_RESERVE_MIB = 10 * 1024  # on GPUs above 60 GiB
_USUAL_TOWER = (24, 1024)  # the layers and hidden size that it compares a tower with


def default_share(deployment: "SglangDeployment", model: Model, device: Device) -> float:
    rules = deployment.rules
    reserve_mib = 512 + 1.5 * max(_activation_tokens(deployment, device), 2048)
    reserve_mib += 128 * deployment.tensor_parallel_size * deployment.pipeline_parallel_size
    reserve_mib += graphs.reserve_mib(deployment, model, device)
    if device.memory_bytes > 60 * GIB:
        reserve_mib = max(reserve_mib, _LEAST_RESERVE_MIB)

    if deployment.exchange == "deepep" and graphs.has_decode_graphs(deployment):
        reserve_mib += rules["deepep_mib"]
    if deployment.has_draft:
        reserve_mib += rules["whole_draft_mib" if deployment.speculative_method == "standalone" else "draft_mib"]
    share = max(1 - reserve_mib * MIB / device.memory_bytes, 0.0)
    return round(share * _tower_factor(deployment, model), 3)


def has_tower(deployment: "SglangDeployment", model: Model) -> bool:
    """Whether it loads the checkpoint's vision tower. For some classes it does so only when told to."""
    is_off = deployment.rules.get(f"tower_factor {model.architecture}") == 1 and not deployment.enable_multimodal
    return bool(model.body.tower_parameters) and not (deployment.language_model_only or is_off)


def _activation_tokens(deployment: "SglangDeployment", device: Device) -> int:
    if deployment.disaggregation_mode == "decode" and deployment.rules["reserves_by_role"]:
        requests = deployment.max_num_seqs or graphs.graph_seqs(deployment, device)
        return requests * (deployment.speculative_num_draft_tokens or 1)
    chunk_tokens = deployment.chunk_tokens(device)
    return chunk_tokens if chunk_tokens > 0 else deployment.max_prefill_tokens


def _tower_factor(deployment: "SglangDeployment", model: Model) -> float:
    """It leaves room for encoding images, by the tower's size."""
    rules = deployment.rules
    only_decodes = deployment.disaggregation_mode == "decode" and not rules["decoders_reserve_for_towers"]
    if not has_tower(deployment, model) or only_decodes or deployment.disable_multimodal:
        return 1
    layers, hidden_size = model.body.vision_shape or _USUAL_TOWER
    usual_layers, usual_hidden_size = _USUAL_TOWER
    growth = layers * hidden_size**2 / (usual_layers * usual_hidden_size**2) - 1
    by_size = 0.95 * min(max(1 - growth / 10, 0.8), 1.05)
    # Some classes name those sizes in a way that it overlooks, so its own answer comes first.
    asked = rules.get(f"tower_factor {model.architecture}") or 1
    return float(asked if asked < 1 else by_size)

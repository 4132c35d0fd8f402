"""How the weights that SGLang keeps differ from the checkpoint's."""

from dataclasses import replace

from moe_autotune.engines.sglang.deployment import SglangDeployment
from moe_autotune.engines.sglang.kernels import widens_experts
from moe_autotune.engines.sglang.share import has_tower
from moe_autotune.server.rank import Rank
from moe_autotune.server.weights import PipelineStage, shards_of

_ROTARY_BYTES = 4


def loaded_stage(rank: Rank) -> PipelineStage:
    deployment, model, stage = rank.deployment, rank.model, rank.stage
    assert isinstance(deployment, SglangDeployment)
    expert_bytes = stage.expert_bytes
    if rank.kernel and widens_experts(rank.kernel.name, model):
        expert_bytes = int(expert_bytes * model.dtype_bytes / model.expert_bytes_per_weight)
    if not stage.layers:
        return replace(stage, expert_bytes=expert_bytes)

    other_bytes = stage.other_bytes + _absorbed_bytes(rank)
    other_bytes += model.body.rotary_values * (_ROTARY_BYTES - model.dtype_bytes)
    if not (has_tower(deployment, model) or deployment.language_model_only):
        other_bytes -= model.body.tower_parameters * model.dtype_bytes // deployment.dense_tp_size
    if (head := model.body.head) and stage.is_last and not deployment.enable_dp_lm_head:
        # All of --tp-size splits the head, where the embedding follows attention.
        head_bytes = int(head.outputs * head.inputs * (head.storage.bytes_per_weight if head.storage else 2))
        other_bytes += head_bytes // deployment.tensor_parallel_size - head_bytes // deployment.dense_tp_size
    return replace(stage, expert_bytes=expert_bytes, other_bytes=other_bytes)


def _absorbed_bytes(rank: Rank) -> int:
    """Latent attention keeps `kv_b_proj` a second time in 16 bits, as `w_kc` and `w_vc`."""
    matrices = [each for layer in rank.stage.layers for each in layer.matrices if each.name == "kv_b_proj"]
    values = sum(each.outputs * each.inputs // shards_of(each, rank.deployment) for each in matrices)
    return values * rank.model.dtype_bytes

"""How the weights that SGLang keeps differ from the checkpoint's."""

from dataclasses import replace

from moe_autotune.engines.sglang.deployment import SglangDeployment
from moe_autotune.engines.sglang.kernels import widens_experts
from moe_autotune.engines.sglang.share import has_tower
from moe_autotune.server.body import Matrix
from moe_autotune.server.model import Model
from moe_autotune.server.rank import Rank
from moe_autotune.server.weights import PipelineStage, shards_of

_ROTARY_BYTES = 4


def loaded_stage(rank: Rank[SglangDeployment]) -> PipelineStage:
    deployment, model, stage = rank.deployment, rank.model, rank.stage
    expert_bytes = stage.expert_bytes
    if rank.kernel and widens_experts(rank.kernel.name, model):
        expert_bytes = int(expert_bytes * model.dtype_bytes / model.expert_bytes_per_weight)
    if not stage.layers:
        return replace(stage, expert_bytes=expert_bytes)

    other_bytes = stage.other_bytes + _absorbed_bytes(rank)
    other_bytes += model.body.rotary_values * (_ROTARY_BYTES - model.dtype_bytes)
    if not (has_tower(deployment, model) or deployment.language_model_only):
        other_bytes -= model.body.tower_parameters * model.dtype_bytes // deployment.dense_tp_size
    if stage.is_last:
        other_bytes += _more_table_bytes(deployment, model)
    return replace(stage, expert_bytes=expert_bytes, other_bytes=other_bytes)


def _more_table_bytes(deployment: SglangDeployment, model: Model) -> int:
    """All of --tp-size splits the head, where the embedding follows attention."""
    head_bytes, embedding_bytes = (_whole_bytes(table, model) for table in (model.body.head, model.body.embedding))
    head_ranks = deployment.dense_tp_size if deployment.enable_dp_lm_head else deployment.tensor_parallel_size
    more_bytes = head_bytes // head_ranks - head_bytes // deployment.dense_tp_size
    if deployment.loads_draft_layers:  # the draft has both tables of its own until the cache has been sized
        more_bytes += head_bytes // head_ranks + embedding_bytes // deployment.dense_tp_size
    return more_bytes


def _whole_bytes(table: Matrix | None, model: Model) -> int:
    if table is None:
        return 0
    return int(table.outputs * table.inputs * (table.storage.bytes_per_weight if table.storage else model.dtype_bytes))


def _absorbed_bytes(rank: Rank[SglangDeployment]) -> int:
    """Latent attention keeps `kv_b_proj` a second time in 16 bits, as `w_kc` and `w_vc`."""
    matrices = [each for layer in rank.stage.layers for each in layer.matrices if each.name == "kv_b_proj"]
    values = sum(each.outputs * each.inputs // shards_of(each, rank.deployment) for each in matrices)
    return values * rank.model.dtype_bytes

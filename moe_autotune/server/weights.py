"""The weights on one GPU of each pipeline stage."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from moe_autotune.core.problem import Problem
from moe_autotune.core.units import GIB, ceil_div
from moe_autotune.server.body import Matrix, ModelLayer, Split
from moe_autotune.server.deployment import Deployment
from moe_autotune.server.model import Model

_ONLINE_FP8_BYTES = 1


@dataclass(frozen=True, kw_only=True)
class PipelineStage:
    """One pipeline stage, or without pipeline parallelism the whole model. Bytes are per GPU."""

    layers: tuple[ModelLayer, ...]  # with any draft layers
    expert_bytes: int
    other_bytes: int
    is_sized: bool  # otherwise `other_bytes` is a lower bound
    is_first: bool = True
    is_last: bool = True

    @property
    def weights_bytes(self) -> int:
        return self.expert_bytes + self.other_bytes


def find_stages(deployment: Deployment, model: Model, shard: Problem, fused_shared_experts: int) -> list[PipelineStage]:
    """`shard` is the largest rank's, as the kernel pads it."""
    body, count = model.body, deployment.pipeline_parallel_size
    if not body.layers:
        return [_stage_of_experts(deployment, model, shard)]
    sizer = _Sizer(deployment, model, shard, fused_shared_experts)
    stages = []
    for number, layers in enumerate(_divided(body.layers, count, deployment.fills_last_stages)):
        is_first, is_last = number == 0, number == count - 1
        if is_last and deployment.loads_draft_layers:
            layers += body.draft_layers
        counts = Counter(layers).items()
        other_bytes = sum(sizer.other_bytes(layer) * times for layer, times in counts)
        expert_bytes = sum(sizer.expert_bytes(layer) * times for layer, times in counts)
        stage = PipelineStage(
            layers=layers,
            expert_bytes=max(expert_bytes - int(deployment.cpu_offload_gb * GIB), 0),
            other_bytes=other_bytes + sizer.end_bytes(is_first, is_last),
            is_sized=body.weights_gap is None,
            is_first=is_first,
            is_last=is_last,
        )
        stages.append(stage)
    return stages


def _divided(layers: Sequence[ModelLayer], count: int, fills_last: bool) -> list[tuple[ModelLayer, ...]]:
    """Leftover layers go to the later stages. An engine may spare the last, which also holds the output head."""
    share, leftover = divmod(len(layers), count)
    end = count if fills_last else count - 1
    sizes = [share + (end - leftover <= number < end) for number in range(count)]
    return [tuple(layers[start:stop]) for start, stop in pairwise(accumulate(sizes, initial=0))]


def _stage_of_experts(deployment: Deployment, model: Model, shard: Problem) -> PipelineStage:
    """For a model whose other weights are known only from the size of its files, if at all."""
    stages = deployment.pipeline_parallel_size
    expert_bytes = _layer_expert_bytes(shard, model.expert_bytes_per_weight) * ceil_div(model.num_moe_layers, stages)
    matrices = 2 + model.activation.gated
    parameters = model.num_moe_layers * model.num_experts * matrices * model.hidden_size * model.intermediate_size
    beyond_bytes = (model.checkpoint_bytes or 0) - int(parameters * model.expert_bytes_per_weight)
    # Files smaller than the experts are a partial download, or only pointers.
    other_bytes = ceil_div(max(beyond_bytes, 0), deployment.dense_tp_size * stages)
    return PipelineStage(layers=(), expert_bytes=expert_bytes, other_bytes=other_bytes, is_sized=beyond_bytes >= 0)


def _layer_expert_bytes(shard: Problem, bytes_per_weight: float) -> int:
    bias_bytes = (shard.up_size + shard.hidden_size) * shard.hidden_item_bytes if shard.has_bias else 0
    return shard.num_local_experts * (int(shard.expert_parameters * bytes_per_weight) + bias_bytes)


def is_converted(matrix: Matrix, model: Model) -> bool:
    """To FP8, as it loads."""
    return matrix.may_quantize and model.checkpoint.method == "online" and model.precision.facts.is_fp8


def shards_of(matrix: Matrix, deployment: Deployment) -> int:
    """Into how many distinct parts the ranks cut a matrix."""
    if matrix.split is Split.COPIED:
        return 1
    ranks = deployment.dense_tp_size
    if matrix.is_shared_expert:
        ranks = deployment.shared_expert_tp_size
    elif matrix.is_mlp:
        ranks = deployment.mlp_tp_size
    return min(ranks, matrix.most_shards or ranks)


@dataclass(frozen=True)
class _Sizer:
    deployment: Deployment
    model: Model
    shard: Problem
    fused_shared_experts: int

    def expert_bytes(self, layer: ModelLayer) -> int:
        if not layer.has_experts:
            return 0
        model = self.model
        bytes_per_weight = model.dtype_bytes if layer.has_wide_experts else model.expert_bytes_per_weight
        return _layer_expert_bytes(self.shard, bytes_per_weight)

    def other_bytes(self, layer: ModelLayer) -> int:
        total_bytes = 0
        for matrix in layer.matrices:
            if matrix.is_shared_expert and self.fused_shared_experts:
                continue  # it is among the routed ones
            plain_bytes = _ONLINE_FP8_BYTES if is_converted(matrix, self.model) else self.model.dtype_bytes
            total_bytes += self._matrix_bytes(matrix, plain_bytes)
        return total_bytes

    def end_bytes(self, is_first: bool, is_last: bool) -> int:
        """What lies outside the layers."""
        body, deployment, dtype_bytes = self.model.body, self.deployment, self.model.dtype_bytes
        tables = [body.embedding] if is_first or (is_last and body.head is None) else []
        tables += [body.head] if is_last else []
        table_bytes = sum(self._matrix_bytes(table, dtype_bytes) for table in tables if table)
        tower_bytes = 0 if deployment.language_model_only else body.tower_parameters * dtype_bytes
        if deployment.mm_encoder_tp_mode != "data":  # which gives each rank a copy
            tower_bytes //= deployment.dense_tp_size
        return table_bytes + tower_bytes + body.rotary_values * dtype_bytes

    def _matrix_bytes(self, matrix: Matrix, plain_bytes: int) -> int:
        bytes_per_weight = matrix.storage.bytes_per_weight if matrix.storage else plain_bytes
        return int(matrix.outputs * matrix.inputs * bytes_per_weight) // shards_of(matrix, self.deployment)

"""What vLLM's models do around the MoE kernel, which a timing of the layer must copy, or leaves out."""

from dataclasses import replace

from moe_autotune.core.buckets import MAX_TOKENS, bucket_index, bucket_ladder
from moe_autotune.core.device import Device
from moe_autotune.core.formats import Precision
from moe_autotune.engines.layer.setup import ServerSetup
from moe_autotune.engines.vllm.deployment import VllmDeployment
from moe_autotune.engines.vllm.layer_facts import settled_all2all
from moe_autotune.server.kernel import Kernel, Refusal
from moe_autotune.server.model import Model

# For each kernel, how the names of the model classes begin that ask it for `FusedMoEConfig.defer_moe_finalize`.
_DEFERRING = {
    ("flashinfer_trtllm", Precision.MXFP4): ("DeepseekV41", "KimiK3", "KimiLinear"),
    ("flashinfer_trtllm", Precision.NVFP4): ("KimiK3", "KimiLinear", "MiniMaxM3", "Beam"),
    ("marlin", Precision.MXFP4): ("DeepseekV41",),
}


def complete_setup(
    setup: ServerSetup, deployment: VllmDeployment, model: Model, kernel: Kernel | Refusal, device: Device
) -> ServerSetup:
    # FlashInfer keeps a size's tactic under the next bucket up, all of which it then serves.
    buckets = bucket_ladder(MAX_TOKENS)
    return replace(
        setup,
        dp_size=deployment.data_parallel_size,
        pcp_size=deployment.prefill_context_parallel_size,
        sp_size=deployment.tensor_parallel_size if deployment.is_sequence_parallel else 1,
        all2all=settled_all2all(deployment, model, device) or setup.all2all,
        has_eplb=deployment.enable_eplb,
        has_lora=deployment.enable_lora,
        input_quantization=deployment.moe_input_quantization,
        startup_tuned_tokens=buckets[bucket_index(buckets, setup.batch_limit)],
    )


def defers_finalize(deployment: VllmDeployment, model: Model, kernel: Kernel) -> bool:
    """Whether the sum over experts can go into the all-reduce, as `use_deferred_moe_finalize` decides."""
    problem = kernel.problem
    is_plain_tp = problem.ep_size == 1 and 1 < problem.tp_size == deployment.tensor_parallel_size
    if not is_plain_tp or kernel.hidden_size != problem.hidden_size:
        return False
    return model.architecture.startswith(_DEFERRING.get((kernel.name, problem.precision), ()))

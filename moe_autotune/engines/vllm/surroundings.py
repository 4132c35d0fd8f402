"""What vLLM's models do around the MoE kernel, which a timing of the layer leaves out."""

from moe_autotune.core.formats import Precision
from moe_autotune.server.deployment import Deployment
from moe_autotune.server.kernel import Kernel
from moe_autotune.server.model import Model

# For each kernel, how the names of the model classes begin that ask it for `FusedMoEConfig.defer_moe_finalize`.
_DEFERRING = {
    ("flashinfer_trtllm", Precision.MXFP4): ("DeepseekV41", "KimiK3", "KimiLinear"),
    ("flashinfer_trtllm", Precision.NVFP4): ("KimiK3", "KimiLinear", "MiniMaxM3", "Beam"),
    ("marlin", Precision.MXFP4): ("DeepseekV41",),
}


def defers_finalize(deployment: Deployment, model: Model, kernel: Kernel) -> bool:
    """Whether the sum over experts can go into the all-reduce, as `use_deferred_moe_finalize` decides."""
    problem = kernel.problem
    is_plain_tp = problem.ep_size == 1 and 1 < problem.tp_size == deployment.tensor_parallel_size
    if not is_plain_tp or kernel.hidden_size != problem.hidden_size:
        return False
    return model.architecture.startswith(_DEFERRING.get((kernel.name, problem.precision), ()))

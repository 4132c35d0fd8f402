"""The planned kernel against the installed vLLM's own selection. A release that changes its rules fails here."""

import itertools
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest

from moe_autotune.core.device import Device
from moe_autotune.core.formats import Precision
from moe_autotune.engines.vllm.deployment import VllmDeployment
from moe_autotune.engines.vllm.kernels import KERNEL_NAMES
from moe_autotune.planning.job import Job
from moe_autotune.readers.models.activations import ACTIVATIONS
from moe_autotune.server.checkpoint import Checkpoint
from moe_autotune.server.kernel import Kernel
from moe_autotune.server.model import Model, Router
from tests.engines import vllm_selection

MODEL = Model(name="made up", num_experts=64, top_k=4, hidden_size=2048, intermediate_size=1536)
FORMS = {
    "bf16": {},
    "fp8_static": {"precision": Precision.FP8},
    "fp8_dynamic": {"precision": Precision.FP8, "checkpoint": Checkpoint(dynamic_inputs=True)},
    "fp8_channel": {"precision": Precision.FP8, "per_channel": True},
    "fp8_block": {"precision": Precision.FP8_BLOCK},
    "nvfp4": {"precision": Precision.NVFP4},
    "nvfp4_weights": {"precision": Precision.NVFP4, "checkpoint": Checkpoint(weights_only=True)},
    "gpt_oss": {"precision": Precision.MXFP4, "family": "gpt_oss", "hidden_size": 2880},
    "mxfp4": {"precision": Precision.MXFP4},
    "int4": {"precision": Precision.INT4},
}
EXPERT_KINDS = {
    "silu": {},
    "gelu": {"activation": ACTIVATIONS["geglu"]},
    "gelu_tanh": {"activation": ACTIVATIONS["geglu_tanh"]},
    "relu2_no_mul": {"activation": ACTIVATIONS["relu2"]},
    "swigluoai": {"activation": ACTIVATIONS["swigluoai"], "has_bias": True},
    "swigluoai_uninterleave": {"activation": ACTIVATIONS["swigluoai"]},
}
ALL2ALL = (
    *("allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency", "deepep_v2"),
    *("flashinfer_nvlink_one_sided", "flashinfer_nvlink_two_sided"),
)
SENDING = {"data_parallel_size": 2, "enable_expert_parallel": True}
LAYOUTS = (
    *({"tensor_parallel_size": size} for size in (1, 2, 8)),
    {"data_parallel_size": 2},
    {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    {"tensor_parallel_size": 2, "enable_expert_parallel": True, "enable_eplb": True},
    {"prefill_context_parallel_size": 2, "enable_expert_parallel": True},
    {"tensor_parallel_size": 2, **SENDING},
    {"enable_lora": True},
    *({**SENDING, "all2all_backend": name} for name in ALL2ALL),
)


@pytest.fixture(scope="module")
def vllm_process():
    pytest.importorskip("compressed_tensors")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


def cases():
    """Every form, layout and --moe-backend. Half have the form's usual activation and router, and half draw theirs."""
    draw = random.Random(0)
    for form, layout, name, is_usual in itertools.product(FORMS, LAYOUTS, ("auto", *KERNEL_NAMES), (True, False)):
        activation = ("swigluoai" if form == "gpt_oss" else "silu") if is_usual else draw.choice(list(EXPERT_KINDS))
        router = Router.SOFTMAX if is_usual else draw.choice(list(Router))
        model = replace(MODEL, router=router, **FORMS[form], **EXPERT_KINDS[activation])
        deployment = VllmDeployment(**{"all2all_backend": ALL2ALL[0], **layout}, moe_backend=name)
        yield form, Job(model=model, deployment=deployment), activation, deployment.all2all_backend


@pytest.mark.parametrize("arch", [80, 89, 90, 100, 120])
def test_the_class_its_block_and_its_padding_are_vllms(vllm_process, arch):
    device, asked = Device(name="GPU", arch=arch), list(cases())
    answers = vllm_process.submit(vllm_selection.select, arch, asked).result()
    wrong, accepted = [], 0
    for (form, job, activation, _), theirs in zip(asked, answers, strict=True):
        kernel, ours = job.kernel(device), None
        if isinstance(kernel, Kernel):
            accepted += 1
            sizes = (kernel.hidden_size, kernel.intermediate_size) if theirs and theirs[2] else None
            ours = (kernel.experts_class, kernel.fp8_block, sizes)
        if ours != theirs:
            changed = dict(vars(job.deployment).items() - vars(VllmDeployment()).items())
            wrong.append(f"{form} {activation} {job.model.router.name} {changed}: {ours}, not {theirs}")
    assert not wrong, "\n".join(wrong)
    assert len(asked) / 10 < accepted < len(asked) / 2

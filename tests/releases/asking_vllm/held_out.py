"""Holds `plan` to vLLM's own choices, on random jobs. Nothing of vLLM's selection is replaced here."""

import dataclasses
import random
from dataclasses import replace

from moe_autotune.core.device import Device
from moe_autotune.core.formats import Precision
from moe_autotune.engines.vllm import attention as our_attention
from moe_autotune.engines.vllm.deployment import VllmDeployment
from moe_autotune.engines.vllm.experts import KERNEL_NAMES
from moe_autotune.engines.vllm.layer_facts import layer_features, settled_all2all
from moe_autotune.planning.job import Job
from moe_autotune.readers.models.activations import ACTIVATIONS
from moe_autotune.server.body import Attention, Body, ModelLayer
from moe_autotune.server.checkpoint import Checkpoint
from moe_autotune.server.kernel import UNKNOWN, Kernel
from moe_autotune.server.model import Model, Router
from tests.releases.asking_vllm import attention, layers, machine

_COMPRESSED = Checkpoint(method="compressed_tensors")
_WEIGHTS_ONLY = replace(_COMPRESSED, weights_only=True)
_FORMS = {
    "float": {},
    "fp8_static": {"precision": Precision.FP8},
    "fp8_dynamic": {"precision": Precision.FP8, "checkpoint": Checkpoint(dynamic_inputs=True)},
    "fp8_block": {"precision": Precision.FP8_BLOCK},
    "modelopt_fp8": {"precision": Precision.FP8, "checkpoint": Checkpoint(method="modelopt")},
    "compressed_fp8": {"precision": Precision.FP8, "checkpoint": _COMPRESSED},
    "fp8_channel": {"precision": Precision.FP8, "per_channel": True},
    "compressed_fp8_block": {"precision": Precision.FP8_BLOCK, "checkpoint": _COMPRESSED},
    "nvfp4": {"precision": Precision.NVFP4},
    "nvfp4_weights": {"precision": Precision.NVFP4, "checkpoint": Checkpoint(weights_only=True)},
    "compressed_nvfp4_weights": {"precision": Precision.NVFP4, "checkpoint": _WEIGHTS_ONLY},
    "gpt_oss": {"precision": Precision.MXFP4, "family": "gpt_oss"},
    "mxfp4": {"precision": Precision.MXFP4},
    "deepseek_v4": {"precision": Precision.MXFP4, "family": "deepseek_v4"},
    "compressed_mxfp4": {"precision": Precision.MXFP4, "checkpoint": _COMPRESSED},
    "compressed_mxfp4_weights": {"precision": Precision.MXFP4, "checkpoint": _WEIGHTS_ONLY},
    "int4": {"precision": Precision.INT4, "checkpoint": replace(_WEIGHTS_ONLY, group_size=32)},
    "int4_zero_points": {
        "precision": Precision.INT4,
        "checkpoint": replace(_WEIGHTS_ONLY, group_size=64, has_zero_points=True),
    },
    "awq": {"precision": Precision.INT4, "checkpoint": Checkpoint(method="awq", group_size=128)},
    "gptq": {"precision": Precision.INT4, "checkpoint": Checkpoint(method="gptq", group_size=128)},
}
_GPT_OSS = {"activation": ACTIVATIONS["swigluoai"], "has_bias": True}
_EXPERTS = (
    *({"activation": activation} for activation in ACTIVATIONS.values()),
    {"activation": replace(ACTIVATIONS["swiglu"], limit=10.0)},
    _GPT_OSS,
)
_EP = {"enable_expert_parallel": True}
_LAYOUTS = (
    *({"tensor_parallel_size": size} for size in (1, 2, 4, 8)),
    {"data_parallel_size": 2},
    {"tensor_parallel_size": 2, **_EP},
    {"prefill_context_parallel_size": 2, **_EP},
    *({"tensor_parallel_size": size, "data_parallel_size": 2, **_EP} for size in (1, 1, 2)),
)
_RARE_SETTINGS = (
    *(("enable_lora", True), ("enable_deterministic_inference", True), ("use_flashinfer_int4", True)),
    *(("use_deep_gemm", True), ("use_deep_gemm", False), ("moe_input_quantization", "mxfp8")),
)


def _job(draw, release):
    form = draw.choice(list(_FORMS))
    is_usual = draw.random() < 0.6
    model = Model(
        name="made up",
        num_experts=draw.choice((32, 128, 160, 384, 896)),
        top_k=4,
        hidden_size=2880 if form == "gpt_oss" else draw.choice((2048, 2688, 2816, 4096, 7168)),
        intermediate_size=2880 if form == "gpt_oss" else draw.choice((512, 768, 1536, 2048, 2688)),
        router=Router.SOFTMAX if is_usual else draw.choice(list(Router)),
        **_FORMS[form],
        **(_GPT_OSS if form == "gpt_oss" else {} if is_usual else draw.choice(_EXPERTS)),
    )
    settings = dict(draw.choice(_LAYOUTS))
    settings |= {name: value for name, value in _RARE_SETTINGS if draw.random() < 0.06}
    settings["enable_eplb"] = "enable_expert_parallel" in settings and draw.random() < 0.2
    if "data_parallel_size" in settings and draw.random() < 0.7:
        exchanges = VllmDeployment(release=release).rules["layouts"]
        settings["all2all_backend"] = draw.choice(exchanges[exchanges.index("allgather_reducescatter") :])
    names = [name for name in KERNEL_NAMES if name in VllmDeployment(release=release).rules["kernels"]]
    kernel = "auto" if draw.random() < 0.5 else draw.choice(names)
    return form, Job(model=model, deployment=VllmDeployment(release=release, moe_backend=kernel, **settings))


def _real_config(job, device, question):
    """With the job's own sizes and ranks, where the rules were drawn with one of each kind."""
    deployment, problem, config = job.deployment, job.problems()[0], layers.layer_config(question)
    parallel = replace(
        config.moe_parallel_config,
        tp_size=problem.tp_size,
        ep_size=problem.ep_size,
        dp_size=deployment.data_parallel_size,
        pcp_size=deployment.prefill_context_parallel_size,
        sp_size=deployment.tensor_parallel_size if deployment.is_sequence_parallel else 1,
        use_ep=problem.ep_size > 1,
        all2all_backend=settled_all2all(deployment, job.model, device) or deployment.all2all_backend,
        enable_eplb=deployment.enable_eplb,
    )
    given = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    given |= {
        "moe_parallel_config": parallel,
        "num_experts": problem.num_experts,
        "num_local_experts": problem.num_local_experts,
        "hidden_dim": job.model.hidden_size,
        "intermediate_size": job.model.intermediate_size,
        "intermediate_size_per_partition": problem.intermediate_size,
        **dict.fromkeys(("hidden_dim_unpadded", "intermediate_size_per_partition_unpadded")),
    }
    return layers.made(type(config), **given)


def kernels(release, count, seed):
    """For each job, a description, what `plan` says and what vLLM builds: a `Kernel` or `Refusal`, and a layer or None.

    Jobs whose kernel `plan` calls unknown are left out.
    """
    draw = random.Random(seed)
    jobs = [(draw.choice(machine.ARCHS[1:]), *_job(draw, release)) for _ in range(count)]
    for arch, form, job in sorted(jobs, key=lambda each: each[0]):
        device = Device(name="GPU", arch=int(arch))
        ours = job.kernel(device)
        if isinstance(ours, Kernel) and ours.name == UNKNOWN and not ours.experts_class:
            continue
        question = {**layer_features(job.deployment, job.model, job.problems()[0], device), "form": form}
        if question["activation"] not in job.deployment.rules["activations"]:
            continue
        usual = {name: values[0] for name, values in layers.domain().items()}
        description = " ".join(f"{name}={value}" for name, value in question.items() if value != usual.get(name))
        yield description, ours, layers.select(question, _real_config(job, device, question))


def wrong_kernels(release, count, seed=0):
    """How many jobs were compared, how many of those vLLM starts, and where `plan` differs."""
    compared, started, wrong = 0, 0, []
    for description, ours, layer in kernels(release, count, seed):
        compared, started = compared + 1, started + (layer is not None)
        if isinstance(ours, Kernel):
            is_right = layer is not None and ours.experts_class in layers.class_names(layer)
        else:  # NVFP4's shards are refused only once real weights have loaded
            is_right = layer is None or "NVFP4" in ours.cause
        if not is_right:
            theirs = layers.experts_class(layer) if layer is not None else "a refusal"
            wrong.append(f"{description}: {getattr(ours, 'experts_class', ours)}, not {theirs}")
    return compared, started, wrong


def wrong_attention(release, count, seed=0):
    """The same for attention backends, named or not."""
    draw, domain = random.Random(seed), attention.domain()
    names = [key.split()[1] for key in VllmDeployment(release=release).rules if key.startswith("attention ")]
    names = [name for name in names if name in VllmDeployment(release=release).rules["attention backends"]]
    shapes = [("plain", head) for head in (64, 128, 128, 256, 512)] + [("latent", 576), ("sparse", 576)]
    started, wrong = 0, []
    for _ in range(count):
        (kind, head), name = draw.choice(shapes), draw.choice(["auto", draw.choice(names)])
        question = {feature: draw.choice(values) for feature, values in domain.items()}
        question |= {"kind": kind, "head": str(head), "dtype": draw.choice(("bf16", "bf16", "fp16"))}
        question |= {"sinks": "yes" if head == 64 else "no", "arch": draw.choice(machine.ARCHS[1:])}
        question |= {"cache": draw.choice(("auto", "auto", "fp8", question["cache"]))}
        question |= {"block": draw.choice(("default", "default", question["block"]))}
        question |= {name: draw.choice(("no", "no", "no", "yes")) for name in ("dcp", "invariant")}
        question |= {"images": draw.choice(("no", "yes")) if head == 256 and name != "auto" else "no"}
        refusal, is_taken = _our_attention(release, name, question), attention.accepts(name, question)
        started += is_taken
        # Triton's FP8 is refused only as the layer is built.
        if bool(refusal) == is_taken and not (refusal and "lacks on Ampere" in refusal.cause):
            wrong.append(f"{name} {question}: {refusal}")
    return count, started, wrong


def _our_attention(release, name, question):
    is_latent = question["kind"] != "plain"
    values = int(question["head"]) * (1 if is_latent else 2)
    is_sparse, has_images = question["kind"] == "sparse", question["images"] == "yes"
    cache = Attention(heads=1, head_values=values, is_latent=is_latent, has_top_k=is_sparse, window=1024)
    body = Body(
        layers=(ModelLayer((), (cache,), True),),
        has_attention_sinks=question["sinks"] == "yes",
        tower_parameters=int(has_images),
        cache_gap=None,
    )
    shape = {"num_experts": 8, "top_k": 2, "hidden_size": 256, "intermediate_size": 256}
    model = Model(name="made up", **shape, precision=Precision(question["dtype"]), body=body)
    model = replace(model, family="gemma4") if has_images else model
    block = None if question["block"] == "default" else int(question["block"])
    deployment = VllmDeployment(
        release=release,
        attention_backend=name,
        kv_cache_dtype=question["cache"],
        block_size=block,
        **dict.fromkeys(("tensor_parallel_size", "decode_context_parallel_size"), 2 if question["dcp"] == "yes" else 1),
        enable_deterministic_inference=question["invariant"] == "yes",
    )
    return our_attention.attention_refusal(deployment, model, Device(name="GPU", arch=int(question["arch"])))

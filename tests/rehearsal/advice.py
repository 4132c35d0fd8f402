"""The one command, from a serve command to its advice, for a tiny model."""

import json
import shlex

from tests.rehearsal.scenario import ONE_GPU, SIZES, command_record

_CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_experts": SIZES["num_experts"],
    "num_experts_per_tok": SIZES["top_k"],
    "hidden_size": SIZES["hidden_size"],
    "moe_intermediate_size": SIZES["intermediate_size"],
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 1000,
    "max_position_embeddings": 4096,
    "norm_topk_prob": True,
    "torch_dtype": "bfloat16",
}


def tiny_model(folder, **changes):
    model = folder / "model"
    model.mkdir()
    (model / "config.json").write_text(json.dumps({**_CONFIG, **changes}))
    return model


def tuned_advice(folder, gpu, effort, *job):
    variables = {**ONE_GPU, "REHEARSE_GPU": gpu, "TORCHDYNAMO_DISABLE": 1}  # Inductor would only take time
    search = "--tune-max-num-tokens=1", f"--effort={effort}", f"--output={folder / 'tuned'}"
    return command_record("tune", *search, *job, **variables)["advice"]


def advice_for(folder, gpu, quantization=None, serve=("vllm", "serve"), effort="none", **config):
    """As `--json` prints it. `verify` must accept what it advises."""
    model = tiny_model(folder, quantization_config=quantization, **config)
    advice = tuned_advice(folder, gpu, effort, *serve, model)
    assert shlex.join([*serve, str(model)]) in advice["command"]
    if advice["verify_command"]:
        assert command_record(*shlex.split(advice["verify_command"])[1:], **ONE_GPU, REHEARSE_GPU=gpu)["ok"]
    return advice


def timed_classes(advice):
    return {name for row in advice["kernels"] if row["timings"] for name in row["classes"]}

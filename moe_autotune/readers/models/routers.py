"""How a model's router picks experts. Kernels that route by themselves take only some kinds."""

from collections.abc import Mapping
from typing import Any

from moe_autotune.server.model import Router

# Families whose modelling code overrules, or does without, the config.
_BY_FAMILY = {
    **dict.fromkeys(("llama4", "llama4_text"), Router.LLAMA4),
    **dict.fromkeys(("gemma4", "gemma4_text", "phimoe", "zaya", "ernie4_5_moe", "longcat_flash"), Router.OTHER),
}
_SIGMOID_FAMILIES = ("nemotron_h", "glm4_moe", "glm4_moe_lite", "glm4v_moe_text", "deepseek_v3", "lfm2_moe")
_SCORE_KEYS = ("scoring_func", "score_function", "score_func", "moe_router_activation_func")
_BIAS_KEYS = ("use_routing_bias", "use_expert_bias", "moe_router_enable_expert_bias")
_NORMALIZE_KEYS = ("norm_topk_prob", "moe_renormalize", "route_norm")
_UNNORMALIZED_FAMILIES = ("qwen2_moe", "qwen3_moe", "olmoe", "flex_olmo", "deepseek_v2")  # by transformers' default


def find_router(config: Mapping[str, Any]) -> Router:
    family = str(config.get("model_type"))
    if family in _BY_FAMILY:
        return _BY_FAMILY[family]
    default = "sigmoid" if family in _SIGMOID_FAMILIES else "softmax"
    score = next((config[key] for key in _SCORE_KEYS if key in config), default)
    has_bias = config.get("topk_method") == "noaux_tc" or any(config.get(key) for key in _BIAS_KEYS)
    has_bias = has_bias or family in _SIGMOID_FAMILIES
    stated = [config[key] for key in _NORMALIZE_KEYS if key in config]
    normalizes = all(each is not False for each in stated) if stated else family not in _UNNORMALIZED_FAMILIES
    if score == "softmax" and normalizes and not has_bias:
        return Router.SOFTMAX
    if score != "sigmoid" or (has_bias and not normalizes):
        return Router.OTHER
    has_groups = config.get("n_group") or config.get("num_expert_group")
    return Router.GROUPED_SIGMOID if has_bias and has_groups else Router.SIGMOID

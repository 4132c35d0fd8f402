"""How a model's router picks experts. Kernels that route by themselves take only some kinds."""

from collections.abc import Mapping
from typing import Any

from moe_autotune.server.families import Quirks
from moe_autotune.server.model import Router

_SCORE_KEYS = ("scoring_func", "score_function", "score_func", "moe_router_activation_func")
_BIAS_KEYS = ("use_routing_bias", "use_expert_bias", "moe_router_enable_expert_bias")
_NORMALIZE_KEYS = ("norm_topk_prob", "moe_renormalize", "route_norm")


def find_router(config: Mapping[str, Any]) -> Router:
    quirks = Quirks(config.get("model_type"))
    if quirks.has_llama4_router:
        return Router.LLAMA4
    if quirks.has_own_router:
        return Router.OTHER
    default = "sigmoid" if quirks.has_biased_sigmoid else "softmax"
    score = next((config[key] for key in _SCORE_KEYS if key in config), default)
    has_bias = config.get("topk_method") == "noaux_tc" or any(config.get(key) for key in _BIAS_KEYS)
    has_bias = has_bias or quirks.has_biased_sigmoid
    stated = [config[key] for key in _NORMALIZE_KEYS if key in config]
    normalizes = all(each is not False for each in stated) if stated else quirks.normalizes_by_default
    if score == "softmax" and normalizes and not has_bias:
        return Router.SOFTMAX
    if score != "sigmoid" or (has_bias and not normalizes):
        return Router.OTHER
    has_groups = config.get("n_group") or config.get("num_expert_group")
    return Router.GROUPED_SIGMOID if has_bias and has_groups else Router.SIGMOID

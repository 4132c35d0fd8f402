"""What a model's experts run between their two GEMMs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from moe_autotune.core.problem import Activation
from moe_autotune.core.values import parse_choice, parse_number, parse_word
from moe_autotune.server.families import Quirks

_SWIGLU_OAI = Activation(alpha=1.702, beta=1.0, limit=7.0)
ACTIVATIONS = {
    "swiglu": Activation(),
    "swigluoai": _SWIGLU_OAI,
    "geglu": Activation("geglu"),
    "geglu_tanh": Activation("geglu_tanh"),
    "relu2": Activation("relu2", gated=False),
}
# Configs mostly name the function that the gate goes through.
SYNONYMS = {
    **dict.fromkeys(("silu", "swish"), "swiglu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_tanh", "gelu_new", "gelu_fast"), "geglu_tanh"),
    **dict.fromkeys(("relu2_no_mul", "relu_squared", "squared_relu"), "relu2"),
    "gelu": "geglu",
    "swigluoai_uninterleave": "swigluoai",
}
_KEYS = (
    *("moe_hidden_act", "mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function"),
    *("ffn_act_fn", "dense_act_fn"),
)
_LIMIT_LISTS = ("swiglu_limits", "expert_swiglu_limit_list")


def parse_activation(value: object, name: str) -> Activation:
    word = parse_word(value, name)
    return ACTIVATIONS[SYNONYMS.get(word) or parse_choice(value, name, ACTIVATIONS)]


def find_activation(config: Mapping[str, Any]) -> tuple[Activation, str, list[str]]:
    """The activation, the key that gave it, and notes on anything assumed."""
    quirks, notes = Quirks(config.get("model_type")), []
    key = "model_type" if quirks.activation else next((key for key in _KEYS if key in config), None)
    if key is None:
        key, name = "assumed", "relu2" if quirks.is_ungated else "swiglu"
        notes.append(f"No activation is given, so {name} is assumed. --activation picks another.")
    else:
        value = quirks.activation or config[key]
        name = parse_word(value.get("name") if isinstance(value, dict) else value, key)[:40]
    if config.get("mlp_gate_softcap"):
        key, name = "mlp_gate_softcap", f"softcapped_{name}"
    activation = ACTIVATIONS.get(SYNONYMS.get(name, name)) or Activation(name)
    if quirks.is_ungated and activation.gated:
        activation = Activation(f"{name}_no_mul", gated=False)
    elif not activation.known:
        notes.append(f"No backend has the {name} activation. It is taken to be gated; --activation stands in another.")
    if activation.name == "swiglu":
        activation = _with_constants(activation, config)
        if any(isinstance(config.get(key), list) and any(config[key]) for key in _LIMIT_LISTS):
            notes.append("Some layers clamp their activation. The plan is for the layers that do not.")
    return activation, key, notes


def _with_constants(swiglu: Activation, config: Mapping[str, Any]) -> Activation:
    if "swiglu_alpha" in config and (alpha := parse_number(config["swiglu_alpha"], "swiglu_alpha")) != 1:
        swiglu = replace(swiglu, alpha=alpha, beta=_SWIGLU_OAI.beta)
    if "swiglu_beta" in config:
        swiglu = replace(swiglu, beta=parse_number(config["swiglu_beta"], "swiglu_beta"))
    if "swiglu_limit" in config:
        limit = 0 if config["swiglu_limit"] == float("inf") else parse_number(config["swiglu_limit"], "swiglu_limit")
        swiglu = replace(swiglu, limit=limit or None)
    return swiglu


def has_expert_biases(config: Mapping[str, Any]) -> bool:
    quirks = Quirks(config.get("model_type"))
    return quirks.has_expert_biases or (quirks.heeds_mlp_bias and config.get("mlp_bias") is True)

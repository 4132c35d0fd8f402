"""The matrices and the state of one layer that has no KV cache: linear attention, Mamba or a short convolution."""

from moe_autotune.readers.models.body.attention import Mixer
from moe_autotune.readers.models.body.keys import Keys, UnknownShapeError
from moe_autotune.server.body import Matrix, Split, State

_USUAL_SCAN_TOKENS = 256


def read_recurrent(keys: Keys) -> Mixer:
    if keys.size("linear_num_value_heads"):
        return _gated_delta_net(keys)
    if keys.size("linear_num_heads") or keys.section("linear_attn_config").size("num_heads"):
        return _kimi_delta(keys)
    if keys.size("mamba_num_heads", "mamba_n_heads"):
        return _mamba2(keys)
    if keys.size("mamba_d_state"):
        return _mamba1(keys)
    if keys.size("conv_l_cache"):
        return _short_convolution(keys)
    raise UnknownShapeError("its linear-attention layers are of a kind that is not known")


def _is_float32(keys: Keys) -> bool:
    asked = keys.config.get("mamba_ssm_dtype", keys.config.get("mamba_ssm_cache_dtype"))
    return asked == "float32" or (asked is None and keys.quirks.has_float32_state_by_default)


def _gated_delta_net(keys: Keys) -> Mixer:
    hidden, heads = keys.hidden_size, keys.size("linear_num_value_heads")
    key_heads, key_size = keys.required("linear_num_key_heads"), keys.required("linear_key_head_dim")
    values = heads * keys.required("linear_value_head_dim")
    channels = 2 * key_heads * key_size + values
    matrices = (
        Matrix("in_proj_qkv", channels, hidden, Split.OUTPUTS),
        Matrix("in_proj_z", values, hidden, Split.OUTPUTS),
        Matrix("in_proj_ba", 2 * heads, hidden, Split.OUTPUTS, may_quantize=False),
        Matrix("out_proj", hidden, values, Split.INPUTS),
    )
    state = State(
        heads=key_heads,
        channels=channels,
        kernel_size=keys.required("linear_conv_kernel_dim"),
        recurrent_values=values * key_size,
        is_float32=_is_float32(keys),
    )
    return Mixer(matrices, state)


def _kimi_delta(keys: Keys) -> Mixer:
    own, hidden = keys.section("linear_attn_config"), keys.hidden_size
    heads = own.size("num_heads") or keys.size("linear_num_heads")
    head_size = own.size("head_dim") or keys.required("linear_head_dim")
    width = heads * head_size
    gate_inputs = hidden if own.is_on("use_full_rank_gate") else head_size
    matrices = (
        *(Matrix(name, width, hidden, Split.OUTPUTS) for name in ("q_proj", "k_proj", "v_proj")),
        Matrix("f_a_proj", 2 * head_size, hidden, Split.COPIED),
        Matrix("f_b_proj", width, head_size, Split.OUTPUTS),
        Matrix("g_proj", width, gate_inputs, Split.OUTPUTS),
        Matrix("o_proj", hidden, width, Split.INPUTS),
    )
    state = State(
        heads=heads,
        channels=3 * width,
        kernel_size=own.size("short_conv_kernel_size") or keys.required("linear_conv_kernel_dim"),
        recurrent_values=width * head_size,
        is_float32=True,
    )
    return Mixer(matrices, state)


def _mamba2(keys: Keys) -> Mixer:
    hidden, heads = keys.hidden_size, keys.size("mamba_num_heads", "mamba_n_heads")
    width = heads * keys.required("mamba_head_dim", "mamba_d_head")
    state_size, groups = keys.required("ssm_state_size", "mamba_d_state"), keys.required("n_groups", "mamba_n_groups")
    group_channels = 2 * groups * state_size
    matrices = (
        Matrix("in_proj", 2 * width + heads, hidden, Split.OUTPUTS),
        Matrix("in_proj", group_channels, hidden, Split.OUTPUTS, groups),
        Matrix("out_proj", hidden, width, Split.INPUTS),
    )
    state = State(
        heads=heads,
        channels=width,
        group_channels=group_channels,
        groups=groups,
        kernel_size=keys.required("conv_kernel", "mamba_d_conv"),
        recurrent_values=width * state_size,
        is_float32=_is_float32(keys),
        scan_tokens=keys.size("chunk_size", "mamba_chunk_size") or _USUAL_SCAN_TOKENS,
    )
    return Mixer(matrices, state)


def _mamba1(keys: Keys) -> Mixer:
    hidden, state_size = keys.hidden_size, keys.size("mamba_d_state")
    width, step_rank = hidden * keys.required("mamba_expand"), keys.size("mamba_dt_rank")
    matrices = (
        Matrix("in_proj", 2 * width, hidden, Split.OUTPUTS),
        Matrix("x_proj", 2 * (step_rank + state_size), width, Split.INPUTS, may_quantize=False),
        Matrix("out_proj", hidden, width, Split.INPUTS),
    )
    state = State(
        heads=width,
        channels=width,
        kernel_size=keys.required("mamba_d_conv"),
        recurrent_values=width * state_size,
        is_float32=_is_float32(keys),
    )
    return Mixer(matrices, state)


def _short_convolution(keys: Keys) -> Mixer:
    hidden = keys.hidden_size
    matrices = (Matrix("in_proj", 3 * hidden, hidden, Split.OUTPUTS), Matrix("out_proj", hidden, hidden, Split.INPUTS))
    kernel_size = keys.size("conv_l_cache")
    state = State(heads=hidden, channels=hidden, kernel_size=kernel_size, recurrent_values=0, is_float32=False)
    return Mixer(matrices, state)

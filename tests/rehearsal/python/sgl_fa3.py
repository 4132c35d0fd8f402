"""Stands in for SGLang's wheel of FlashAttention 3. Each call allocates its results, but no scratch."""

import torch
from stand_in.sglang_operators import operator


def flash_attn_with_kvcache(q, k_cache, v_cache, *_, out=None, return_softmax_lse=False, **__):
    return _attend(q, v_cache, out, return_softmax_lse)


def flash_attn_varlen_func(q, k, v, *_, out=None, return_softmax_lse=False, **__):
    return _attend(q, v, out, return_softmax_lse)


def get_scheduler_metadata(*_, **__):
    return torch.empty(1, dtype=torch.int32, device="cuda")


def _attend(queries, values, out, gives_sums):
    tokens, heads, _ = queries.shape
    if out is None:
        dtype = torch.bfloat16 if queries.element_size() == 1 else queries.dtype
        out = queries.new_empty(tokens, heads, values.shape[-1], dtype=dtype)
    operator("sgl_fa3.attention")(queries, values, out)
    if not gives_sums:
        return out
    return out, queries.new_empty(heads, tokens, dtype=torch.float32)

"""DeepGEMM's kernels, which nvcc would build, only take time. Those that return a tensor still allocate it."""

import functools

import torch

from stand_in.work import launch


def attach(deep_gemm):
    for name in dir(deep_gemm):
        if ("gemm_n" in name or name.endswith(("einsum", "prenorm_gemm"))) and "cublas" not in name:
            setattr(deep_gemm, name, functools.partial(_multiply, name))
    deep_gemm.fp8_fp4_mqa_logits = _logits
    deep_gemm.fp8_fp4_paged_mqa_logits = _paged_logits
    deep_gemm.get_paged_mqa_logits_metadata = _schedule
    if torch.cuda.get_device_capability()[0] >= 10:
        deep_gemm.transform_sf_into_required_layout = _packed_scales


def _multiply(name, /, *_, **__):
    launch(f"deep_gemm.{name}")


def _packed_scales(sf, mn, k, recipe, *_, **__):
    """From Blackwell on, each row has its own one-byte scales, four to an integer."""
    columns = -(-k // (4 * recipe[-1]))
    return torch.empty(*sf.shape[:-2], columns, mn, dtype=torch.int32, device="cuda").transpose(-1, -2)


def _logits(queries, keys, *_, **__):
    return torch.empty(len(queries[0]), len(keys[0]), dtype=torch.float32, device="cuda")


def _paged_logits(queries, cache, weights, lengths, table, schedule, most_tokens, *_, **__):
    requests, tokens = queries[0].shape[:2]
    return torch.empty(requests * tokens, most_tokens, dtype=torch.float32, device="cuda")


def _schedule(lengths, block_size, sm_count, *_, **__):
    return torch.empty(sm_count + 1, 2, dtype=torch.int32, device="cuda")

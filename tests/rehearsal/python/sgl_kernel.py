"""Stands in for SGLang's wheel of compiled operators, which is built for one release of torch.

An operator that returns a tensor allocates it. The others write into their arguments, so they only take time.
"""

import sys

import torch
from stand_in.sglang_operators import operator

# It has no `allreduce`, whose memory is shared between processes, so SGLang reduces with NCCL.
for part in ("attention", "elementwise", "kvcacheio", "mamba", "quantization", "speculative", "utils"):
    sys.modules[f"{__name__}.{part}"] = sys.modules[__name__]


def __getattr__(name):
    """SGLang imports the operators of every quantization method and model."""
    if name.startswith("__"):
        raise AttributeError(name)
    return operator(f"sgl_kernel.{name}")


def rmsnorm(hidden, weight, eps=None, out=None, **_):
    out = torch.empty_like(hidden) if out is None else out
    operator("sgl_kernel.rmsnorm")(hidden, weight, out)
    return out


gemma_rmsnorm = rmsnorm


def weak_ref_tensor(tensor):
    """The same memory, in a tensor that does not keep it from being used again."""
    held = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(held.data_ptr(), tensor.device, held.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

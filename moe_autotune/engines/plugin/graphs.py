"""CUDA graphs, as a plugin meets them."""

import torch


def is_capturing(tensor: torch.Tensor) -> bool:
    """Whether work on that tensor is being recorded into a graph, and not run."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()

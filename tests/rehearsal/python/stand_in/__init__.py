"""Gives the stand-in GPUs' tensors their values, and work its made-up duration.

Every call first goes through the real CUDA code, which checks it, allocates for it and launches kernels that do
nothing. Then the same result is computed on CPU aliases of the same memory, as one more item in the stream. Aliases
own nothing, so a graph replays on bare addresses as it does on a GPU.
"""

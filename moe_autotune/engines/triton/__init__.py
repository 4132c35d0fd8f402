"""What the engines' Triton kernels share, one being a fork of the other."""

"""The backend for our own Triton kernels."""

"""An engine's own MoE layer, router included, built with one of its kernels and run as its server would run it."""

# By engine, the values of its kernel flag whose layers can be built on one GPU.
KERNELS = {
    "vllm": (
        *("triton", "flashinfer_cutlass", "flashinfer_trtllm", "flashinfer_cutedsl"),
        *("deep_gemm", "cutlass", "marlin", "humming"),
    ),
    "sglang": (
        *("triton", "flashinfer_cutlass", "flashinfer_trtllm", "flashinfer_trtllm_routed"),
        *("flashinfer_mxfp4", "deep_gemm", "marlin"),
    ),
}


def layer_backend(engine: str, kernel: str) -> str:
    """The name of the backend that times that engine's layer with that kernel."""
    return f"{engine}_layer_{kernel}"


# Each such backend's engine and kernel.
LAYER_BACKENDS = {layer_backend(engine, kernel): (engine, kernel) for engine in KERNELS for kernel in KERNELS[engine]}

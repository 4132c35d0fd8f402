"""Stands in for SGLang's wheel of compiled operators, which is built for one release of torch."""

from stand_in.sglang_operators import launch_operator


def __getattr__(name):
    """Its MoE layer imports the operators of every quantization method."""
    if name.startswith("__"):
        raise AttributeError(name)
    return launch_operator

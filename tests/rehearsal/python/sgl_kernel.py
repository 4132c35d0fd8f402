"""Stands in for SGLang's wheel of compiled operators, which is built for one release of torch."""

from stand_in.sglang_operators import launch_operator

moe_align_block_size = launch_operator
moe_sum_reduce = launch_operator
sgl_per_token_quant_fp8 = launch_operator

"""The layers that the kernel benchmarks share."""

import argparse

from moe_autotune.core.formats import Precision
from moe_autotune.core.problem import Problem
from moe_autotune.core.values import parse_count

MODELS = {
    "qwen3-30b-a3b": Problem(num_experts=128, top_k=8, hidden_size=2048, intermediate_size=768),
    "mixtral-8x7b": Problem(num_experts=8, top_k=2, hidden_size=4096, intermediate_size=14336),
    "deepseek-v3-ep8": Problem(
        num_experts=256, top_k=8, hidden_size=7168, intermediate_size=2048, precision=Precision.FP8_BLOCK, ep_size=8
    ),
    "deepseek-v3-tp8": Problem(
        num_experts=256, top_k=8, hidden_size=7168, intermediate_size=256, precision=Precision.FP8_BLOCK, tp_size=8
    ),
    "toy": Problem(num_experts=8, top_k=2, hidden_size=256, intermediate_size=128),  # to try a script out
}
_DEFAULT_MODELS = ["qwen3-30b-a3b", "mixtral-8x7b", "deepseek-v3-ep8"]


def add_case_options(parser: argparse.ArgumentParser, tokens: list[int]) -> None:
    parser.add_argument("--models", nargs="+", choices=MODELS, default=_DEFAULT_MODELS)
    parser.add_argument("--tokens", nargs="+", type=token_count, default=tokens, metavar="N")


def token_count(text: str) -> int:
    return parse_count(text, "--tokens")

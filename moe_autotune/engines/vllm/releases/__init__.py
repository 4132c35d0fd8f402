"""vLLM's releases. `python -m tests.releases vllm VERSION` writes the data files here; do not edit them."""

from pathlib import Path

from moe_autotune.engines.releases import Releases

RELEASES = Releases(
    package="vllm",
    folder=Path(__file__).parent,
    oldest_tuned=(0, 30, 0),
    repository="vllm/vllm-openai",
)

"""SGLang's releases. `python -m tests.releases sglang VERSION` writes the data files here; do not edit them."""

from pathlib import Path

from moe_autotune.engines.releases import Releases

RELEASES = Releases(
    package="sglang",
    folder=Path(__file__).parent,
    oldest_tuned=(0, 5, 23),
    repository="lmsysorg/sglang",
)

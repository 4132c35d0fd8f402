from moe_autotune.engines.vllm.experts import family_of
from moe_autotune.engines.vllm.rules import rules_of
from moe_autotune.server.release import NEWEST


def described_classes(release=NEWEST):
    """The experts classes that `plan` can name for that release of vLLM."""
    asked = (key.removeprefix("refuses ") for key in rules_of(release) if key.startswith("refuses "))
    return [name for name in asked if family_of(name)]

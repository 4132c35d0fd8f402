"""vLLM's choice of kernel, its defaults and its refusals, as `engines.vllm.rules` reads them.

The answers are then tried on random jobs, and every job on which `plan` differs from the release is printed.
"""

import sys
import traceback
from unittest import mock

PRELOADED = ("torch._dynamo", "transformers.configuration_utils", "compressed_tensors")


def ask():
    from tests.releases.asking_vllm import (
        attention,
        checkpoints,
        context_parallel,
        defaults,
        features,
        kernels,
        machine,
    )

    machine.start()
    facts = defaults.ask() | checkpoints.ask() | context_parallel.ask() | features.ask()
    facts |= attention.ask() | kernels.ask()
    with mock.patch("moe_autotune.engines.releases.read_facts", lambda path, version: facts):
        try:
            report()
        except Exception:  # the facts are worth keeping, to see what went wrong
            traceback.print_exc()
    return facts


def report():
    import vllm

    from moe_autotune.engines.vllm.releases import RELEASES
    from tests.releases.asking_vllm import held_out

    release = RELEASES.named(vllm.__version__)
    for check, count in ((held_out.wrong_kernels, 1500), (held_out.wrong_attention, 500)):
        compared, started, wrong = check(release, count)
        summary = f"{check.__name__}: {len(wrong)} of {compared} random jobs, of which vLLM takes {started}"
        print(summary, *wrong, sep="\n  ", file=sys.stderr)

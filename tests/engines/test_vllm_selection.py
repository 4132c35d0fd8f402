"""`plan` against the installed vLLM's own code, on random jobs. A release whose rules we lack is not compared."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from moe_autotune.engines.vllm.releases import RELEASES
from moe_autotune.engines.vllm.rules import rules_of
from moe_autotune.server.kernel import Kernel

RELEASE = RELEASES.installed()


@pytest.fixture(scope="module")
def in_vllm():
    """Calls a function in a process where vLLM believes that it has a GPU."""
    if not (RELEASE and RELEASE.is_known):
        pytest.skip("needs a release of vLLM whose rules we have")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start) as pool:
        yield lambda function: pool.submit(function).result()


def _start():
    from tests.releases.asking_vllm import machine

    machine.start()


def _kernels():
    from tests.releases.asking_vllm import held_out

    return held_out.wrong_kernels(RELEASE, 2000, seed=1)  # the generator tries seed 0


def _paddings():
    from tests.releases.asking_vllm import held_out, layers

    compared, wrong = 0, []
    for description, ours, layer in held_out.kernels(RELEASE, 600, seed=2):
        # The other formats are padded only as their weights load.
        is_padded_early = description.startswith(("form=float", "form=fp8_block", "form=gpt_oss", "form=deepseek_v4"))
        if is_padded_early and isinstance(ours, Kernel) and layer is not None:
            compared += 1
            if (ours.hidden_size, ours.intermediate_size) != (theirs := layers.pad(layer)):
                wrong.append(f"{description}: {ours.name} {ours.hidden_size} x {ours.intermediate_size}, not {theirs}")
    return compared, wrong


def _attention():
    from tests.releases.asking_vllm import held_out

    return held_out.wrong_attention(RELEASE, 500, seed=1)


def _defaults():
    from tests.releases.asking_vllm import checkpoints, context_parallel, defaults, machine

    machine.use_variables({})
    return defaults.ask() | checkpoints.ask() | context_parallel.ask()


def test_the_stored_defaults_are_vllms(in_vllm):
    asked = in_vllm(_defaults)
    assert len(asked) > 20
    assert asked == {key: rules_of(RELEASE).get(key) for key in asked}


def test_the_class_or_the_refusal_is_vllms(in_vllm):
    compared, started, wrong = in_vllm(_kernels)
    assert not wrong, "\n".join(wrong)
    assert compared > 1900 and 0.4 * compared < started < 0.8 * compared


def test_the_padding_is_vllms(in_vllm):
    compared, wrong = in_vllm(_paddings)
    assert not wrong, "\n".join(wrong)
    assert compared > 40


def test_attention_is_refused_where_vllm_refuses_it(in_vllm):
    compared, started, wrong = in_vllm(_attention)
    assert not wrong, "\n".join(wrong)
    assert 0.3 * compared < started < 0.7 * compared

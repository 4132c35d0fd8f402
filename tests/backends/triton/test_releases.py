import pytest
import torch

from moe_autotune.backends.triton import runner
from moe_autotune.backends.triton.space import TritonSpace
from moe_autotune.core.environment import Environment
from moe_autotune.core.errors import InputError, UnavailableError
from moe_autotune.core.versions import installed_versions
from moe_autotune.runtime.tactic_table import default_table
from tests.support import B200, H100, TINY


def with_triton(version):
    return {**installed_versions(), "triton": version}


@pytest.mark.parametrize(
    ("gpu", "version", "wanted"),
    [
        (B200, "3.6.0", "3.7.1"),
        (B200, "3.7.0+git1234", "3.7.1"),
        (B200, "3.7.1", None),
        (H100, "3.6.0", None),
        (H100, "3.5.1", "3.6"),
    ],
)
def test_a_release_of_triton_that_is_unsafe_on_the_gpu_is_refused(gpu, version, wanted):
    reason = TritonSpace(TINY, gpu).unavailable(with_triton(version))
    assert reason.startswith(f"needs Triton {wanted} or later") if wanted else reason is None


def test_neither_defaults_nor_a_stored_cache_serve_with_it(monkeypatch):
    with pytest.raises(InputError, match=r"needs Triton 3\.7\.1"):
        default_table(TINY, Environment(B200, with_triton("3.6.0")), "triton")
    monkeypatch.setattr(runner, "installed_versions", lambda: with_triton("3.6.0"))
    with pytest.raises(UnavailableError, match="Upgrade Triton"):
        runner.TritonRunner(TritonSpace(TINY, B200), torch.device("meta")).prepare()

import os

import pytest
import torch
from hypothesis import settings

from tests.rehearsal.log import clean_log

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

os.environ.pop("COLUMNS", None)  # screens follow it, and xdist's workers inherit one from readline

REHEARSING = "REHEARSE_LEDGER" in os.environ
if REHEARSING and "PYTEST_XDIST_WORKER" in os.environ:
    # Each test process gets GPUs of its own, or a tuner would leave out one whose memory another test holds.
    os.environ["REHEARSE_LEDGER"] += os.environ["PYTEST_XDIST_WORKER"]

if not torch.cuda.is_available():
    # Triton takes its mode at import. Tests that compile do so in a process of their own.
    os.environ["TRITON_INTERPRET"] = "1"
    # Without this, vLLM sees no Triton driver and puts placeholders in Triton's place for the whole process.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("rehearsal") and not REHEARSING:
        pytest.skip("needs the stand-in GPUs of `make rehearse`")
    if REHEARSING and (marker := item.get_closest_marker("real_gpu")):
        pytest.skip(f"needs a real GPU: {marker.kwargs['reason']}")


@pytest.fixture
def stand_in_log(tmp_path_factory):
    """The test's own log of the stand-in. Any complaint in it fails the test."""
    with clean_log(tmp_path_factory.mktemp("log")) as log:
        yield log


@pytest.fixture(autouse=True)
def _watch_gpu_tests(request):
    if REHEARSING and request.node.get_closest_marker("gpu"):
        request.getfixturevalue("stand_in_log")

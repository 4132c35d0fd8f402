import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

if not torch.cuda.is_available():
    # Triton takes its mode at import. Tests that compile do so in a process of their own.
    os.environ["TRITON_INTERPRET"] = "1"
    # Without this, vLLM sees no Triton driver and puts placeholders in Triton's place for the whole process.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")

"""Triton takes its mode at import, so whatever compiles runs in a process of its own."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from unittest import mock


@contextmanager
def compiler_process(**environment):
    """Gives `call(function, *args)`, which runs the function where Triton does not interpret."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, {"TRITON_INTERPRET": "0", **environment}):
            pool.submit(os.getpid).result()
        yield lambda function, *args: pool.submit(function, *args).result(timeout=900)

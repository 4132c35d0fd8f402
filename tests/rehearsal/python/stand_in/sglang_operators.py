"""SGLang's Python and its Triton kernels run as they are. Its C++ operators, which need nvcc, only take time.

They write into tensors that their Python wrappers allocate, so its use of memory is still the real one.
"""

import functools

from torch.utils._pytree import tree_leaves

from stand_in.work import enqueue, launch, on_gpu

_OPERATOR_US = 2


def attach(loader):
    loader.load_jit = lambda *markers, **_: _JitModule(markers[0])


def operator(name):
    return functools.partial(_launch, name)


def _launch(name, /, *args, **options):
    tensors = list(filter(on_gpu, tree_leaves((args, options))))
    if not tensors:
        return 1  # a question, such as how many blocks of a kernel fit on an SM
    enqueue(None, tensors, _OPERATOR_US)
    launch(name, duration_us=0)
    return None


class _JitModule:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, function):
        return operator(f"sglang.{self._name}.{function}")

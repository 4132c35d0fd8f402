"""SGLang's Python and its Triton kernels run as they are. Its C++ operators, which need nvcc, only take time.

They write into tensors that their Python wrappers allocate, so its use of memory is still the real one.
"""

from torch.utils._pytree import tree_leaves

from stand_in.work import enqueue, on_gpu

_OPERATOR_US = 2


def attach(loader):
    loader.load_jit = lambda *_, **__: _JitModule()


def launch_operator(*args, **options):
    tensors = list(filter(on_gpu, tree_leaves((args, options))))
    enqueue(None, tensors, _OPERATOR_US)


class _JitModule:
    def __getattr__(self, name):
        return launch_operator

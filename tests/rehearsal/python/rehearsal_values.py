"""Gives device tensors their values, and work its made-up duration.

Every call first goes through the real CUDA code, which checks it, allocates for it and launches kernels that do
nothing. Then the same result is computed on CPU aliases of the same memory, as one more item in the stream. Aliases
own nothing, so a graph replays on bare addresses as it does on a GPU.
"""

import ctypes
import itertools
import os
import sys
import threading
import traceback
import zlib
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

LARGE_BYTES = int(os.environ.get("REHEARSE_LARGE_MIB", 128)) << 20
BYTES_PER_US, FLOPS_PER_US = 3e6, 7e8
NO_VALUES = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "record_stream", "_unsafe_view"}
NO_VALUES |= {"_local_scalar_dense", "is_pinned", "_pin_memory", "is_set_to", "set_", "resize_"}
MASKED = {"index", "index_put", "index_put_", "_index_put_impl_"}

Callback = ctypes.CFUNCTYPE(None, ctypes.c_size_t)
cuda = ctypes.CDLL("libcuda.so.1")
cuda.stand_in_enqueue.argtypes = ctypes.c_void_p, Callback, ctypes.c_size_t, ctypes.c_double
cuda.stand_in_device_of.argtypes = ctypes.c_void_p, ctypes.c_size_t
_work, _numbers, _thread = {}, itertools.count(1), threading.local()


def on_gpu(value):
    return isinstance(value, torch.Tensor) and value.is_cuda


def alias(value):
    """The same memory as a CPU tensor."""
    if not on_gpu(value):
        return torch.device("cpu") if isinstance(value, torch.device) else value
    with torch._C._DisableTorchDispatch(), torch.inference_mode(False):
        held = value.untyped_storage()
        storage = torch._C._construct_storage_from_data_pointer(held.data_ptr(), torch.device("cpu"), held.nbytes())
        empty = torch.empty(0, dtype=value.dtype, device="cpu")
        return empty.set_(storage, value.storage_offset(), value.shape, value.stride())


def enqueue(compute, tensors, duration_us):
    """Queue `compute` on the current stream of the tensors' device."""
    number, device = next(_numbers), tensors[0].device
    places = [(tensor.data_ptr(), tensor.device.index) for tensor in tensors if tensor.numel()]
    _work[number] = compute, places
    with torch.cuda.device(device):
        cuda.stand_in_enqueue(torch.cuda.current_stream().cuda_stream, _run, number, duration_us)
        if not torch.cuda.is_current_stream_capturing():
            del _work[number]


@Callback
def _run(number):
    compute, places = _work[number]
    if any(cuda.stand_in_device_of(address, 1) != device for address, device in places):
        cuda.stand_in_fault(b"a graph used memory that has been released")
    elif compute:
        try:
            with torch._C._DisableTorchDispatch(), torch.no_grad():
                compute()
        except Exception as error:  # such as an index out of range, which on a GPU ends the context too
            traceback.print_exc()
            cuda.stand_in_fault(repr(error).encode())


class Values(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which would import the compiler into every process

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        inputs = list(filter(on_gpu, leaves))
        if types or not (inputs or getattr(kwargs.get("device"), "type", "") == "cuda"):
            return op(*args, **kwargs)
        if op.namespace != "aten":  # a custom operator's own calls need values too
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *args, **kwargs)
        if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:
                return op.decompose(*args, **kwargs)
        name = op.overloadpacket.__name__
        if op.is_view or torch.Tag.inplace_view in op.tags or name in NO_VALUES:
            return op(*args, **kwargs)
        if _reads_back(op, name, args, kwargs):
            torch.cuda.current_stream(inputs[0].device).synchronize()
            result = op(*tree_map(alias, args), **tree_map(alias, kwargs))
            if op._schema.is_mutable:
                return args[0]
            return tree_map(lambda x: x.to(inputs[0].device) if isinstance(x, torch.Tensor) else x, result)
        seed = _seed(leaves) if torch.Tag.nondeterministic_seeded in op.tags else None
        result = op(*args, **kwargs)
        tensors = inputs + list(filter(on_gpu, tree_leaves(result)))
        duration_us = sum(tensor.nbytes for tensor in tensors) / BYTES_PER_US
        if name == "mm":
            duration_us = max(duration_us, 2 * result.numel() * args[0].shape[1] / FLOPS_PER_US)
        # Inside a runner, operators would read what the kernels before them never wrote.
        wanted = all(tensor.nbytes < LARGE_BYTES for tensor in tensors) and not getattr(_thread, "in_runner", False)
        enqueue(_on_cpu(op, args, kwargs, result, seed) if wanted else None, tensors, duration_us)
        return result


def _reads_back(op, name, args, kwargs):
    """Whether the CUDA code would wait for a kernel and act on its result, which here it cannot."""
    if name in MASKED:
        masks = [index for index in args[1] if index is not None and index.dtype in (torch.bool, torch.uint8)]
        return bool(masks) and (name == "index" or args[2].is_cuda or args[2].numel() > 1)
    tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    return bool(tags.intersection(op.tags)) and kwargs.get("output_size") is None


def _seed(leaves):
    if torch.cuda.is_current_stream_capturing():
        return 0
    torch.cuda.init()
    default = torch.cuda.default_generators[torch.cuda.current_device()]
    generator = next((leaf for leaf in leaves if isinstance(leaf, torch.Generator)), default)
    return zlib.crc32(bytes(generator.get_state().tolist()))


def _on_cpu(op, args, kwargs, result, seed):
    args, kwargs, targets = tree_map(
        lambda x: None if isinstance(x, torch.Generator) else alias(x), (args, kwargs, result)
    )

    def compute():
        if seed is not None:
            state = torch.get_rng_state()
            torch.default_generator.manual_seed(seed)
        computed = op(*args, **kwargs)
        if seed is not None:
            torch.set_rng_state(state)
        for target, source in zip(tree_leaves(targets), tree_leaves(computed), strict=True):
            if isinstance(target, torch.Tensor) and target.numel() and target.data_ptr() != source.data_ptr():
                target.copy_(source)

    return compute


def attach_torch(_):
    Values().__enter__()
    bootstrap = threading.Thread._bootstrap_inner

    def with_values(thread):  # a mode belongs to one thread
        torch._C._push_on_torch_dispatch_stack(Values())
        try:
            bootstrap(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread._bootstrap_inner = with_values
    describe = torch._tensor_str._str_intern

    def describe_with_values(*args, **kwargs):  # printing turns every mode off
        with Values():
            return describe(*args, **kwargs)

    torch._tensor_str._str_intern = describe_with_values
    torch.cuda._sleep = lambda cycles: cuda.stand_in_enqueue(
        torch.cuda.current_stream().cuda_stream, Callback(), 0, cycles / 2000
    )
    for kind in ("flash", "mem_efficient", "cudnn"):  # attention kernels that have no CPU twin
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)


def attach_triton(compiler):
    """Hold each launch to what its binary was compiled for, as a GPU would by faulting or by being wrong."""
    load = compiler.CompiledKernel._init_handles

    def load_and_watch(kernel):
        if kernel.module is None:
            load(kernel)
            kernel._run = _watched(kernel, kernel._run)

    def log_build(*, src, metadata, cache_hit, **_):
        if not cache_hit:
            where = "build in a GPU's process" if torch.cuda.is_initialized() else "build"
            cuda.stand_in_log(where.encode(), f"{src.name} {metadata['hash'][:12]}".encode())

    compiler.CompiledKernel._init_handles = load_and_watch
    compiler.knobs.compilation.listener = log_build


def _watched(kernel, launcher):
    from triton._utils import canonicalize_dtype, type_canonicalisation_dict

    source = kernel.src

    def launch(*given):
        launcher(*given)
        args = given[-len(source.signature) :]
        for index, ((name, kind), value) in enumerate(zip(source.signature.items(), args, strict=True)):
            number = value.data_ptr() if isinstance(value, torch.Tensor) else value
            if kind == "constexpr":
                right = source.constants[index,] == value
            elif isinstance(value, torch.Tensor):
                right = kind.lstrip("*k") == type_canonicalisation_dict[canonicalize_dtype(value.dtype)]
            else:
                right = value is not None and (kind != "i32" or -(2**31) <= value < 2**31)
            if not right or (["tt.divisibility", 16] in source.attrs.get((index,), []) and number % 16):
                cuda.stand_in_fault(f"{kernel.name} was not compiled for its {name}".encode())
        if tensors := [t for t in (getattr(value, "base", value) for value in args) if on_gpu(t)]:
            luck = zlib.crc32(f"{kernel.hash} {given[:3]}".encode()) / 2**32  # so that tactics differ, repeatably
            enqueue(None, tensors, (2 + sum(tensor.nbytes for tensor in tensors) / BYTES_PER_US) * (1 + luck / 2))

    return launch


def attach_runner(module):
    """After a runner's real launches, the reference writes its output."""
    from moe_autotune.kernels.reference import reference_moe
    from moe_autotune.kernels.weights import Batch, ExpertWeights, Projection

    (runner_class,) = (each for each in vars(module).values() if _defines_run(module, each))
    run = runner_class.run

    def run_and_compute(runner, tactic, packed, batch, out, workspace, first_expert):
        _thread.in_runner = True
        try:
            run(runner, tactic, packed, batch, out, workspace, first_expert)
        finally:
            _thread.in_runner = False
        if not out.is_cuda or out.nbytes >= LARGE_BYTES:
            return
        problem, inputs, target = runner.problem, Batch(*map(alias, batch)), alias(out)
        named = {name: alias(tensor) for name, tensor in packed.items()}
        if problem.per_channel:  # the engines add an axis
            named |= {name: named[name].flatten(1) for name in ("gate_up_scale", "down_scale")}
        gate_up, down = (
            Projection(**{name.removeprefix(prefix): named[name] for name in named if name.startswith(prefix)})
            for prefix in ("gate_up_", "down_")
        )

        def compute():
            if not cuda.stand_in_timing():  # nobody reads the result of a timed replay, and it is slow
                target.copy_(reference_moe(problem, ExpertWeights(gate_up, down), inputs, first_expert))

        enqueue(compute, [out, workspace, *batch, *packed.values()], 0)

    runner_class.run = run_and_compute


def _defines_run(module, value):
    return isinstance(value, type) and value.__module__ == module.__name__ and "run" in vars(value)


def attach_flashinfer(core):
    """FlashInfer's Python runs as it is, over the tests' stand-in for its compiled module."""

    def load():
        from moe_autotune.environment import describe_device

        sys.path.append(str(Path(__file__).parents[3]))
        from tests.flashinfer_stand_in import binding

        check = binding._Runner.run_moe

        def check_and_compute(runner, *arguments):
            check(runner, *arguments)
            given = runner.module.calls.pop()
            call = SimpleNamespace(**tree_map(alias, vars(given)))
            tensors = [given.output, *filter(on_gpu, tree_leaves(vars(given)))]

            def compute():
                if not cuda.stand_in_timing():
                    call.output.copy_(binding.run_layer(call))

            luck = zlib.crc32(str(call.profile_ids).encode()) / 2**32
            enqueue(compute if call.output.nbytes < LARGE_BYTES else None, tensors, (20 + call.tokens / 8) * (1 + luck))

        binding._Runner.run_moe = check_and_compute
        return binding.Module(describe_device("cuda"), computes=False)

    for arch in (90, 100):
        setattr(core, f"gen_cutlass_fused_moe_sm{arch}_module", lambda *_: SimpleNamespace(build_and_load=load))

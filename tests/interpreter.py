"""Repairs to Triton's interpreter, whose bf16 and FP8 arithmetic is silently wrong, and a watch on its memory accesses.

NumPy has neither type, so the interpreter holds their bits in integers and computes on those.
"""

import dataclasses
import functools
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
import triton.language as tl
from triton import knobs
from triton.language.extra import cuda
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

interpreted = pytest.mark.skipif(not knobs.runtime.interpret, reason="with a GPU, the tests marked gpu take over")

_NARROW = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}


def _is_narrow(dtype):
    return dtype.scalar.name in _NARROW


def _widen(handle):
    if not _is_narrow(handle.dtype):
        return handle
    dtype, _ = _NARROW[handle.dtype.scalar.name]
    return TensorHandle(torch.from_numpy(handle.data.copy()).view(dtype).float().numpy(), tl.float32)


def _narrow(data, to):
    if not _is_narrow(to):
        return TensorHandle(data.astype(interpreter._get_np_dtype(to.scalar)), to.scalar)
    dtype, bits = _NARROW[to.scalar.name]
    values = torch.from_numpy(data.astype(np.float32))
    if dtype is torch.float8_e4m3fn:
        values = values.clamp(-448, 448)  # the hardware's conversion saturates
    return TensorHandle(values.to(dtype).view(bits).numpy(), to.scalar)


@functools.cache
def repair_interpreter():
    """Make casts, dot, arithmetic and runtime-bounded loops right in this process. Safe to call again.

    Sums of bf16 values stay wrong: widen them first.
    """
    binary_op, unary_op, create_dot = (getattr(InterpreterBuilder, n) for n in ("binary_op", "unary_op", "create_dot"))
    patch_tensor = interpreter._patch_lang_tensor

    def cast(self, source, to, rounding=None):
        return _narrow(_widen(source).data, to)

    def binary(self, left, right, op):
        if not _is_narrow(left.dtype):
            return binary_op(self, left, right, op)
        result = op(_widen(left).data, _widen(right).data)
        return TensorHandle(result, tl.int1) if result.dtype == bool else _narrow(result, left.dtype)

    def unary(self, value, op):
        return _narrow(op(_widen(value).data), value.dtype) if _is_narrow(value.dtype) else unary_op(self, value, op)

    def dot(self, left, right, *rest):
        with np.errstate(invalid="ignore", over="ignore"):  # rows that are never stored may hold garbage
            return create_dot(self, _widen(left), _widen(right), *rest)

    def fma(self, left, right, addend):
        return _narrow(left.data.astype(np.float64) * right.data + addend.data, addend.dtype)

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))  # Triton 3.6 with NumPy 2.4

    _patch_once_per_launch()
    tl.inline_asm_elementwise = _only_prefetch
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # computed, but never reported
    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = cast
    InterpreterBuilder.binary_op, InterpreterBuilder.unary_op = binary, unary
    InterpreterBuilder.create_dot, InterpreterBuilder.create_fma = dot, fma
    InterpreterBuilder.get_bf16 = lambda self, value: _narrow(np.array([value]), tl.bfloat16)
    interpreter._patch_lang_tensor = patch_with_index
    cuda.gdc_wait = cuda.gdc_launch_dependents = lambda: None  # interpreted kernels never overlap


def _only_prefetch(text, *arguments):
    assert text.startswith("prefetch."), "the interpreter has no inline assembly"


def _patch_once_per_launch():
    """The interpreter patches its language anew for every call of a device function, which is most of its time."""
    launch, patched_modules = interpreter.GridExecutor.__call__, set()

    def launch_afresh(self, *args, **kwargs):
        patched_modules.clear()
        return launch(self, *args, **kwargs)

    def call(self, *args, **kwargs):
        if self.fn.__module__ not in patched_modules:
            patched_modules.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*args, **kwargs)

    interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__ = launch_afresh, call


@contextmanager
def watch_memory(on_access, on_wait):
    """Call `on_access(kind, addresses, item_bytes, program)` with the unmasked addresses of each access to memory.

    The kinds are load, store, add and prefetch. `on_wait(program)` hears of each PDL wait.
    """
    builder = interpreter.interpreter_builder

    def watched(kind, name, mask_at):
        access = getattr(InterpreterBuilder, name)

        def watched_access(self, *args, **kwargs):
            pointers, mask = args[1 if kind == "add" else 0], args[mask_at]
            addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)
            on_access(kind, addresses, pointers.get_element_ty().primitive_bitwidth // 8, builder.grid_idx)
            return access(self, *args, **kwargs)

        return mock.patch.object(InterpreterBuilder, name, watched_access)

    def prefetch(text, constraints, operands, *rest):
        on_access("prefetch", operands[0].handle.data.ravel().astype(np.int64), 1, builder.grid_idx)

    with (
        watched("load", "create_masked_load", mask_at=1),
        watched("store", "create_masked_store", mask_at=2),
        mock.patch.object(tl, "inline_asm_elementwise", prefetch),
        mock.patch.object(cuda, "gdc_wait", lambda: on_wait(builder.grid_idx)),
    ):
        yield

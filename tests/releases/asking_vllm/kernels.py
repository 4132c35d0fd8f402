"""Asks vLLM in what order it tries its experts classes for each kind of checkpoint, and which layers each takes."""

import contextlib
import functools
import itertools
import re
import sys
import typing
from unittest import mock

from moe_autotune.engines.vllm.experts import KERNEL_NAMES
from tests.releases.asking_vllm import checkpoints, layers, machine, tables

_ASPECTS = {
    "activation": ("activation", "clamp"),
    "layout": ("layout", "sp", "eplb"),
    "size": ("shard", "hidden"),
    **{name: (name,) for name in ("router", "lora", "bias", "dtype", "experts", "invariant", "int4_switch")},
    "deep_gemm": ("deep_gemm",),
}
_ONLY_FOR_CLASSES = ("router", "dtype", "experts", "sp")  # no order has depended on these, and asking takes time
_FOR_SEQUELS = ("form", "kernel", "lora", "eplb", "bias", "shard", "hidden", "group")
_STEERING = r"(?!.*(ROCM|XPU|CPU)).*(MOE|MARLIN|FP4).*"  # the variables that may pick a kernel
_OPENINGS = ({}, {"lora": "yes"}, {"layout": "deepep_low_latency"}, {"int4_switch": "yes"}, {"shard": "64"})


def usual():
    return {"kernel": "auto"} | {name: values[0] for name, values in layers.domain().items()}


class _Recorder:
    """Takes the place of every class's `is_supported_config`, to see which are asked."""

    def __init__(self):
        self.real = {}  # each class's own
        self.keys = {}  # for each class that was asked, the weights' and the input's `QuantKey`, by their names
        self._asked, self._taken, self._sequels = [], None, {}

    def _patch(self):
        pending = [layers.module("modular_kernel").FusedMoEExperts]
        while pending:
            cls = pending.pop()
            pending += cls.__subclasses__()
            if "is_supported_config" in vars(cls) and cls not in self.real:
                self.real[cls] = cls.is_supported_config
                cls.is_supported_config = staticmethod(self._record)

    def restore(self):
        for cls, function in self.real.items():
            cls.is_supported_config = staticmethod(function)

    def _record(self, cls, moe_config, weight_key, activation_key, activation_format):
        if not _runs_on_nvidia(cls):
            return False, "not for NVIDIA"
        scheme = f"{_key_name(weight_key)}/{_key_name(activation_key)}"
        self.keys.setdefault(cls, {})[scheme] = weight_key, activation_key
        self._asked.append((cls.__name__, scheme))
        return (cls.__name__, scheme) == self._taken, "as told"

    def _pick(self, question, taken=None):
        """The layer or None, and the classes and schemes that were asked about, of which only `taken` says yes."""
        while True:
            modules, self._asked, self._taken, layer = len(sys.modules), [], taken, None
            with contextlib.suppress(*layers.REFUSALS):
                layer = layers.pick_method(question)
            if len(sys.modules) == modules and self.real:
                return layer, list(dict.fromkeys(self._asked))
            self._patch()  # classes are imported as they are needed

    def _sequel(self, question, candidate):
        """What follows if that class says yes: nothing, `!ASPECT` for a refusal, or None if it is passed over."""
        is_split = question["layout"] in ("tp", "dp", "pcp")
        key = (candidate, is_split, *(question[name] for name in _FOR_SEQUELS))
        if key not in self._sequels:
            layer, _ = self._pick(question, candidate)
            if layer is None or candidate[0] not in layers.class_names(layer):
                self._sequels[key] = None
            else:
                self._sequels[key] = f"!{aspect}" if (aspect := layers.finish(layer, question)) else ""
        return self._sequels[key]

    def order(self, question):
        """Each class that vLLM tries, with the scheme that it asks about and the sequel."""
        layers.set_up_machine(question)
        last, asked = self._pick(question)
        if last is not None:  # it is taken unasked
            asked.append((layers.experts_class(last), "any"))
        is_plain = question["lora"] == question["eplb"] == "no" and question["shard"] == "128"
        sequels = {candidate: "" if is_plain else self._sequel(question, candidate) for candidate in asked}
        return tuple((*candidate, sequel) for candidate, sequel in sequels.items() if sequel is not None)


@functools.cache
def _runs_on_nvidia(cls):
    arch, variables = machine.gpu.arch, dict(machine.variables)
    machine.use_variables({"VLLM_USE_FLASHINFER_MOE_INT4": "1"})  # without it, that kernel denies every GPU
    try:
        return any(machine.use_gpu(each) or cls._supports_current_device() for each in machine.ARCHS)
    finally:
        machine.use_gpu(arch)
        machine.use_variables(variables)


@functools.cache
def _key_name(key):
    from vllm.model_executor.layers.quantization.utils import quant_utils

    if key is None:
        return "float"
    names = [name for name, value in vars(quant_utils).items() if type(value) is type(key) and value == key]
    return names[0].removeprefix("k").removesuffix("Sym") if names else f"Group{key.scale.group_shape[1]}"


def _starts(form, kernel):
    """Where to look for what an order depends on."""
    places = [{"arch": "90"}, {"arch": "100", "layout": "ep"}]
    if kernel == "auto":
        places += [{"arch": "90", "layout": "ep"}, {"arch": "120"}]
    if _has_groups(form):
        places += [{"arch": "90", "group": group, "shard": shard} for group, shard in (("64", "64"), ("128", "64"))]
    if form == "int4":
        places += [{"arch": "100", "group": "32", "int4_switch": "yes"}]
    return [usual() | {"form": form, "kernel": kernel} | place for place in places]


def _has_groups(form):
    return checkpoints.forms(32)[form] != checkpoints.forms(128)[form]


@contextlib.contextmanager
def _watching_variables(seen):
    """Collects the names of the variables that vLLM reads."""
    from vllm import envs

    def watched(name, read):
        return lambda: seen.add(name) or read()

    steering = {name: read for name, read in envs.environment_variables.items() if re.fullmatch(_STEERING, name)}
    with mock.patch.dict(envs.environment_variables, {name: watched(name, read) for name, read in steering.items()}):
        is_set = envs.is_set
        with mock.patch.object(envs, "is_set", lambda name: (name in steering and seen.add(name)) or is_set(name)):
            yield


def _orders(recorder, form):
    """For each value of --moe-backend, pairs of a question and the order."""
    features = {name: values for name, values in layers.domain().items() if name not in _ONLY_FOR_CLASSES}
    features |= {} if _has_groups(form) else {"group": features["group"][:1]}
    found = {}
    for kernel in ("auto", *(name for name in KERNEL_NAMES if name in _kernel_names())):
        starts = _starts(form, kernel)
        is_offered = any(recorder.order(start | change) for start in starts for change in _OPENINGS)
        found[kernel] = tables.tabulate(recorder.order, starts, features) if is_offered else []
    return found


def _kernel_names():
    from vllm.config.kernel import MoEBackend

    return sorted(
        name
        for part in (MoEBackend, *typing.get_args(MoEBackend))
        for name in typing.get_args(part)
        if isinstance(name, str)
    )


def _readable_forms():
    """An older release may not know a kind of checkpoint, or not in this spelling."""
    for form in checkpoints.forms():
        with contextlib.suppress(*layers.REFUSALS):
            layers.quantization(form, usual()["group"])
            yield form


def _accepts(cls, keys, question):
    config = layers.layer_config(question)
    formats = layers.module("modular_kernel").FusedMoEActivationFormat
    rows = getattr(config, "activation_format", None)
    if rows is None:
        is_batched = config.moe_parallel_config.use_batched_activation_format
        rows = formats.BatchedExperts if is_batched else formats.Standard
    layers.set_up_machine(question)
    return cls.is_supported_config(cls, config, *keys[question["scheme"]], rows)[0]


def _class_facts(cls, keys):
    """The schemes that a class takes, and its refusals of those."""
    accepts = functools.partial(_accepts, cls, keys)
    layouts = ("one", "ep", "deepep_low_latency", "flashinfer_nvlink_one_sided")
    changes = [*({"layout": layout} for layout in layouts), {"activation": "swigluoai"}, {"int4_switch": "yes"}]
    starts = [usual() | change for change in changes]
    every = tables.each_of({"arch": machine.ARCHS, "scheme": sorted(keys)}, ("arch", "scheme"))
    taken = {each["scheme"] for each in every if any(accepts(start | each) for start in starts)}
    contexts = [each for each in every if each["scheme"] in taken]
    return taken, tables.refusals(accepts, contexts, starts, _ASPECTS, layers.domain()) if taken else {}


def _text(order, schemes):
    """As `engines.vllm.kernels` reads it."""
    kept = [(scheme, name, sequel) for name, scheme, sequel in order if scheme == "any" or scheme in schemes[name]]
    if len(sequels := {sequel for _, _, sequel in kept}) == 1 and all(sequels):
        return sequels.pop()
    runs = itertools.groupby(kept, key=lambda each: each[0])
    return "; ".join(f"{scheme}: {' '.join(name + sequel for _, name, sequel in run)}" for scheme, run in runs)


def ask():
    layers.server()
    facts = {
        "kernels": _kernel_names(),
        "activations": layers.domain()["activation"],
        "layouts": layers.domain()["layout"],
    }
    recorder, orders, schemes = _Recorder(), {}, {}
    for form in list(_readable_forms()):
        with _watching_variables(seen := set()):
            orders |= {f"tries {form} {kernel}": rows for kernel, rows in _orders(recorder, form).items()}
        for name in seen - layers.MODELLED_VARIABLES:
            facts.setdefault(f"variable {name}", []).append(form)
    recorder.restore()
    for cls, keys in recorder.keys.items():
        schemes[cls.__name__], refused = _class_facts(cls, keys)
        if refused:
            facts[f"refuses {cls.__name__}"] = refused
    for key, rows in orders.items():
        texts = [(question, _text(order, schemes)) for question, order in rows]
        if key.endswith("auto") or any(text and not text.startswith("!") for _, text in texts):
            decisions = tables.Table(texts).decisions()
            # Where an earlier key has the same long table, its name stands for it.
            twin = next((other for other, each in facts.items() if each == decisions and len(decisions) > 1), None)
            facts[key] = twin or decisions
    return facts
